import random
import warnings

import pytest
import torch

import selfcond
from selfcond import Capacity, Request, Sampling, SelfcondError, SelfcondWarning, generate, open_engine
from selfcond.generation.generate import complete
from selfcond.generation.prompts import decode_after, encode_prompt
from tests.models import BOS, FAMILIES, PETS, plain_greedy, plain_hooks, snapshot, tiny_model, tiny_tokenizer

GREEDY = Sampling(temperature=0)
WINDOWED = {"mistral": {"sliding_window": 5}, "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0}}


def ids(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def find(model, tokenizer):
    with warnings.catch_warnings(action="ignore"):
        return selfcond.find_experts(model, tokenizer, PETS)


@pytest.fixture
def model(device):
    return tiny_model("llama").to(device)


@pytest.fixture
def experts(model, tokenizer):
    return find(model, tokenizer)


@pytest.mark.filterwarnings("error::selfcond.SelfcondWarning")  # none of them may fall back
@pytest.mark.parametrize("family", [*FAMILIES, "gemma3_text"])
def test_greedy_text_equals_plain_hooks_through_chunked_prefill(family, tokenizer, device):
    model = tiny_model(family, **WINDOWED.get(family, {})).to(device)
    model.set_attn_implementation("eager")  # the only attention in transformers that applies a soft cap
    experts = find(model, tokenizer)
    conditions = [experts.top(30), None, experts.top(9, positions="reply"), experts.aura()]
    requests = [Request(ids(n, n), 6, c, GREEDY) for n, c in zip([130, 1, 60, 9], conditions, strict=True)]
    with open_engine(model, max_rows=3) as engine:
        engine.prefill_tokens = 64
        assert len(list(engine.run(requests))) == 4
        if engine.graphs:
            assert engine.graphs.usable and engine.graphs.captures
    for request in requests:
        first = request.forced.start
        assert request.tokens == plain_greedy(model, request.prompt, 6, request.condition, first)


@pytest.mark.parametrize("backend", [None, "fused"])
def test_greedy_text_equals_model_generate(backend, model, experts, tokenizer):
    before, prompt = snapshot(model), tokenizer("A cat", return_tensors="pt").to(model.device)
    found = generate(model, tokenizer, ["A cat"], experts.top(30), 5, temperature=0, backend=backend)
    assert snapshot(model) == before
    with plain_hooks(model, experts.top(30)):
        expected = model.generate(**prompt, max_new_tokens=5, do_sample=False)[0, 5:]
    assert found == [tokenizer.decode(expected, skip_special_tokens=True)]


@pytest.mark.parametrize("family", ["bloom", "openai-gpt", "mamba", "rwkv"])
def test_other_architectures_go_through_model_generate(family, tokenizer):
    model = tiny_model(family)
    experts = find(model, tokenizer)
    conditions = [experts.top(30), None, experts.top(20, positions="reply")]
    requests = [
        Request(ids(n, t), t, c, GREEDY) for n, t, c in zip([4, 6, 4], [3, 4, 5], conditions, strict=True)
    ]
    with pytest.warns(SelfcondWarning, match="slower model.generate"):
        complete(model, requests)
    for request, first in zip(requests, [0, 0, 3], strict=True):
        assert request.tokens == plain_greedy(
            model, request.prompt, request.max_new_tokens, request.condition, first
        )


def test_a_rows_text_depends_on_its_seed_and_not_on_its_neighbours(model, experts, tokenizer):
    prompts = ["A cat", "The sun is", "A cat", "x", "A cat"]
    settings = {
        "condition": [experts.top(30), None, experts.top(30), experts.bottom(8), None],
        "max_new_tokens": [9, 4, 9, 12, 7],
        "temperature": [1.0, 0.7, 1.0, 0, 1.3],
        "top_k": [None, 5, None, None, 40],
        "top_p": [None, None, None, 0.5, 0.9],
    }
    together = generate(model, tokenizer, prompts, seed=11, **settings)
    assert together == generate(model, tokenizer, prompts, seed=11, max_rows=2, cache_tokens=20, **settings)
    assert together[0] != together[2]
    for i, prompt in enumerate(prompts):
        own = {name: values[i] for name, values in settings.items()}
        assert generate(model, tokenizer, [prompt], seed=11 + i, **own) == [together[i]]


def test_rows_join_and_leave_between_steps(model, experts):
    rng = random.Random(0)

    def make():
        conditions = [None, *(experts.random(rng.randint(1, 400), seed=seed) for seed in range(8))]
        lengths = [(rng.randint(1, 20), rng.randint(1, 12)) for _ in range(30)]
        return [Request(ids(n, i), t, rng.choice(conditions), seed=i) for i, (n, t) in enumerate(lengths)]

    requests = make()
    with open_engine(model, max_rows=6, cache_tokens=160, capacity=Capacity(2400)) as engine:
        for i, request in enumerate(requests):
            engine.submit(request)
            engine.step()
            if i % 7 == 3:
                engine.cancel(requests[i - 1])
        while not engine.idle:
            engine.step()
        # For 1, 2, 4 and 6 rows and 16 or 32 tokens, plain or not.
        assert not engine.graphs or 1 <= engine.graphs.captures <= 12
    assert {request.finish for request in requests} == {"length", "cancelled"}
    for request in requests:
        alone = Request(request.prompt, request.max_new_tokens, request.condition, seed=request.seed)
        complete(model, [alone])
        assert request.tokens == alone.tokens[: len(request.tokens)]
        assert request.finish == "cancelled" or len(request.tokens) == request.max_new_tokens


def test_a_stop_token_ends_its_row_only(model):
    free = plain_greedy(model, ids(5), 8)
    requests = [Request(ids(5), 8, sampling=GREEDY, stop_tokens=stops) for stops in ({free[3]}, ())]
    complete(model, requests)
    assert [(r.tokens, r.finish) for r in requests] == [
        (free[: free.index(free[3])], "stop"),
        (free, "length"),
    ]


def test_a_row_that_overflows_does_not_harm_its_neighbour(model, experts, tokenizer):
    huge = selfcond.Condition.from_entries(
        ["model.layers.0.mlp.down_proj"] * 32, range(32), [3e38] * 32, [0] * 32
    )
    requests = [Request(ids(5), 4, condition, GREEDY) for condition in (huge, None)]
    with open_engine(model) as engine:
        list(engine.run(requests))
    assert (requests[0].finish, requests[1].tokens) == ("error", plain_greedy(model, ids(5), 4))
    with pytest.raises(SelfcondError, match="row 1 are not finite"):
        generate(model, tokenizer, ["A", "B"], [None, huge])


def test_chat_has_one_bos_and_forces_the_reply(model, experts):
    tokenizer = tiny_tokenizer("<s> $A")
    prompt = encode_prompt(tokenizer, "Hi", chat=True)
    assert prompt.count(BOS) == 1
    for positions, first in [(None, len(prompt) - 1), ("all", 0)]:
        condition = experts.top(40, positions=positions)
        expected = [decode_after(tokenizer, [], plain_greedy(model, prompt, 6, condition, first))]
        settings = {"condition": condition, "max_new_tokens": 6, "temperature": 0, "stop_tokens": ()}
        assert generate(model, tokenizer, ["Hi"], chat=True, **settings) == expected
        assert generate(model, tokenizer, [[{"role": "user", "content": "Hi"}]], **settings) == expected


def test_an_empty_prompt_starts_a_text_and_no_prompts_give_none(model, tokenizer):
    assert generate(model, tokenizer, [""]) == generate(model, tokenizer, "<s>")
    assert generate(model, tokenizer, []) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"prompts": ["x" * 250]}, "context length of 256"),
        ({"condition": [None, None]}, "1 prompts but 2 of condition"),
        ({"condition": "football"}, "expected a Condition"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 0.5}, "top_k"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"seed": 2**63}, "seed"),
        ({"cache_tokens": 5}, "budget is 5"),
        ({"backend": "fast"}, "unknown backend"),
        ({"prompts": [7]}, "a prompt is text"),
        ({"prompts": ["\udcff"]}, "not text"),
    ],
)
def test_bad_requests_are_named_and_leave_the_model_alone(settings, cause, model, tokenizer):
    before = snapshot(model)
    with pytest.raises(SelfcondError, match=cause):
        generate(model, tokenizer, **{"prompts": ["A cat"]} | settings)
    assert snapshot(model) == before


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.filterwarnings("error::selfcond.SelfcondWarning")
def test_half_precision_runs_on_the_loop(dtype, model, experts):
    request = Request(ids(9), 1, experts.top(30), GREEDY)
    complete(model.to(dtype), [request])
    with plain_hooks(model, request.condition):
        logits = model(torch.tensor([request.prompt], device=model.device)).logits[0, -1]
    assert logits[request.tokens[0]] > logits.max() - 0.1


@pytest.mark.filterwarnings("ignore::selfcond.SelfcondWarning")
def test_a_float64_model_works_too(model, tokenizer):
    condition = find(model.double(), tokenizer).top(30)
    request = Request(ids(9), 4, condition, GREEDY)
    complete(model, [request])
    assert request.tokens == plain_greedy(model, request.prompt, 4, condition)
