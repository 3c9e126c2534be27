import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import selfcond
from selfcond import Capacity, Condition, SelfcondError, conditioned
from tests.models import EOS, FAMILIES, PETS, plain_greedy, plain_hooks, snapshot, tiny_model

IDS = torch.randint(256, (3, 7), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def setup(tokenizer, device):
    def make(family="gpt2", **settings):
        model = tiny_model(family, **settings).to(device)
        return model, selfcond.find_experts(model, tokenizer, PETS), IDS.to(device)

    return make


@torch.no_grad()
def hooked_logits(model, ids, conditions, first_position=0):
    rows = []
    for row, condition in zip(ids, conditions, strict=True):
        with plain_hooks(model, condition, first_position):
            rows.append(model(row[None]).logits)
    return torch.cat(rows)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "backend"),
    [(family, None) for family in FAMILIES] + [("gpt2", "fused"), ("llama", "fused"), ("gpt2", "triton")],
)
def test_each_row_gets_its_own_condition(family, backend, setup):
    model, experts, ids = setup(family)
    conditions = [experts.top(30), None, experts.bottom(20).with_strength(0.5)]
    with torch.no_grad(), conditioned(model, conditions, backend=backend):
        found = model(ids).logits
    close(found, hooked_logits(model, ids, conditions))
    assert not torch.allclose(found[0], model(ids).logits[0], atol=0.01)


def test_one_condition_serves_any_batch_and_gradients_flow(setup):
    model, experts, ids = setup()
    gradients = []
    for steer in (conditioned, plain_hooks):
        model.zero_grad()
        with steer(model, experts.aura()):
            model(ids, labels=ids).loss.backward()
        gradients.append(model.transformer.wpe.weight.grad)
    close(*gradients)


def test_an_overwrite_removes_inf(setup):
    model, _, ids = setup()
    model.transformer.h[0].mlp.c_fc.bias.data[3] = float("inf")
    with (
        torch.no_grad(),
        conditioned(model, Condition.from_entries(["transformer.h.0.mlp.c_fc"], [3], [0], [1])),
    ):
        assert model(ids).logits.isfinite().all()


