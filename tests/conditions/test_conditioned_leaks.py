"""What `conditioned` must leave alone, and the calls that it must not steer wrongly."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Thread

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForImageTextToText, TextIteratorStreamer

import selfcond
from selfcond import Capacity, Condition, SelfcondError, conditioned
from selfcond.engine.opening import open_engine
from selfcond.export.folding import fold
from selfcond.perplexity import perplexities
from tests.conditions.test_conditioned import IDS, close, hooked_logits
from tests.models import EOS, plain_greedy, plain_hooks, snapshot, tiny_model

SITE = "model.layers.0.mlp.up_proj"
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False}
LEFT_PADDED = (torch.arange(7) >= torch.tensor([[3], [0], [5]])).long()


def force(site=SITE, positions=None):
    return Condition.from_entries([site] * 8, range(8), [0] * 8, [3] * 8, positions=positions)


@pytest.fixture
def model():
    return tiny_model("llama")


def elsewhere(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


@pytest.mark.parametrize("conditions", [force(), [force(), None, force(positions="all")]])
def test_another_threads_calls_are_plain_unless_they_were_handed_to_it(conditions, model):
    logits, text = model(IDS[:2]).logits, model.generate(IDS, **GREEDY)
    with conditioned(model, conditions) as live:
        steered = model.generate(IDS, **GREEDY)
        assert elsewhere(model, IDS[:2]).logits.equal(logits)
        assert elsewhere(lambda: model.generate(IDS, **GREEDY)).equal(text)
        assert elsewhere(model.generate, IDS, **GREEDY).equal(steered)
        assert elsewhere(live.bind(model), IDS).logits.equal(model(IDS).logits)
    assert not steered.equal(text) and "generate" not in vars(type(model))


def test_streaming_from_a_thread_is_steered_as_its_starter_is(model, tokenizer):
    def start():
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
        Thread(target=model.generate, args=[IDS[:1]], kwargs=GREEDY | {"streamer": streamer}).start()
        return streamer

    plain, steered = (tokenizer.decode(plain_greedy(model, IDS[0].tolist(), 5, c)) for c in (None, force()))
    with conditioned(model, force()):
        assert "".join(elsewhere(start)) == plain != steered
        streamer = TextIteratorStreamer(tokenizer, timeout=60)
        with pytest.raises(SelfcondError, match=r"live\.bind"):
            elsewhere(lambda: model.generate(IDS[:1], streamer=streamer))
        assert not "".join(streamer)
        late, streamer = model.generate, start()
        first = next(streamer)  # the block ends while the thread is at work
    assert first + "".join(streamer) == steered
    with pytest.raises(SelfcondError, match="ended before this call"):
        elsewhere(late, IDS)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("block", [lambda m: conditioned(m, force()), lambda m: open_engine(m, max_rows=2)])
def test_a_copy_made_inside_a_block_is_the_plain_model(duplicate, block, model):
    expected = model(IDS).logits
    model.generate(IDS, **GREEDY)
    before = snapshot(model.train())
    with block(model):
        twin = duplicate(model)
        assert "llama" in model.config.to_json_string()
    assert snapshot(twin) == snapshot(model) == before
    assert twin(IDS).logits.equal(expected)


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("conditions", [force(), [force(), None, force(positions="reply")]])
def test_checkpointing_replays_the_conditions_of_the_forward_pass(reentrant, conditions):
    model = tiny_model("llama", use_cache=False).train()

    def loss():
        return model(IDS, labels=IDS.masked_fill(LEFT_PADDED == 0, -100)).loss

    plain = gradient(model, loss())
    with conditioned(model, conditions):
        expected = gradient(model, loss())
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        close(gradient(model, loss()), expected)
        after, during_another = loss(), loss()
    close(gradient(model, after), expected)
    earlier = loss()
    with conditioned(model, conditions) as live:
        close(gradient(model, earlier), plain)
        with pytest.raises(SelfcondError, match="in use by conditioned"):
            during_another.backward()
        stale = loss()
        live.update(None)
        with pytest.raises(SelfcondError, match="conditions changed"):
            stale.backward()


def test_the_callers_own_checkpointing_is_followed_inside_the_block_only(model):
    block = model.model.layers[0].mlp
    with conditioned(model, force()):
        expected = gradient(model, model(IDS, labels=IDS).loss)
        block.forward = partial(checkpoint, block.forward, use_reentrant=True)
        close(gradient(model, model(IDS, labels=IDS).loss), expected)
        loss = model(IDS, labels=IDS).loss
    with pytest.raises(SelfcondError, match="call backward inside"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("part", ["model", "trunk", "mlp"])
def test_the_callers_checkpoint_around_any_part_is_right_or_refused(model, part, reentrant):
    again, mlp = partial(checkpoint, use_reentrant=reentrant), model.model.layers[0].mlp
    model.config.use_cache = False

    def loss():
        embedded = model.model.embed_tokens(IDS)
        if part == "trunk":
            return model.lm_head(again(lambda x: model.model(inputs_embeds=x)[0], embedded)).square().mean()
        run = again if part == "model" else lambda function, x: function(x)
        return run(lambda x: model(inputs_embeds=x).logits, embedded).square().mean()

    with plain_hooks(model, force()):
        expected = gradient(model, model(IDS).logits.square().mean())
    if part == "mlp":
        mlp.forward = partial(again, mlp.forward)
    plain, early = gradient(model, loss()), loss()
    with conditioned(model, force()):
        close(gradient(model, early), plain)
        close(gradient(model, loss()), expected)
        late = loss()
    with pytest.raises(SelfcondError, match="call backward inside"):
        late.backward()


def test_a_backward_pass_after_an_update_is_that_of_its_forward_pass(model):
    with plain_hooks(model, force()):
        expected = gradient(model, model(IDS, labels=IDS).loss)
    with conditioned(model, force()) as live:
        loss = model(IDS, labels=IDS).loss
        live.update(force().with_strength(0.5))
        close(gradient(model, loss), expected)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_padding_is_not_forced(attention, cache):
    model, seen = tiny_model("mistral", sliding_window=4), []
    model.set_attn_implementation(attention)
    model.get_submodule(SITE).register_forward_hook(lambda module, args, z: seen.append(z[..., 0] == 3))
    with conditioned(model, force()):
        model.generate(IDS, attention_mask=LEFT_PADDED, cache_implementation=cache, **GREEDY)
        model(IDS, attention_mask=LEFT_PADDED.flip(1))
    assert seen[0].equal(LEFT_PADDED == 1) and torch.cat(seen[1:-1]).all()
    assert seen[-1].equal(LEFT_PADDED.flip(1) == 1)


@torch.no_grad()
def test_a_padded_row_of_a_hybrid_gets_what_it_gets_alone():
    model = tiny_model("lfm2", layer_types=["conv", "full_attention"])
    condition = Condition.from_entries(["model.layers.0.conv.in_proj"] * 96, range(96), [0.5] * 96, [1] * 96)
    with conditioned(model, condition):
        found = model(IDS, attention_mask=LEFT_PADDED, position_ids=LEFT_PADDED.cumsum(1) - 1).logits
    close(found[:1, 3:], hooked_logits(model, IDS[:1, 3:], [condition]))


def test_a_site_that_never_runs_is_refused_everywhere(tokenizer):
    model, condition = tiny_model(add_cross_attention=True), force("transformer.h.0.crossattention.q_attn")
    for use in (
        lambda: conditioned(model, condition).__enter__(),
        lambda: selfcond.generate(model, tokenizer, "A", condition),
        lambda: perplexities(model, [[1, 2]], condition=condition),
        lambda: fold(model, condition),
    ):
        with pytest.raises(SelfcondError, match="q_attn, which does not run"):
            use()


@torch.no_grad()
def test_chat_ids_get_reply_by_default_and_other_ids_all(model, tokenizer):
    message = [{"role": "user", "content": "Hi"}]
    chat = tokenizer.encode(
        tokenizer.apply_chat_template(message, add_generation_prompt=True, tokenize=False)
    )
    text = tokenizer.encode("x" * len(chat))
    expected = [plain_greedy(model, chat, 5, force(), len(chat) - 1), plain_greedy(model, text, 5, force())]
    assert expected[0] != plain_greedy(model, chat, 5, force())
    with conditioned(model, force(), tokenizer=tokenizer):
        ids = model.generate(torch.tensor([chat, text]), **GREEDY)
        logits = model(ids).logits
    assert ids[:, -5:].tolist() == expected
    close(logits[:1], hooked_logits(model, ids[:1], [force()], len(chat) - 1))
    close(logits[1:], hooked_logits(model, ids[1:], [force()]))


@torch.no_grad()
def test_a_teacher_forced_call_is_told_where_the_reply_starts(model):
    reply, starts = force(positions="reply"), [2, 4, 6]
    expected = torch.cat([hooked_logits(model, IDS[[i]], [reply], s - 1) for i, s in enumerate(starts)])
    labels = IDS.masked_fill(torch.arange(7) < torch.tensor(starts)[:, None], -100)
    with conditioned(model, reply) as live:
        close(model(IDS, labels=labels).logits, expected)
        with pytest.raises(SelfcondError, match="reply_start"):
            model(IDS)
        live.start_reply(starts)
        close(model(IDS).logits, expected)
        for wrong in (-1, "last", [], 1.5):
            with pytest.raises(SelfcondError, match="reply_start"):
                live.start_reply(wrong)


@torch.no_grad()
def test_compiled_code_follows_masks_positions_and_threads(tokenizer):
    torch.compiler.reset()
    model, counter = tiny_model("llama", num_hidden_layers=1), CompileCounterWithBackend("eager")
    compiled, batch = torch.compile(model, fullgraph=True, backend=counter), {"attention_mask": IDS * 0 + 1}
    expected = [hooked_logits(model, IDS, [c] * 3, at) for c, at in ((force(), 0), (force(), 4), (None, 0))]
    with conditioned(compiled, force(), reply_start=3, tokenizer=tokenizer, capacity=Capacity(8)) as live:
        close(compiled(IDS, use_cache=False, **batch).logits, expected[0])
        live.update(force(positions="reply"))
        live.start_reply(5)
        close(compiled(IDS, use_cache=False, **batch).logits, expected[1])
        assert counter.frame_count == 1
        close(elsewhere(torch.no_grad()(compiled), IDS, use_cache=False, **batch).logits, expected[2])


def test_layers_that_see_only_the_last_token_are_forced():
    shared = {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2}
    sizes = {"vocab_size_per_layer_input": 258, "hidden_size_per_layer_input": 8, "num_hidden_layers": 4}
    model = tiny_model("gemma4_text", **shared, **sizes)
    conditions = [force("model.layers.3.mlp.up_proj", positions) for positions in ("reply", "all")] + [None]
    with conditioned(model, conditions):
        found = model.generate(IDS, **GREEDY)[:, 7:]
    assert found.tolist() == [plain_greedy(model, IDS[i].tolist(), 5, c) for i, c in enumerate(conditions)]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama4_text", {"intermediate_size_mlp": 48, "num_local_experts": 2}),
        (
            "deepseek_v3",
            {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8},
        ),
    ],
)
def test_the_default_capacity_leaves_out_sites_that_do_not_run_on_each_token(family, settings):
    model = tiny_model(family, **settings)
    conditions = [force("model.layers.0.self_attn.o_proj"), None, None]
    with conditioned(model, conditions, capacity=Capacity(8)):
        found = model.generate(IDS, **GREEDY)[:, 7:]
    assert found.tolist() == [plain_greedy(model, IDS[i].tolist(), 5, c) for i, c in enumerate(conditions)]


@torch.no_grad()
def test_a_vision_towers_batch_is_not_the_batch_of_rows(model):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = AutoConfig.for_model("clip_vision_model", image_size=4, patch_size=4, **sizes)
    config = AutoConfig.for_model("llava", text_config=model.config, vision_config=vision, image_token_id=EOS)
    llava = AutoModelForImageTextToText.from_config(config).eval()
    ids, images = IDS[:2].clone(), torch.randn(1, 3, 4, 4)
    ids[0, 1], condition = EOS, force("model.language_model.layers.0.mlp.up_proj")
    with plain_hooks(llava, condition):
        expected = llava(ids[:1], pixel_values=images).logits
    with conditioned(llava, [condition, None], capacity=Capacity(8)):
        found = llava(ids, pixel_values=images).logits
    close(found, torch.cat([expected, llava(ids[1:]).logits]))
