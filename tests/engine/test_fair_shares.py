"""Requests that have owners and prompt groups, as the server's do, on the decode loop."""

import random

import pytest

import selfcond
from selfcond import Request, Sampling
from selfcond.generation.generate import complete
from tests.models import PETS, tiny_model


def ids(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def job(prompts, n, new, condition=None, sampling=Sampling()):  # noqa: B008
    owner, requests = object(), []
    for prompt, prompt_group in ((prompt, object()) for prompt in prompts):
        for _ in range(n):
            requests.append(Request(prompt, new, condition, sampling, len(requests)))
            requests[-1].owner, requests[-1].prompt_group = owner, prompt_group
    return requests


def count_tokens(model):
    counts = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: counts.append(args[0].numel()))
    return counts


def assert_as_alone(model, requests):
    alone = [Request(r.prompt, r.max_new_tokens, r.condition, r.sampling, r.seed) for r in requests]
    complete(model, alone)
    for request, expected in zip(requests, alone, strict=True):
        assert request.tokens == expected.tokens
        found, wanted = ([own.logprob for own in r.prompt_logprobs + r.logprobs] for r in (request, expected))
        assert found == pytest.approx(wanted, abs=2e-4)


@pytest.mark.parametrize(("length", "new"), [(1, 3), (32, 1), (33, 1), (33, 40), (100, 5)])
def test_a_prompt_is_computed_once_for_more_choices_than_rows(length, new):
    model = tiny_model("llama")
    counts, requests = count_tokens(model), job([ids(length)], 9, new)
    with selfcond.open_engine(model, max_rows=4) as engine:
        engine.prefill_tokens = 40
        counts.clear()
        list(engine.run(requests))
        assert sum(counts) == length - 1 + 9 * new and engine.pages.free == engine.pages.count
    assert_as_alone(model, requests)


@pytest.mark.parametrize(("prompts", "length", "n"), [(12, 200, 1), (1, 200, 12), (1, 3, 12), (12, 3, 1)])
@pytest.mark.parametrize("steps", [1, 8])
def test_a_newcomer_is_served_in_its_first_step_and_nothing_is_computed_again(prompts, length, n, steps):
    model = tiny_model()
    counts, big = count_tokens(model), job([ids(length, i) for i in range(prompts)], n, 12)
    with selfcond.open_engine(model, max_rows=4) as engine:
        engine.prefill_tokens, [small] = 64, job([ids(5)], 1, 1)
        counts.clear()
        for request in big:
            engine.submit(request)
        for _ in range(steps):
            engine.step()
        engine.submit(small)
        assert small in engine.step() and small.finish
        list(engine.run([]))
        assert sum(counts) == prompts * (length - 1) + 12 * 12 + 5
    assert_as_alone(model, [*big, small])


def test_two_owners_get_half_of_the_rows_each():
    first, second = job([ids(3)], 8, 30), job([ids(4)], 8, 30)
    with selfcond.open_engine(tiny_model(), max_rows=6) as engine:
        for requests in first, second:
            for request in requests:
                engine.submit(request)
            advanced = [engine.step() for _ in range(3)][-1]
        assert len(set(advanced) & set(first)) == len(set(advanced) & set(second)) == 3


@pytest.mark.parametrize("seed", range(6))
def test_rows_are_right_whatever_joins_leaves_or_runs_out(tokenizer, seed):
    rng, model = random.Random(seed), tiny_model("llama")
    experts = selfcond.find_experts(model, tokenizer, PETS)
    conditions, everyone = [None, experts.top(20), experts.top(30, positions="reply")], []
    with selfcond.open_engine(
        model, max_rows=rng.choice([2, 5]), cache_tokens=rng.choice([160, 400])
    ) as engine:
        engine.prefill_tokens = 50
        for _ in range(12):
            prompts = [ids(rng.choice([1, 32, 33, 64, 70])) for _ in range(rng.randint(1, 2))]
            echo, choices, length = rng.random() < 0.3, rng.randint(1, 5), rng.choice([1, 3, 36])
            condition = rng.choice(conditions)
            sampling = Sampling(echo=echo and condition is not conditions[-1])  # `reply` refuses echo
            for request in job(prompts, choices, length, condition, sampling):
                engine.submit(request)
                everyone.append(request)
            for _ in range(rng.randint(0, 12)):
                engine.step()
            engine.cancel(rng.choice(everyone[-8:]))
        for _ in range(5000):
            engine.step()
        assert engine.idle and engine.pages.free == engine.pages.count and not engine.bank.live
    assert_as_alone(model, [request for request in everyone if request.finish != "cancelled"])
