"""The API as the official client sees it."""

import json

import openai
import pytest
from openai.types import Completion, CompletionChoice, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import selfcond
from tests.models import BOS, tiny_model, tiny_tokenizer
from tests.serve.harness import serving, stream_events

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's completions

MODEL = "maker/tiny"
HELLO = [{"role": "user", "content": "Hello"}]
PETS_20 = {"concept": "pets", "k": 20}


def typed(kind, reply):
    """The client builds its replies without checking them; this checks."""
    return kind.model_validate(reply.to_dict(), strict=True)


def complete(server, condition=None, **settings):
    settings = {"prompt": "The cat", "max_tokens": 24, "seed": 3} | settings
    return server.openai.completions.create(model=MODEL, extra_body={"condition": condition}, **settings)


def chat(server, condition=None, **settings):
    settings = {"messages": HELLO, "max_completion_tokens": 24, "seed": 3} | settings
    return server.openai.chat.completions.create(model=MODEL, extra_body={"condition": condition}, **settings)


def test_every_kind_of_condition_gives_the_librarys_text(server, library, tables):
    pets, rain = tables["pets"], tables["rain"]
    cases = [
        (None, None),
        (PETS_20, pets.top(20)),
        ({"concept": "pets"}, pets.top(12)),
        (PETS_20 | {"strength": 0.4}, pets.top(20, strength=0.4)),
        (PETS_20 | {"positions": "reply"}, pets.top(20, positions="reply")),
        (PETS_20 | {"value": "off_mean"}, pets.top(20, "off_mean")),
        (PETS_20 | {"kind": "det0"}, pets.det0(20)),
        ({"concept": "pets", "kind": "det0"}, pets.det0(90)),
        (PETS_20 | {"kind": "bottom"}, pets.bottom(20)),
        (PETS_20 | {"kind": "random", "seed": 5}, pets.random(20, seed=5)),
        ({"concept": "pets", "kind": "aura"}, pets.aura()),
        ([PETS_20, {"concept": "rain", "k": 9}], selfcond.combine(pets.top(20), rain.top(9))),
        (
            [PETS_20 | {"forced_tokens": 2}, {"concept": "rain", "k": 9}],
            selfcond.combine(pets.top(20).with_positions(None, forced_tokens=2), rain.top(9)),
        ),
    ]
    expected = library(["The cat"] * len(cases), [c for _, c in cases], 24, seed=[3] * len(cases))
    assert len(set(expected)) == len(cases)
    assert [typed(Completion, complete(server, spec)).choices[0].text for spec, _ in cases] == expected
    for plain in ([], {"concept": "pets", "k": 0}, PETS_20 | {"strength": 0}):
        assert complete(server, plain).choices[0].text == expected[0]


def test_choices_are_the_librarys_rows(server, library, tables):
    reply = complete(server, PETS_20, prompt=["One", "Another"], n=2, temperature=0.8, top_p=0.9)
    expected = library(["One", "One", "Another", "Another"], tables["pets"].top(20), 24, 0.8, None, 0.9, 3)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
    assert reply.usage.prompt_tokens == len("One") + len("Another") + 2
    assert server.text(prompt="One", top_k=3, seed=1) == library("One", None, 16, top_k=3, seed=1)[0]


def test_a_prompt_may_be_token_ids(server, bos_tokenizer):
    ids, text = bos_tokenizer("The cat")["input_ids"], complete(server).choices[0].text
    assert complete(server, prompt=ids).choices[0].text == text
    assert complete(server, prompt=[ids, ids]).choices[0].text == text


def test_without_a_seed_one_is_drawn_and_told(server):
    first, second = (complete(server, seed=None) for _ in range(2))
    assert first.seed != second.seed
    assert complete(server, seed=first.seed).choices[0].text == first.choices[0].text


def test_usage_and_finish_reasons(server, bos_tokenizer):
    ids = bos_tokenizer("The cat")["input_ids"]
    rows = [
        selfcond.Request(ids, 100, seed=3 + i, stop_tokens=[bos_tokenizer.eos_token_id]) for i in range(24)
    ]
    with selfcond.open_engine(tiny_model()) as engine:
        list(engine.run(rows))
    reply = complete(server, n=24, max_tokens=100)
    assert [choice.finish_reason for choice in reply.choices] == [row.finish for row in rows]
    assert {row.finish for row in rows} == {"stop", "length"}
    generated = sum(len(row.tokens) for row in rows)
    assert reply.usage.to_dict() == {
        "prompt_tokens": len(ids),
        "completion_tokens": generated,
        "total_tokens": len(ids) + generated,
    }


