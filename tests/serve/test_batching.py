"""Requests that share the batch, and what must not pass between them."""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import selfcond
from selfcond.serve.service import Service
from tests.models import snapshot, tiny_model
from tests.serve.harness import answer, serving, stream_events, wait_submitted, wait_until

PATH = "/v1/completions"
LONG = {"prompt": "The cat", "max_tokens": 40, "temperature": 0}


@pytest.fixture(scope="module")
def long_text(library):
    return library("The cat", None, 40, 0)[0]


def text_of(connection):
    status, reply = answer(connection)
    assert status == 200, reply
    return reply["choices"][0]["text"]


def hold_one(server, body=LONG):
    """A request whose first step is under way, and held."""
    server.gate.allow(0)
    connection = server.send(PATH, body)
    server.gate.wait_blocked()
    return connection


def test_requests_with_different_conditions_join_a_running_batch(serve, library, tables, long_text):
    ks = range(5, 45, 5)
    with serve() as server:
        first = hold_one(server)
        passes = server.gate.passes
        short = LONG | {"max_tokens": 10}
        later = [server.send(PATH, short | {"condition": {"concept": "pets", "k": k}}) for k in ks]
        wait_submitted(server, 9)
        server.gate.allow(11)  # enough only if all eight share every step
        texts = list(map(text_of, later))
        server.gate.wait_blocked()
        assert server.metric("rows_running") == 1
        server.gate.allow()
        assert text_of(first) == long_text and server.gate.passes - passes == 40
    assert texts == library(["The cat"] * len(ks), [tables["pets"].top(k) for k in ks], 10, 0)


def test_good_requests_are_right_among_bad_and_dropped_ones(serve, library, tables):
    rng = random.Random(0)
    prompts = ["The same long start, " * 3 + rng.choice("abc") for _ in range(90)]
    specs = [(rng.choice(list(tables)), rng.randrange(0, 60, 10)) for _ in prompts]
    lengths = [rng.randint(1, 20) for _ in prompts]
    expected = library(prompts, [tables[name].top(k) for name, k in specs], lengths, seed=0)

    def ask(i):
        body = {"prompt": prompts[i], "max_tokens": lengths[i], "seed": i}
        if i % 3 == 0:
            server.send(PATH, body | {"max_tokens": 100, "stream": i % 2 == 0}).close()
            assert server.ask(PATH, body | {"prompt": [999]})[0] == 400
        return server.text(**body, condition=dict(zip(["concept", "k"], specs[i], strict=True)))

    with serve(max_rows=5, cache_tokens=400) as server, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(len(prompts)))) == expected
        wait_until(lambda: server.service.batcher.engine.idle)
        assert not server.service.batcher._rows and not server.service._jobs
        assert "context length of 256" in server.ask(PATH, {"prompt": "a" * 300})[1]["error"]["message"]


def test_a_condition_that_overflows_fails_alone(serve, long_text):
    wild = LONG | {"condition": {"concept": "pets", "k": 300, "strength": 1e30}}
    with serve() as server:
        good = hold_one(server)
        whole, streamed = server.send(PATH, wild), server.send(PATH, wild | {"stream": True})
        wait_submitted(server, 3)
        server.gate.allow()
        status, reply = answer(whole)
        assert (status, reply["error"]["code"]) == (400, "not_finite")
        assert json.loads(stream_events(answer(streamed)[1])[-1]) == reply
        assert text_of(good) == server.text(**LONG) == long_text


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_row(serve, long_text, stream):
    with serve(max_rows=1) as server:
        running = hold_one(server, LONG | {"stream": stream})
        queued = server.send(PATH, LONG | {"stream": stream})
        wait_submitted(server, 2)
        running.close()
        queued.close()
        wait_submitted(server, 0)
        server.gate.allow(1 + 40)  # the held step, and those of one more request
        assert server.text(**LONG) == long_text
        assert server.metric("rows_finished_total", reason="cancelled") == 2


def test_a_full_queue_answers_at_once(serve, long_text):
    with serve(max_rows=1, max_queue=1) as server:
        admitted = [hold_one(server), server.send(PATH, LONG)]
        wait_submitted(server, 2)
        connection = server.send(PATH, LONG)
        response = connection.getresponse()
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        assert json.load(response)["error"]["type"] == "rate_limit_error"
        connection.close()
        assert server.ask(PATH, LONG | {"n": 3})[0] == 400  # it would never fit
        server.gate.allow()
        assert [*map(text_of, admitted), server.text(**LONG)] == [long_text] * 3


