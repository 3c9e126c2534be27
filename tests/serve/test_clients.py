"""What evaluators and chat programs ask for: log-probabilities, conditions as models, and scores."""

import json
import signal
import socket
from dataclasses import replace

import openai
import pytest
from openai.types.chat import ChatCompletion

import selfcond
from selfcond.engine.request import Logprob
from selfcond.serve import routes, service
from selfcond.serve.replies import CompletionLogprobs, TokenDecoder
from tests.models import EOS, PETS, tiny_model
from tests.serve.harness import answer, wait_submitted, wait_until
from tests.serve.test_api import HELLO, MODEL, PETS_20, chat, complete, typed
from tests.serve.test_detokenizer import sentencepiece_like

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's completions


def values(logprobs):
    return pytest.approx([own.logprob for own in logprobs], abs=1e-4)


def test_penalties_min_p_and_biases_give_the_librarys_text(server, library):
    shared = {"presence_penalty": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "min_p": 0.2}
    found = server.text(prompt="The cat", seed=1, logit_bias={"70": 5}, **shared)
    assert found == library("The cat", None, 16, seed=1, logit_bias={70: 5}, **shared)[0]
    assert found != server.text(prompt="The cat", seed=1, **shared)


def test_a_completion_has_the_librarys_logprobs_whole_and_streamed(server, library, tables):
    asked = {"prompt": "Thé cat", "n": 2, "logprobs": 2, "echo": True, "max_tokens": 9}
    expected = library(["Thé cat"] * 2, tables["pets"].top(20), 9, seed=3, top_logprobs=2, echo=True)
    parts = [chunk.choices[0] for chunk in complete(server, PETS_20, **asked, stream=True)]
    for choice, own in zip(complete(server, PETS_20, **asked).choices, expected, strict=True):
        found = choice.logprobs
        assert (
            choice.text == "Thé cat" + own.text and found.token_logprobs[0] is found.top_logprobs[0] is None
        )
        assert found.token_logprobs[1:] == values(own.prompt_logprobs + own.logprobs)
        assert found.tokens[:6] == ["<s>", "T", "h", r"bytes:\xc3", r"bytes:\xa9", " "]
        assert found.text_offset[:10] == [0, 0, 1, 2, 2, 3, 4, 5, 6, 7]
        assert list(found.top_logprobs[9].values())[:2] == pytest.approx([v for _, v in own.logprobs[0].top])
        mine = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in mine) == choice.text
        for name in ("tokens", "text_offset"):
            assert [value for part in mine for value in getattr(part.logprobs, name)] == getattr(found, name)


def test_echo_scores_a_prompt_with_no_new_token_or_one_that_ends_the_text(server):
    ids = list(range(256))
    reply = complete(server, prompt=[ids, ids[:5]], echo=True, max_tokens=0, logprobs=0)
    assert [(len(c.logprobs.tokens), c.finish_reason) for c in reply.choices] == [
        (256, "length"),
        (5, "length"),
    ]
    assert reply.usage.completion_tokens == 0
    ended = complete(server, prompt=ids[:5], echo=True, max_tokens=1, logprobs=1, logit_bias={str(EOS): 100})
    assert ended.choices[0].logprobs.tokens == [*reply.choices[1].logprobs.tokens, "</s>"]
    assert complete(server, echo=True, max_tokens=0).choices[0].text == "The cat"


