"""Lean blocks, packed weights and the paged cache: they are used, and they change no result."""

import gc
import weakref

import pytest
import torch
import transformers as tf
from transformers.models.llama import modeling_llama

import selfcond
from selfcond import Capacity, Request, Sampling, SelfcondError, SelfcondWarning, open_engine
from selfcond.engine import forward as graphs
from selfcond.engine import weights
from selfcond.engine.runner import Runner
from selfcond.engine.step import Chunk
from selfcond.generation.generate import complete
from selfcond.model.patching import inference
from selfcond.model.sites import find_sites
from selfcond_kernels.linear import HAS_KERNEL
from tests.generation.test_generate import ids
from tests.models import FAMILIES, PETS, plain_greedy, plain_hooks, tiny_model

pytestmark = [
    pytest.mark.skipif(not HAS_KERNEL, reason="the C++ kernels are not built"),
    pytest.mark.filterwarnings("error::selfcond.SelfcondWarning"),
]
GREEDY = Sampling(temperature=0)
SETTINGS = {"granite": {"residual_multiplier": 0.3}, "cohere": {"use_qk_norm": False}}


def unsettled(family, **settings):
    """With random norms and biases: fresh ones are all 1 or 0, which would hide a mistake."""
    model = tiny_model(family, **SETTINGS.get(family, {}) | settings)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn(len(weight))
    return model


def everywhere(model, value=2.0):
    sites = list(find_sites(model).sites)
    return selfcond.Condition.from_entries(sites, [3] * len(sites), [0.5] * len(sites), [value] * len(sites))


def lean_blocks(model):
    with Runner(model, "a test", lean=True) as runner:
        return len(runner.lean.blocks)


def is_right(model, length=20, count=30, condition=None):
    request = Request(ids(length), count, condition, GREEDY)
    complete(model, [request])
    return request.tokens == plain_greedy(model, request.prompt, count, condition)


