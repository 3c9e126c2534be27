"""The engine for models outside the decode loop."""

import pytest
import torch

import selfcond
from selfcond import Condition, Request, Sampling
from selfcond.generation.generate import complete
from tests.conformance import plain
from tests.conformance.families import build
from tests.models import plain_greedy, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
GREEDY = Sampling(0)
FORCED = Condition.from_entries(["model.layers.0.conv.in_proj"] * 96, range(96), [0.5] * 96, [1.0] * 96)


def test_later_requests_start_at_once_and_cancelled_ones_leave():
    model = build("LFM2")
    first, cancelled = Request([1, 2, 3], 6, FORCED, GREEDY), Request([4] * 9, 6, None, GREEDY)
    late = Request([7, 8], 3, FORCED.with_positions("prompt"), GREEDY)
    with selfcond.open_engine(model, max_rows=4) as engine:
        engine.submit(first), engine.submit(cancelled)
        assert engine.step() == [first, cancelled]
        engine.cancel(cancelled), engine.submit(late)
        assert engine.step() == [first, late] and engine.running == 2
        list(engine.run([]))
    assert first.tokens == plain_greedy(model, first.prompt, 6, FORCED)
    with selfcond.conditioned(model, late.condition):
        assert late.tokens == model.generate(torch.tensor([late.prompt]), max_new_tokens=3)[0, 2:].tolist()
    assert (len(cancelled.tokens), cancelled.finish) == (1, "cancelled")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_bias", [False, True])
def test_prompts_are_padded_only_if_that_leaves_no_trace(has_bias, dtype):
    model = build("LFM2", conv_bias=has_bias).to(dtype)
    if has_bias:  # it is added after the mask
        torch.nn.init.ones_(model.model.layers[0].conv.in_proj.bias)
    requests = [Request(range(1, n), 4, None, GREEDY) for n in (2, 9, 2)]
    with selfcond.open_engine(model, max_rows=4) as engine:
        assert (engine.batching.can_pad, engine.batching.can_drop_rows) == (not has_bias, True)
        list(engine.run(requests))
    if dtype == torch.float32:
        assert [r.tokens for r in requests] == [plain_greedy(model, r.prompt, 4) for r in requests]


def test_the_checkpoints_generation_rules_apply(tokenizer):
    model, prompts = build("LFM2"), ["A", "The cat sat"]
    free = selfcond.generate(model, tokenizer, prompts, None, 8, temperature=0, details=True)
    model.generation_config.update(
        repetition_penalty=1.5, no_repeat_ngram_size=2, suppress_tokens=[free[0].tokens[0]]
    )
    found = selfcond.generate(model, tokenizer, prompts, None, 8, temperature=0, details=True)
    for prompt, completion in zip(prompts, found, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        assert list(completion.tokens) == model.generate(ids, max_new_tokens=8)[0, ids.shape[1] :].tolist()
    assert found[0].tokens != free[0].tokens


def test_a_prompt_is_scored_under_its_condition():
    model, ids = build("LFM2"), [9, 4, 70, 31]
    request = Request(ids, 1, FORCED, Sampling(0, echo=True))
    with selfcond.open_engine(model, max_rows=2) as engine:
        list(engine.run([Request([1] * 7, 2), request]))
    expected = plain.logits(model, ids, FORCED).log_softmax(-1)[range(3), ids[1:]]
    assert [own.logprob for own in request.prompt_logprobs] == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_model_that_keeps_its_state_in_its_layers_runs_one_batch_at_a_time():
    model = tiny_model("recurrent_gemma", num_hidden_layers=3, lru_width=32, num_key_value_heads=1)
    requests = [Request(range(n, n + size), n, None, GREEDY) for n, size in ((2, 4), (6, 4), (4, 7))]
    with selfcond.open_engine(model, max_rows=4) as engine:
        assert engine.batching.can_batch and not engine.batching.can_drop_rows
        list(engine.run(requests))
    assert [r.tokens for r in requests] == [plain_greedy(model, r.prompt, len(r.tokens)) for r in requests]


@pytest.mark.parametrize(
    ("name", "changes", "cause"), [("Mamba", {}, "recurrent"), ("Falcon", {"alibi": True}, "of its own")]
)
def test_the_warning_names_the_cause(name, changes, cause):
    with pytest.warns(selfcond.SelfcondWarning, match=f"because [a-z ]*{cause}[A-Za-z, ]*$"):
        complete(build(name, **changes), [Request([1], 1)])