def test_a_chat_has_the_librarys_logprobs_under_a_reply_condition(server, library, tables):
    [expected] = library([HELLO], tables["pets"].top(20), 24, seed=3, top_logprobs=3)
    found = typed(ChatCompletion, chat(server, PETS_20, logprobs=True, top_logprobs=3)).choices[0]
    entries = found.logprobs.content
    assert [own.logprob for own in entries] == values(expected.logprobs)
    assert bytes(byte for own in entries for byte in own.bytes).decode(errors="replace") == expected.text
    assert {len(own.top_logprobs) for own in entries} == {3}
    chunks = chat(server, PETS_20, logprobs=True, stream=True)
    assert [own.token for c in chunks for own in c.choices[0].logprobs.content] == [e.token for e in entries]


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    tokenizer, _ = sentencepiece_like()
    first, *rest = tokenizer.encode("▁a▁aé")
    found = CompletionLogprobs(TokenDecoder(tokenizer, [0])).echoed(
        "a aé", first, [Logprob(t, float("-inf"), ()) for t in rest]
    )
    assert found["tokens"] == [" a", " a", r"bytes:\xc3", r"bytes:\xa9"] and found["text_offset"] == [
        0,
        1,
        3,
        3,
    ]
    assert found["token_logprobs"] == [None, -9999, -9999, -9999]


def test_too_many_logprobs_are_refused(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_LOGPROBS", 100)
    with pytest.raises(openai.BadRequestError, match="120 log-probabilities"):
        complete(server, logprobs=4)


def test_an_assistant_may_have_said_nothing_or_refused(server, library):
    def ask(**said):
        hinted = [{"type": "text", "text": "Hello", "prompt_cache_breakpoint": {"mode": "explicit"}}]
        messages = [{"role": "user", "content": hinted}, {"role": "assistant", **said}, *HELLO]
        return chat(server, messages=messages).choices[0].message.content

    meant = [[*HELLO, {"role": "assistant", "content": said}, *HELLO] for said in ("", "No.", "No.")]
    found = [
        ask(content=None),
        ask(content=None, refusal="No."),
        ask(content=[{"type": "refusal", "refusal": "No."}]),
    ]
    assert found == library(meant, None, 24, seed=[3] * 3)
    with pytest.raises(openai.BadRequestError, match="vLLM plugin"):
        ask(tool_calls=[{"id": "1"}])


def test_conditions_are_models(serve, tmp_path, tables, library):
    for name, saved in (tables | {"a:b": tables["rain"].top(9)}).items():
        saved.save(tmp_path / f"{name}.parquet")
    (tmp_path / "broken.parquet").write_text("x")
    with serve(tmp_path, name="maker/tiny:1") as server:
        models, create = server.openai.models, server.openai.chat.completions.create
        assert [model.id for model in models.list()] == [f"{MODEL}:1", f"{MODEL}:1:a:b", f"{MODEL}:1:pets"]
        assert models.retrieve("tiny:1:pets").id == f"{MODEL}:1:pets"
        for name, condition in ("pets", tables["pets"].top(7)), ("a:b", tables["rain"].top(9)):
            reply = create(model=f"{MODEL}:1:{name}", messages=HELLO, max_tokens=9, seed=0)
            assert reply.choices[0].message.content == library([HELLO], condition, 9)[0]
            assert reply.model == f"{MODEL}:1:{name}"
        for name, status in [("none", 404), ("", 404), ("rain", 400), ("broken", 400)]:
            assert server.ask("/v1/completions", {"model": f"{MODEL}:1:{name}", "prompt": "a"})[0] == status
            assert server.ask(f"/v1/models/{MODEL}:1:{name}")[0] == 404
        both = {"model": "tiny:1:pets", "prompt": "a", "condition": "a:b"}
        assert "names a condition already" in server.ask("/v1/completions", both)[1]["error"]["message"]


def test_scores_are_the_librarys_and_leave_running_rows_alone(
    serve, tables, bos_tokenizer, library, monkeypatch
):
    monkeypatch.setattr(routes, "SCORE_BATCH_TOKENS", 20)
    texts = ["My cat é", "Rain fell on the town all day long.", "A", "cat"]
    expected = selfcond.score(tiny_model(), bos_tokenizer, list(tables.values()), texts, k=9)
    with serve() as server:
        server.gate.allow(0)
        running = server.send("/v1/completions", {"prompt": "The cat", "seed": 0, "condition": PETS_20})
        server.gate.wait_blocked()
        scored = server.send("/v1/score", {"concept": list(tables), "input": texts, "k": 9, "by_token": True})
        wait_until(lambda: not server.service.batcher._inbox.empty())
        server.gate.allow()
        assert answer(running)[1]["choices"][0]["text"] == library("The cat", tables["pets"].top(20), 16)[0]
        for entry, reading in zip(answer(scored)[1]["data"], expected.readings, strict=True):
            assert list(entry["scores"].values()) == pytest.approx(reading.total, abs=1e-4)
            assert entry["tokens"] == reading.pieces
            assert entry["token_scores"]["rain"] == pytest.approx(reading.values[:, 1], abs=1e-4)
        [entry] = server.ask("/v1/score", {"model": "tiny:pets", "input": "cat", "k": 9})[1]["data"]
        assert entry == {
            "object": "score",
            "index": 0,
            "scores": {"pets": pytest.approx(expected[3, 0], abs=1e-4)},
        }


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"concept": None}, "name of a table"),
        ({"concept": "none"}, "no concept"),
        ({"input": []}, "input"),
        ({"input": [""]}, "token"),
        ({"input": "\ud800"}, "nicode"),
        ({"input": "a" * 300}, "256"),
        ({"k": 0}, "k:"),
    ],
)
def test_a_bad_request_for_scores_is_refused(server, change, says):
    status, reply = server.ask("/v1/score", {"concept": "pets", "input": "a"} | change)
    assert status == 400 and says in reply["error"]["message"]