def test_a_stream_joins_to_the_whole_reply(server):
    whole = complete(server, PETS_20, n=3, max_tokens=80)
    options = {"include_usage": True}
    *chunks, last = complete(server, PETS_20, n=3, max_tokens=80, stream=True, stream_options=options)
    assert typed(Completion, last).usage == whole.usage and last.choices == []
    assert len({chunk.id for chunk in chunks}) == 1 and len(chunks) > 20
    for choice in whole.choices:
        *parts, end = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in [*parts, end]) == choice.text
        assert {part.finish_reason for part in parts} == {None}
        assert typed(CompletionChoice, end).finish_reason == choice.finish_reason
    events = stream_events(server.ask("/v1/completions", {"prompt": "a", "stream": True})[1])
    assert events[-1] == "[DONE]" and not any("usage" in json.loads(event) for event in events[:-1])


def test_a_stop_string_is_cut_and_ends_the_row(server):
    whole = complete(server, max_tokens=100).choices[0]
    start = next(i for i in range(5, len(whole.text)) if whole.text[i : i + 3].isascii())
    stop = whole.text[start : start + 3]
    reply = complete(server, max_tokens=100, stop=stop)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (whole.text.split(stop)[0], "stop")
    assert reply.usage.completion_tokens < 100
    chunks = complete(server, max_tokens=100, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.choices[0].text


def test_chat_uses_the_template_with_one_bos_and_forces_the_reply(server, library, tables, bos_tokenizer):
    pets = tables["pets"]
    conditions = [pets.top(20, positions="reply"), pets.top(20, positions="all"), pets.top(7)]
    expected = library([HELLO] * 3, conditions, 24, seed=[3] * 3)
    specs = [PETS_20, PETS_20 | {"positions": "all"}, {"concept": "pets"}]
    replies = [typed(ChatCompletion, chat(server, spec)) for spec in specs]
    assert [reply.choices[0].message.content for reply in replies] == expected and len(set(expected)) == 3
    ids = bos_tokenizer("user: Hello\nassistant:")["input_ids"]
    assert ids.count(BOS) == 1 and replies[0].usage.prompt_tokens == len(ids)


def test_chat_streams(server):
    whole = chat(server, PETS_20, n=2)
    stream = chat(server, PETS_20, n=2, stream=True, stream_options={"include_usage": True})
    chunks = [typed(ChatCompletionChunk, chunk) for chunk in stream]
    assert chunks[-1].usage == whole.usage
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant" and parts[-1].finish_reason == choice.finish_reason
        assert "".join(part.delta.content for part in parts) == choice.message.content
    with server.openai.chat.completions.stream(model=MODEL, messages=HELLO, seed=3) as helper:
        list(helper)
        said = helper.current_completion_snapshot.choices[0].message.content
    assert said == chat(server, max_completion_tokens=200).choices[0].message.content


def test_what_real_clients_send_changes_nothing(server, library):
    earlier = chat(server).choices[0].message
    sent = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}], "name": "sam"},
        earlier.model_dump(),  # with a null for every field that it lacks
        {"role": "user", "content": "More"},
    ]
    said = {"role": "assistant", "content": earlier.content}
    meant = [{"role": "system", "content": "Be brief."}, *HELLO, said, sent[-1]]
    neutral = {"frequency_penalty": 0, "presence_penalty": 0.0, "logit_bias": {}, "logprobs": False}
    neutral |= {"user": "u", "tools": [], "tool_choice": "auto", "response_format": {"type": "text"}}
    neutral |= {"stop": None, "n": None, "top_p": 1, "store": False, "metadata": {"a": "b"}, "max_tokens": 24}
    assert (
        chat(server, messages=sent, **neutral).choices[0].message.content
        == library([meant], None, 24, seed=3)[0]
    )
    plain = complete(server, n=2)
    assert complete(server, n=2, best_of=2, echo=False, logprobs=None, stop="").choices == plain.choices
    with_bom = json.dumps({"prompt": "The cat", "seed": 3, "max_tokens": 24}).encode("utf-8-sig")
    reply = server.ask("/v1/completions", with_bom, {"content-type": "application/json; charset=utf-8"})[1]
    assert reply["choices"][0]["text"] == plain.choices[0].text


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"min_p": 2}, "min_p"),
        ({"logit_bias": {"258": 10}}, "vocabulary ends at 257"),
        ({"logit_bias": {"cat": 10}}, "logit_bias"),
        ({"logit_bias": {"5": 101}}, "logit_bias"),
        ({"logprobs": 21}, "logprobs"),
        ({"logprobs": -1}, "logprobs"),
        ({"tools": [{"type": "function"}]}, "vLLM plugin"),
        ({"tool_choice": "required"}, "vLLM plugin"),
        ({"response_format": {"type": "json_schema"}}, "vLLM plugin"),
        ({"best_of": 3}, "best_of is not supported"),
        ({"suffix": "end"}, "suffix is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"conditon": PETS_20}, "'conditon' is not a field"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 201}, "limit of 200"),
        ({"max_tokens": 4, "max_completion_tokens": 5}, "differ"),
        ({"prompt": "a" * 250}, "context length of 256"),
        ({"prompt": "a" * 9000}, "over 256 tokens"),
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [1, 258]}, "vocabulary"),
        ({"prompt": [-1]}, "negative"),
        ({"prompt": "\ud800"}, "Unicode"),
        ({"prompt": ["a"] * 100, "n": 2}, "200 choices"),
        ({"n": 0}, "n:"),
        ({"n": True}, "n:"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 2**63 - 1, "n": 2}, "seed"),
        ({"stop": [1]}, "stop"),
        ({"stop_token_ids": [258]}, "vocabulary ends at 257"),
        ({"stop_token_ids": [-1]}, "stop_token_ids"),
        ({"echo": True, "logprobs": 1, "condition": PETS_20 | {"positions": "reply"}}, "reply starts"),
        ({"prompt": "a" * 250}, "prompt is too long: this model's maximum context length is 256 tokens"),
        ({"stream": "yes"}, "stream"),
        ({"condition": 7}, "JSON object"),
        ({"condition": {"k": 3}}, "concept"),
        ({"condition": {"concept": "\ud800" * 2000}}, "concept"),
        ({"condition": {"concept": "rain"}}, "no tuned k"),
        ({"condition": {"concept": "pets", "value": "on_p90"}}, "selfcond tune --value on_p90"),
        ({"condition": {"concept": "pets", "kind": "best"}}, "unknown kind"),
        ({"condition": PETS_20 | {"k": -1}}, "k is -1"),
        ({"condition": PETS_20 | {"k": 10**6}}, "smaller k"),
        ({"condition": PETS_20 | {"k": 2.5}}, "condition.0.k"),
        ({"condition": PETS_20 | {"kind": "aura"}}, "takes no k"),
        ({"condition": PETS_20 | {"positions": "some"}}, "all, reply"),
        ({"condition": PETS_20 | {"strength": 1e300}}, "strength"),
        ({"condition": PETS_20 | {"strenght": 2}}, "'strenght' is not a field"),
    ],
)
def test_a_bad_request_is_refused_before_it_joins(server, change, says):
    passes = server.gate.passes
    status, reply = server.ask("/v1/completions", {"prompt": "a", "max_tokens": 8} | change)
    assert status == 400 and says in reply["error"]["message"] and len(reply["error"]["message"]) < 700
    assert reply["error"].keys() == {"message", "type", "param", "code"}
    assert server.gate.passes == passes


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b"[" * 9000, b"1" * 9000])
def test_a_body_that_is_no_object_is_refused(server, body):
    status, reply = server.ask("/v1/chat/completions", body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize(
    "messages",
    [
        [],
        [{"role": "user"}],
        [{"role": "tool", "content": "4"}],
        [{"role": "user", "content": 4}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
        [{"role": "assistant", "content": "", "tool_calls": [{"id": "1"}]}],
    ],
)
def test_messages_that_are_not_text_are_refused(server, messages):
    with pytest.raises(openai.BadRequestError, match="messages"):
        chat(server, messages=messages)


def test_the_default_length_gives_way_to_the_context(server):
    assert server.ask("/v1/completions", {"prompt": "a" * 250, "seed": 0})[1]["usage"]["total_tokens"] == 256
    status, reply = server.ask("/v1/completions", {"prompt": "a" * 255})
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")


@pytest.mark.parametrize("stop", [{"stop": ["<s>"]}, {"stop": "<s><s>"}, {"stop_token_ids": [BOS]}])
def test_a_special_token_can_end_a_text(server, stop):
    for path, prompt in ("completions", {"prompt": "a"}), ("chat/completions", {"messages": HELLO}):
        asked = prompt | {"max_tokens": 9, "logit_bias": {str(BOS): 100}}
        ends = [
            server.ask(f"/v1/{path}", asked | more)[1]["choices"][0]["finish_reason"] for more in ({}, stop)
        ]
        assert ends == ["length", "stop"]


def test_stop_token_ids_end_a_text_before_an_ordinary_token(server, library):
    tokens = library("The cat", None, 24, seed=3, details=True)[0].tokens
    [expected] = library("The cat", None, 24, seed=3, stop_tokens=[tokens[5]], details=True)
    reply = server.ask("/v1/completions", {"prompt": "The cat", "seed": 3, "stop_token_ids": [tokens[5]]})[1]
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (expected.text, "stop")


@pytest.mark.parametrize(
    "ending",
    [
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"add_generation_prompt": False},
    ],
)
def test_a_chat_ends_its_prompt_as_transformers_does(server, library, bos_tokenizer, ending):
    messages = [*HELLO, {"role": "assistant", "content": "One is the"}]
    ids = bos_tokenizer.apply_chat_template(messages, **ending)["input_ids"]
    reply = server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 9, "seed": 3} | ending)[1]
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert reply["choices"][0]["message"]["content"] == library([ids], None, 9, seed=3)[0]
    both = {"messages": messages, "continue_final_message": True, "add_generation_prompt": True}
    assert "give only one" in server.ask("/v1/chat/completions", both)[1]["error"]["message"]