@pytest.mark.parametrize(
    "family", [*FAMILIES, "gemma3_text", "granite", "glm4", "cohere", "smollm3", "arcee"]
)
def test_lean_logits_equal_those_of_the_models_own_code(family):
    model, prompt = unsettled(family), ids(45)
    model.set_attn_implementation("eager")
    with plain_hooks(model, condition := everywhere(model)), torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, -4:]
    with open_engine(model, max_rows=1) as engine, inference(model):
        assert len(engine.forward.lean.blocks) == 2
        engine.submit(Request(prompt, 1, condition))
        (
            engine.scheduler.admit(),
            engine.pages.upload(engine.forward.cache),
            engine._hook_sites(engine.bank.live),
        )
        chunks = [Chunk(prompt[:-3], 0, 0, 0)] + [Chunk([prompt[i]], i, 0, 0) for i in range(42, 45)]
        found = torch.cat([engine.forward.logits([chunk]) for chunk in chunks])  # the last two are replayed
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "change", ["clamp", "hook", "forward", "activation", "function", "torch", "class", "global"]
)
def test_a_model_changed_after_its_first_run_is_followed(change, monkeypatch, request):
    model = unsettled("olmo" if change == "clamp" else "llama")
    assert is_right(model)
    mlp, rotate = model.model.layers[1].mlp, modeling_llama.apply_rotary_pos_emb
    if change == "clamp":
        model.config.clip_qkv = 0.1
    elif change == "hook":
        mlp.register_forward_hook(lambda module, args, z: -z)
    elif change == "forward":
        mlp.forward = lambda x: x.sin()
    elif change == "activation":
        mlp.act_fn = torch.nn.Tanh()
    elif change == "function":
        monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *a: rotate(-q, k, *a))
    elif change == "torch":
        monkeypatch.setattr(torch.nn.functional, "silu", lambda x, inplace=False: x.tanh())
    elif change == "class":
        monkeypatch.setattr(type(mlp), "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    else:
        hook = torch.nn.modules.module.register_module_forward_hook(lambda m, a, z: -z if m is mlp else z)
        request.addfinalizer(hook.remove)
    assert lean_blocks(model) < 2 and is_right(model)


def test_a_window_that_the_model_ignores_is_ignored():
    model = unsettled("llama", sliding_window=6)
    assert lean_blocks(model) == 2 and is_right(model)
    assert is_right(unsettled("mistral", sliding_window=6))
    assert is_right(unsettled("qwen2", sliding_window=6, use_sliding_window=True, max_window_layers=1))


@pytest.mark.parametrize(("dtype", "name"), [(torch.float32, "fp32"), (torch.bfloat16, "bf16")])
def test_weights_are_packed_once_and_never_stale(dtype, name, monkeypatch):
    model, packings, pack = unsettled("llama").to(dtype).float(), [], weights.pack
    monkeypatch.setattr(weights, "pack", lambda *args: packings.append(pack(*args)) or packings[-1])
    assert is_right(model, count=2) and not packings
    assert is_right(model) and is_right(model)
    assert [{copy.format for copy in copies} for copies in packings] == [{name}]
    alias = model.lm_head.weight.detach().numpy()  # a write through it leaves no trace in torch
    alias[7, :] = 4
    model.model.layers[0].input_layernorm.weight.data.neg_()
    assert is_right(model) and len(packings) == 2
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_int8_is_near_and_leaves_exact_runs_and_experts_alone(tokenizer):
    model = unsettled("llama")
    before = selfcond.find_experts(model, tokenizer, PETS).table

    def logits(weights):
        with open_engine(model, weights=weights) as engine, inference(model):
            engine.pages.grow(engine.pages.open(), 20), engine.pages.upload(engine.forward.cache)
            return engine.forward.logits([Chunk(ids(20), 0, 0)])

    exact = logits("exact")
    assert 1e-4 < (logits("int8") - exact).norm() / exact.norm() < 0.05
    assert torch.equal(logits("exact"), exact)
    assert selfcond.find_experts(model, tokenizer, PETS).table.equals(before)
    with pytest.raises(SelfcondError, match="fp32 model on a CPU"):
        selfcond.generate(model.bfloat16(), tokenizer, "A", weights="int8")


def test_sites_that_no_live_row_forces_take_no_launch(monkeypatch):
    model = unsettled("llama")
    one_site = selfcond.Condition.from_entries(["model.layers.1.self_attn.k_proj"], [0], [0], [1.0])
    with open_engine(model, capacity=Capacity(100)) as engine:
        sizes = []
        for condition in everywhere(model), one_site, None:
            list(engine.run([Request([1], 3, condition)]))
            sizes.append([len(engine.forward.step.kept[block][1]) for block in engine.forward.lean.blocks])
    assert sizes == [[14, 14], [10, 11], [10, 10]]


def test_rows_take_cache_as_they_grow_and_start_again_when_it_runs_out():
    model = unsettled("llama")
    conditions = [everywhere(model, 1.0 + i).with_positions("reply") for i in range(4)]
    requests = [Request(ids(5, i), 100, condition, seed=i) for i, condition in enumerate(conditions)]
    with open_engine(model, cache_tokens=256) as engine:
        engine.prefill_tokens, counts = 40, []
        for request in requests:
            engine.submit(request)
        while not engine.idle:
            engine.step()
            counts.append(len(engine.waiting))
        assert engine.pages.free == engine.pages.count
    assert counts[0] == 0 and max(counts) > 0  # all joined at once, and some were sent back
    for request in requests:
        complete(model, [alone := Request(request.prompt, 100, request.condition, seed=request.seed)])
        assert request.tokens == alone.tokens


def test_merged_weights_stay_the_models_own(tmp_path):
    model, tokens = unsettled("llama"), torch.tensor([ids(5)])
    sites = [
        site
        for name, site in find_sites(model).sites.items()
        if name.endswith(("0.mlp.gate_proj", "0.mlp.up_proj"))
    ]
    merged = weights.merged_weight(sites)
    sites[1].module.weight.data.mul_(2)
    assert torch.equal(merged, torch.cat([site.weight for site in sites]))
    assert weights.merged_weight(sites).data_ptr() == merged.data_ptr()
    model.save_pretrained(tmp_path)
    assert torch.equal(tf.AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)


def on_gpu(family="llama"):
    """The model is tiny, because Triton's interpreter is slow on each block and head."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return unsettled(family, **sizes), unsettled(family, **sizes).to("cuda")


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_gpu_block_takes_few_launches_and_a_step_waits_once(family, pretend_gpu):
    plain, model = on_gpu(family)
    request = Request(ids(3), 3, everywhere(model), GREEDY)
    with open_engine(model, max_rows=2, cuda_graphs=False, cache_tokens=64) as engine:
        engine.submit(request)
        for _ in range(3):
            with pretend_gpu.watch() as seen:
                engine.step()
            assert len(seen.syncs) == 1 and len(seen.launches.within("LeanBlock.run")) == 10
    assert request.tokens == plain_greedy(plain, request.prompt, 3, request.condition)


def test_graphs_captured_at_the_start_serve_steps_that_admit_a_prompt(pretend_gpu):
    plain, model = on_gpu()
    requests = [Request(ids(n), 4, c, GREEDY) for n, c in [(3, None), (5, everywhere(model))]]
    with open_engine(model, max_rows=2, longest=8, capacity=Capacity(100)) as engine:
        engine.capture()
        captures = engine.graphs.captures
        for request in [*requests, None, None, None, None]:
            request and engine.submit(request)
            with pretend_gpu.watch() as seen:
                engine.step()
            # A step may also queue the next step's pass, whose launches are counted apart.
            ahead = len(seen.launches.within("DecodeLoop._start_ahead"))
            assert len(seen.syncs) == 1 and len(seen.launches) - ahead < 12 and ahead < 8
        assert engine.idle and engine.graphs.captures == captures == 6
    assert [r.tokens for r in requests] == [plain_greedy(plain, r.prompt, 4, r.condition) for r in requests]


def test_a_graph_is_captured_again_when_another_site_comes_into_use(pretend_gpu):
    plain, model = on_gpu()
    with open_engine(model, max_rows=1, longest=8) as engine:
        for name in "up_proj", "down_proj":
            condition = selfcond.Condition.from_entries(
                [f"model.layers.0.mlp.{name}"] * 9, range(9), [0] * 9, [9] * 9
            )
            (request,) = engine.run([Request([5], 2, condition, GREEDY)])
            assert request.tokens == plain_greedy(plain, [5], 2, condition) != plain_greedy(plain, [5], 2)


def test_whether_a_model_can_be_captured_is_checked_once(pretend_gpu, monkeypatch):
    model, checks, check = on_gpu()[1], [], graphs._runs_without_waiting
    monkeypatch.setattr(graphs, "_runs_without_waiting", lambda step: checks.append(step) or check(step))
    for rows in 2, 3:
        complete(model, [Request([5], 1, None, GREEDY) for _ in range(rows)])
    assert (len(pretend_gpu.graphs), len(checks)) == (2, 1)


def test_a_model_that_waits_for_the_host_runs_without_graphs_and_says_so(pretend_gpu):
    plain, model = on_gpu()
    model.model.norm.register_forward_hook(lambda module, args, z: z * bool(z.any()))
    with pytest.warns(SelfcondWarning, match="CUDA graphs are off"):
        complete(model, [request := Request(ids(3), 2, None, GREEDY)])
    assert request.tokens == plain_greedy(plain, request.prompt, 2)