def test_limits_on_tokens_are_the_operators(serve):
    for setting, length in [({"max_context": 30}, 30), ({"cache_tokens": 30}, 31)]:
        with serve(**setting) as server:
            assert server.ask(PATH, {"prompt": [5] * 20, "max_tokens": length - 20})[0] == 200
            status, reply = server.ask(PATH, {"prompt": [5] * 20, "max_tokens": length - 19})
            assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


def test_a_failed_step_costs_only_its_own_rows(serve, long_text, caplog):
    with serve(max_rows=1) as server:
        doomed, queued = hold_one(server), server.send(PATH, LONG)
        wait_submitted(server, 2)
        server.gate.allow(1)
        server.gate.wait_blocked()
        server.gate.failures = 1
        server.gate.allow()
        status, reply = answer(doomed)
        assert (status, reply["error"]["code"]) == (500, "step_failed")
        assert text_of(queued) == server.text(**LONG) == long_text
        assert server.metric("step_failures_total") == 1 and server.ask("/health")[0] == 200
    assert "out of memory" in caplog.text


def test_an_exception_outside_the_batch_is_a_counted_500(serve, monkeypatch, long_text):
    with serve() as server:
        with monkeypatch.context() as patched:
            patched.setattr("selfcond.serve.service._make_requests", None)
            status, reply = server.ask(PATH, LONG)
        assert (status, reply["error"]["type"]) == (500, "server_error")
        assert server.text(**LONG) == long_text and server.metric("requests_total", status="500") == 1


def test_a_model_that_keeps_failing_answers_everyone_and_stops_the_server(serve, caplog):
    with serve(max_rows=1) as server:
        connections = [hold_one(server), server.send(PATH, LONG)]
        wait_submitted(server, 2)
        server.gate.failures = 100
        server.gate.allow()
        assert [answer(connection)[0] for connection in connections] == [500, 503]
        wait_until(lambda: not server.thread.is_alive())
    assert "cannot be started again" in caplog.text


def test_a_drain_finishes_what_was_admitted(serve, long_text):
    with serve(max_rows=1) as server:
        connections = [hold_one(server), server.send(PATH, LONG)]
        wait_submitted(server, 2)
        server.server.should_exit = True
        wait_until(lambda: not server.server.servers[0].is_serving())
        server.gate.allow()
        assert list(map(text_of, connections)) == [long_text] * 2


@pytest.mark.parametrize(("seconds", "signals"), [(0, [signal.SIGTERM]), (1000, [signal.SIGINT] * 2)])
def test_a_drain_that_runs_out_or_is_cut_short_tells_its_clients(serve, seconds, signals):
    with serve(drain_seconds=seconds) as server:
        whole, streamed = hold_one(server), server.send(PATH, LONG | {"stream": True})
        wait_submitted(server, 2)
        for number in signals:
            server.server.handle_exit(number, None)
        status, reply = answer(whole)
        assert (status, reply["error"]["code"]) == (503, "shutting_down")
        assert json.loads(stream_events(answer(streamed)[1])[-1]) == reply


def test_an_architecture_outside_the_decode_loop_is_served(bos_tokenizer, tmp_path):
    model = tiny_model("bloom")
    with pytest.warns(selfcond.SelfcondWarning, match="slower"):
        expected = selfcond.generate(model, bos_tokenizer, "The cat", None, 12, seed=1)[0]
        with serving(model, bos_tokenizer, tmp_path) as server:
            assert server.text(prompt="The cat", max_tokens=12, seed=1) == expected


def test_closing_puts_the_model_back(bos_tokenizer, folder):
    model = tiny_model()
    before = snapshot(model)
    with Service(model, bos_tokenizer, folder), pytest.raises(selfcond.SelfcondError, match="in use"):
        Service(model, bos_tokenizer, folder)
    assert snapshot(model) == before


def test_rows_that_take_turns_get_all_their_text_in_fewer_chunks(serve, monkeypatch):
    monkeypatch.setattr("selfcond.serve.batcher.CHUNKS_PER_SECOND", 1e-9)  # one turn in each step
    with serve() as server:
        asked = {"prompt": "Thé", "n": 6, "max_tokens": 40, "seed": 0, "logprobs": 1, "stop": ["a", "zz"]}
        whole = server.ask(PATH, asked)[1]
        events = stream_events(server.ask(PATH, asked | {"stream": True})[1])[:-1]
    chunks = [json.loads(event)["choices"][0] for event in events]
    assert 2 * 6 < len(chunks) <= 40 + 2 * 6  # the first and last tokens need no turn
    for choice in whole["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == choice["index"]]
        assert "".join(chunk["text"] for chunk in own) == choice["text"]
        assert [t for chunk in own for t in chunk["logprobs"]["tokens"]] == choice["logprobs"]["tokens"]
        assert [chunk["finish_reason"] for chunk in own] == [None] * (len(own) - 1) + [
            choice["finish_reason"]
        ]