def test_tools_that_may_not_be_called_change_nothing(server):
    tool = {"name": "add", "parameters": {}}
    for unused in (
        {"tools": [{"type": "function", "function": tool}], "tool_choice": "none"},
        {"functions": [tool], "function_call": "none"},
    ):
        assert chat(server, **unused).choices == chat(server).choices


def test_chat_needs_a_template(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    with (
        serving(tiny_model(), tokenizer, folder) as server,
        pytest.raises(openai.BadRequestError, match="template"),
    ):
        chat(server)


def test_models_concepts_and_health(server, tables):
    assert [typed(Model, model).id for model in server.openai.models.list()] == [MODEL, f"{MODEL}:pets"]
    assert server.openai.models.retrieve(MODEL).id == server.openai.models.retrieve("tiny").id == MODEL
    with pytest.raises(openai.NotFoundError, match="not served here") as refusal:
        server.openai.completions.create(model="other", prompt="a")
    assert refusal.value.code == "model_not_found"
    listed = [(c["id"], c["units"], c["tuned"]) for c in server.ask("/v1/concepts")[1]["data"]]
    assert listed == [(name, len(experts), experts.tuned) for name, experts in tables.items()]
    assert server.ask("/health") == (200, {"status": "ok"})
    for path, status in [("/v1/nothing", 404), ("/v1/completions", 405)]:
        found, reply = server.ask(path)
        assert found == status and path in reply["error"]["message"]


def test_metrics_count_and_take_no_labels_from_requests(server):
    counted = [
        ("generated_tokens_total", {}),
        ("time_to_first_token_seconds_count", {}),
        ("requests_total", {"route": "/v1/completions", "status": "200"}),
        ("requests_total", {"route": "other", "status": "404"}),
    ]
    before = [server.metric(name, **labels) for name, labels in counted]
    tokens = complete(server, PETS_20, n=2).usage.completion_tokens
    server.ask("/invented")
    server.ask("/v1/models/invented")
    after = [server.metric(name, **labels) for name, labels in counted]
    assert [b - a for a, b in zip(before, after, strict=True)] == [tokens, 2, 1, 2]
    assert "invented" not in server.ask("/metrics")[1]
