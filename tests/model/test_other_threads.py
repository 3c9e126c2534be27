"""A plain call of a model that selfcond is running is plain or refused, and changes none of our results."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import selfcond
from selfcond import Request, Sampling, SelfcondError
from tests.conditions.test_conditioned_leaks import force
from tests.models import PETS, plain_greedy, snapshot, tiny_model, tiny_tokenizer

IDS = torch.tensor([[5, 6, 7, 8]])
RUNS = {
    "generate": lambda model: selfcond.generate(model, tiny_tokenizer(), "Once", force(), 6, 0),
    "perplexities": lambda model: selfcond.perplexities(model, IDS.tolist(), condition=force()).tolist(),
    "find_experts": lambda model: selfcond.find_experts(model, tiny_tokenizer(), PETS).table,
}


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


@pytest.mark.parametrize("name", RUNS)
def test_a_call_during_a_run_is_refused(name, elsewhere):
    model, main, errors = tiny_model("llama"), threading.get_ident(), []

    def call(*_):
        if threading.get_ident() == main and calling:
            errors.append(elsewhere(model, IDS).exception())

    model.model.norm.register_forward_hook(call)
    model.model.embed_tokens.register_forward_hook(call)
    calling, before = False, snapshot(model)[1:]
    expected = RUNS[name](model)
    calling = True
    assert RUNS[name](model) == expected
    assert errors and all(isinstance(e, SelfcondError) and f"in use by {name}" in str(e) for e in errors)
    assert snapshot(model)[1:] == before and "forward" not in vars(model.model)


def test_an_open_engine_refuses_plain_calls_and_steps_in_any_thread(elsewhere):
    model, request = tiny_model("llama"), Request([5, 6], 6, force(), Sampling(0))
    with selfcond.open_engine(model, max_rows=2) as engine:
        engine.submit(request)
        while not engine.idle:
            elsewhere(engine.step).result()
            for call in (elsewhere(model.generate, IDS, max_new_tokens=2).result, partial(model, IDS)):
                with pytest.raises(SelfcondError, match="in use by generate"):
                    call()
    assert request.tokens == plain_greedy(model, [5, 6], 6, force())


def test_a_call_under_way_ends_plain_before_a_run_starts(elsewhere, monkeypatch):
    model, main = tiny_model("llama"), threading.get_ident()
    inside, go_on = threading.Event(), threading.Event()

    def pause(*_):
        if threading.get_ident() != main:
            inside.set()
            go_on.wait(20)

    model.model.layers[0].self_attn.register_forward_hook(pause)
    plain, expected = model(IDS).logits.detach(), RUNS["generate"](model)
    call = elsewhere(model, IDS)
    assert inside.wait(20)
    with monkeypatch.context() as patch, pytest.raises(SelfcondError, match="another thread is running"):
        patch.setattr("selfcond.model.patching.PATIENCE", 0.01)
        RUNS["generate"](model)
    threading.Timer(0.05, go_on.set).start()
    assert RUNS["generate"](model) == expected
    np.testing.assert_array_equal(call.result().logits.detach(), plain)
