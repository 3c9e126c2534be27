"""On a GPU the loop queues a pass before it has read the last one's tokens. No result may show it."""

import random
from collections import Counter

import pytest

import selfcond
from selfcond.bench.conditions import random_conditions
from selfcond.engine.forward import Graphs
from tests.models import plain_greedy, tiny_model


class EagerGraphs(Graphs):
    """Runs each step anew in place of a replay, so that a CPU takes the loop's path for CUDA graphs."""

    def _capture(self, step, kind):
        return step


def run(model, conditions, seed, runs_ahead):
    """Requests come, stop early and are cancelled, in a cache that may be too small for all of them."""
    choices, requests = random.Random(seed), []
    for number in range(24):
        sampled = {"top_k": 5, "frequency_penalty": choices.choice([0.0, 1.0])}
        sampling = selfcond.Sampling(**(sampled if number % 3 else {"temperature": 0}), logprobs=number < 8)
        prompt = [choices.randrange(200) for _ in range(choices.choice([1, 3, 30, 31, 32, 50]))]
        stops = range(choices.choice([0, 20]))
        condition, length = choices.choice([None, *conditions]), choices.choice([1, 2, 9, 40, 70])
        requests.append(selfcond.Request(prompt, length, condition, sampling, number, stops))
    options = {"max_rows": 4, "cache_tokens": 192 if seed % 2 else 1024, "cuda_graphs": runs_ahead}
    queue, seen = list(requests), Counter()
    with selfcond.open_engine(model, conditions=conditions, **options) as engine:
        if runs_ahead and not engine.graphs:
            engine.graphs = EagerGraphs(model.device, 4, {})
        while queue or not engine.idle:
            if queue and choices.random() < 0.2:
                engine.submit(queue.pop())
            running = set(engine.scheduler.rows)
            for request in engine.step():
                if request.seed % 5 == 0 and len(request.tokens) == 4:
                    engine.cancel(request)
                if engine._ahead and request in engine._ahead[0]:
                    seen[request.finish or "ahead"] += 1
            seen["preempted"] += len(running.intersection(engine.waiting))
        assert engine.pages.free == engine.pages.count and not engine.bank.live
    return requests, seen


def outcomes(requests):
    return [(r.tokens, r.finish, [logprob.token for logprob in r.logprobs]) for r in requests]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_running_ahead_changes_no_token(family, device):
    model, plain, seen = tiny_model(family).to(device), tiny_model(family), Counter()
    conditions = random_conditions(model, 3, 20)
    limited = [
        condition.with_positions("reply", forced_tokens=n)
        for condition, n in zip(conditions[:2], (1, 6), strict=True)
    ]
    conditions.append(selfcond.combine(*limited, conditions[2].with_positions("all")))
    for seed in range(4):
        (found, events), (expected, _) = (run(model, conditions, seed, ahead) for ahead in (True, False))
        assert outcomes(found) == outcomes(expected)
        seen += events
    for request in found[::3]:  # these are greedy
        if request.condition is not conditions[-1]:  # test_positions.py has the reference for that one
            assert request.tokens == plain_greedy(
                plain, request.prompt, len(request.tokens), request.condition
            )
    # Rows stopped and were cancelled while their next pass was queued, and some had to start again.
    assert seen["ahead"] > 100 and all(seen[event] for event in ("stop", "cancelled", "preempted")), seen