@pytest.mark.parametrize("settings", [{}, {"use_cache": False}, {"num_beams": 3, "num_return_sequences": 2}])
@pytest.mark.parametrize("positions", ["all", "reply"])
def test_generate_gives_each_prompt_what_it_gets_alone(settings, positions, setup):
    model, experts, ids = setup("llama")
    conditions = [experts.top(30, positions=positions), None, experts.top(60, positions=positions)]
    settings = settings | {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    with conditioned(model, conditions):
        found = model.generate(ids.masked_fill(mask == 0, EOS), attention_mask=mask, **settings)[:, 7:]
    expected = []
    for row, real, condition in zip(ids, mask, conditions, strict=True):
        prompt = row[real == 1][None]
        with plain_hooks(model, condition, prompt.shape[1] - 1 if positions == "reply" else 0):
            expected.append(model.generate(prompt, **settings | {"use_cache": False})[:, -6:])
    assert found.equal(torch.cat(expected))


def test_samples_of_a_prompt_share_its_condition(setup):
    model, experts, ids = setup()
    conditions = [experts.top(40), None, experts.top(5)]
    with conditioned(model, conditions):
        found = model.generate(ids, do_sample=True, top_k=1, num_return_sequences=2, max_new_tokens=4)
    expected = [plain_greedy(model, row.tolist(), 4, c) for row, c in zip(ids, conditions, strict=True)]
    assert found[::2, 7:].tolist() == found[1::2, 7:].tolist() == expected


@torch.no_grad()
def test_reply_in_a_plain_call_starts_at_the_last_real_token_and_covers_what_follows(setup):
    model, experts, ids = setup()
    reply = experts.top(30, positions="reply")
    expected = hooked_logits(model, ids, [reply] * 3, first_position=3)
    with conditioned(model, reply) as live:
        prompt = model(ids[:, :4], use_cache=True)
        rest = model(ids[:, 4:], past_key_values=prompt.past_key_values).logits
        live.start_reply("end")
        padded = model(ids, attention_mask=(torch.arange(7) < 4).expand(3, 7).to(ids)).logits
    close(torch.cat([prompt.logits, rest], 1), expected)
    close(padded[:, :4], expected[:, :4])


@pytest.mark.parametrize("rows", [1, 3, 4])
def test_a_batch_that_does_not_fit_the_list_is_an_error(rows, setup):
    model, experts, ids = setup()
    batch = ids[:1].expand(rows, -1)
    with conditioned(model, [experts.top(3), None]):
        with pytest.raises(SelfcondError, match=f"{rows} rows and the list has 2"):
            model(batch)
        with pytest.raises(SelfcondError, match=f"{rows} rows and the list has 2"):
            model.generate(batch, max_new_tokens=2, num_beams=2)


def test_the_model_is_restored_after_an_exception_and_keeps_other_hooks(setup):
    model, experts, ids = setup()
    best, seen = experts.table.to_pylist()[0], []
    site = model.get_submodule(best["layer"])
    site.register_forward_hook(lambda module, args, z: seen.append(z[..., best["unit"]].unique().tolist()))
    before, keys = snapshot(model), list(model.state_dict())
    with pytest.raises(ZeroDivisionError), conditioned(model, experts.top(1)):
        model(ids)
        assert list(model.state_dict()) == keys
        assert sum("forward" in vars(module) for module in model.modules()) == 3  # the site, trunk and model
        raise ZeroDivisionError
    assert seen == [[best["on_mean"]]]
    assert snapshot(model) == before


def test_a_second_user_of_the_model_is_refused(setup, tokenizer):
    model, experts, _ = setup()
    with conditioned(model, experts.top(3)):
        with pytest.raises(SelfcondError, match="in use by conditioned"), conditioned(model, None):
            pass
        with pytest.raises(SelfcondError, match="in use by conditioned"):
            selfcond.generate(model, tokenizer, ["A"])


@torch.no_grad()
def test_update_changes_conditions_and_a_bad_one_changes_nothing(setup):
    model, experts, ids = setup()
    lists = [[experts.top(500), experts.bottom(500), experts.random(500, seed=i)] for i in range(3)]
    lists += [[None, experts.top(1), None]]
    expected = [hooked_logits(model, ids, conditions) for conditions in lists]
    with conditioned(model, [None] * 3) as live:
        for conditions, logits in zip(lists, expected, strict=True):
            live.update(conditions)
            with pytest.raises(SelfcondError, match="unknown site"):
                live.update([None, None, Condition.from_entries(["nope"], [0], [0], [0])])
            close(model(ids).logits, logits)


@pytest.mark.parametrize("how", ["wrapper", "in place", "forward", "blocks"])
@torch.no_grad()
def test_a_model_compiled_earlier_takes_the_condition_and_gives_it_up(how, setup, tokenizer):
    torch.compiler.reset()
    model, experts, ids = setup(num_hidden_layers=1)
    conditions = [experts.top(30), None, experts.top(5)]
    plain, expected, compiled = model(ids).logits, hooked_logits(model, ids, conditions), model
    if how == "wrapper":
        compiled = torch.compile(model, backend="eager")
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        (model if how == "in place" else model.transformer.h[0]).compile(backend="eager")
    close(compiled(ids).logits, plain)
    with conditioned(compiled, conditions):
        close(compiled(ids).logits, expected)
    close(compiled(ids).logits, plain)
    assert selfcond.find_experts(compiled, tokenizer, PETS).table.equals(experts.table)


@pytest.mark.parametrize("backend", ["sparse", "fused"])
@torch.no_grad()
def test_conditions_change_within_the_capacity_without_a_recompile(backend, setup, device):
    torch.compiler.reset()
    model, experts, ids = setup("llama", num_hidden_layers=1)
    lists = [[experts.top(1), None, None], [None, experts.top(90), experts.bottom(9)], [experts.aura()] * 3]
    expected = [hooked_logits(model, ids, conditions) for conditions in lists]
    counter = CompileCounterWithBackend("inductor" if device.type == "cuda" else "aot_eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    with conditioned(compiled, lists[0], backend=backend, capacity=Capacity(500)) as live:
        close(compiled(ids, use_cache=False).logits, expected[0])
        live.update(lists[1])
        close(compiled(ids, use_cache=False).logits, expected[1])
    with conditioned(compiled, lists[2], backend=backend, capacity=Capacity(500)):
        close(compiled(ids, use_cache=False).logits, expected[2])
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", [None, "fused"])
@torch.no_grad()
def test_lora_layers_are_forced_after_their_adapter(backend, setup):
    peft = pytest.importorskip("peft")
    base, experts, ids = setup("llama")
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    experts = experts.any_model()
    conditions = [experts.top(30), None, experts.top(5)]
    with conditioned(model, conditions, backend=backend):
        found = model(ids).logits
    close(found, hooked_logits(base, ids, conditions))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_a_quantised_model_takes_its_originals_table(tokenizer, tmp_path):
    model = tiny_model("llama")
    condition = selfcond.find_experts(model, tokenizer, PETS).top(30)
    layers = {name for name, module in model.named_modules() if name.endswith("_proj")}
    quantised = torch.ao.quantization.quantize_dynamic(model, layers)
    with torch.no_grad(), conditioned(quantised, condition):
        found = quantised(IDS[:1]).logits
    close(found, hooked_logits(quantised, IDS[:1], [condition]))
    assert len(selfcond.find_experts(quantised, tokenizer, PETS, store=tmp_path)) == 448