def test_a_saved_condition_scores_with_its_probe(serve, tmp_path, tables, bos_tokenizer):
    probe, bare = selfcond.find_probe(tiny_model(), bos_tokenizer, PETS), tables["pets"].top(3)
    replace(bare, measures={"probe": probe.to_json()}).save(tmp_path / "steered.parquet")
    bare.save(tmp_path / "bare.parquet")
    [expected] = selfcond.score(tiny_model(), bos_tokenizer, probe, "A cat.").readings
    with serve(tmp_path) as server:
        assert [own["has_detector"] for own in server.ask("/v1/concepts")[1]["data"]] == [False, True]
        [entry] = server.ask("/v1/score", {"concept": "steered", "input": "A cat.", "by_token": True})[1][
            "data"
        ]
        assert entry["scores"]["steered"] == pytest.approx(expected.total, abs=1e-3)
        assert entry["token_scores"]["steered"] == pytest.approx(expected.values, abs=1e-3)
        status, reply = server.ask("/v1/score", {"concept": "bare", "input": "a"})
        assert status == 400 and "carries no detector" in reply["error"]["message"]


def test_a_small_request_passes_a_large_one(serve):
    with serve(max_rows=2) as server:
        server.gate.allow(0)
        large = server.send("/v1/completions", {"prompt": ["a" * 200] * 3, "n": 4, "max_tokens": 50})
        server.gate.wait_blocked()
        small = server.send("/v1/completions", {"prompt": "a", "max_tokens": 1})
        wait_submitted(server, 13)
        server.gate.allow(2)  # the held step, and one more
        assert answer(small)[0] == 200
        large.close()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("by_signal", [False, True])
def test_a_reader_that_stalls_is_cut_off_without_a_traceback(serve, stream, by_signal, caplog, monkeypatch):
    monkeypatch.setattr("selfcond.serve.app.GOODBYE_SECONDS", 0.1)
    with serve(stall_seconds=1000 if by_signal else 1, drain_seconds=0) as server, socket.socket() as reader:
        server.server.servers[0].sockets[0].setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        reader.connect(("127.0.0.1", server.port))
        body = json.dumps({"messages": HELLO, "n": 8, "max_tokens": 30, "top_logprobs": 20, "stream": stream})
        head = "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        reader.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body}".encode())
        wait_until(lambda: server.server._unsent)
        if by_signal:
            server.server.handle_exit(signal.SIGTERM, None)
            wait_until(lambda: not server.thread.is_alive())
        wait_until(lambda: not server.server.server_state.connections and not server.service._jobs)
    assert not caplog.text
