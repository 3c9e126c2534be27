"""The Responses API as the official client sees it."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from selfcond.generation.reasoning import ReplyFormat, Splitter
from tests.generation.test_thinking import make, scripted
from tests.models import EOS
from tests.serve.harness import serving
from tests.serve.test_api import HELLO, MODEL, PETS_20, chat, typed

EVENT = TypeAdapter(ResponseStreamEvent)
THINK = ["<think>", "</think>"]
OWN_TEMPLATE = {
    "start_anchor": "assistant:",
    "fields": {"thinking": {"open": "<think>", "close": "</think>"}, "content": {"close": "</s>"}},
}


def asking(extra=None, **settings):
    settings = {"model": MODEL, "input": "Hello", "max_output_tokens": 24} | settings
    return settings | {"extra_body": {"seed": 3} | (extra or {})}


def events_of(server, **asked):
    events = [
        EVENT.validate_python(e.to_dict()) for e in server.openai.responses.create(**asked, stream=True)
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_a_response_is_the_librarys_reply_whole_and_streamed(server, library, tables):
    for asked, condition in [
        (asking(), None),
        (asking({"condition": PETS_20}), tables["pets"].top(20)),
        (asking(model=f"{MODEL}:pets"), tables["pets"].top(7)),
    ]:
        [expected] = library([HELLO], condition, 24, seed=3, details=True)
        whole, events = typed(Response, server.openai.responses.create(**asked)), events_of(server, **asked)
        deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
        assert whole.output_text == "".join(deltas) == events[-1].response.output_text == expected.text
        counts = whole.usage.input_tokens, whole.usage.output_tokens
        assert counts == (len(expected.prompt_tokens), len(expected.tokens))
        status = {"length": "incomplete", "stop": "completed"}[expected.finish]
        assert (whole.status, events[-1].type) == (status, f"response.{status}")


def test_a_reply_can_be_sent_back_with_instructions(server, library):
    earlier = server.openai.responses.create(**asking())
    more = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "More"}]}
    neutral = {"store": False, "tools": [], "text": {"format": {"type": "text"}}, "truncation": "disabled"}
    sent = asking(input=[*HELLO, *earlier.output, more], instructions="Be brief.", **neutral)
    said = [{"role": "assistant", "content": earlier.output_text}, {"role": "user", "content": "More"}]
    meant = [{"role": "system", "content": "Be brief."}, *HELLO, *said]
    assert server.openai.responses.create(**sent).output_text == library([meant], None, 24, seed=3)[0]


def test_logprobs_are_those_of_a_chat(server):
    asked = asking(include=["message.output_text.logprobs"], top_logprobs=2)
    expected = chat(server, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    whole = server.openai.responses.create(**asked).output[0].content[0].logprobs
    deltas = [event for event in events_of(server, **asked) if event.type.endswith("delta")]
    for found in whole, [own for event in deltas for own in event.logprobs]:
        assert [own.logprob for own in found] == pytest.approx([own.logprob for own in expected], abs=1e-4)


def test_the_stream_helper_gets_reasoning_and_then_a_message(tmp_path):
    tokenizer = make(THINK, template="{{ messages[-1].content }}:")
    with serving(scripted(tokenizer, ":<think>ab</think>cé</s>"), tokenizer, tmp_path) as server:
        with server.openai.responses.stream(**asking(temperature=0)) as stream:
            reply = stream.get_final_response()
        assert [(item.type, item.content[0].text) for item in reply.output] == [
            ("reasoning", "ab"),
            ("message", "cé"),
        ]
        assert (reply.status, reply.usage.output_tokens_details.reasoning_tokens) == ("completed", 2)
        again = asking(input=[*HELLO, *reply.output, *HELLO], temperature=0)
        names = list(dict.fromkeys(event.type for event in events_of(server, **again)))
    assert [name.removeprefix("response.") for name in names] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "reasoning_text.delta"),
        *("reasoning_text.done", "content_part.done", "output_item.done", "output_text.delta"),
        *("output_text.done", "completed"),
    ]


@pytest.mark.parametrize("response", [None, OWN_TEMPLATE])
@pytest.mark.parametrize(
    ("begun", "reply", "parts"),
    [("It is the", " oak", ("", " oak")), ("<think>" + "So " * 20 + "it", " is</think> Oak", (" is", "Oak"))],
)
def test_a_continued_message_goes_on_in_the_part_that_it_had_reached(response, begun, reply, parts):
    tokenizer = make(THINK, response=response)
    splitter = Splitter(ReplyFormat(tokenizer), tokenizer.encode(f"assistant:{begun}"), begun)
    assert splitter.feed(reply, tokenizer.encode(reply), is_last=True) == parts


def test_an_empty_reply_is_an_empty_message(server):
    with server.openai.responses.stream(**asking({"logit_bias": {str(EOS): 100}})) as stream:
        assert [item.content[0].text for item in stream.get_final_response().output] == [""]


def test_an_error_in_a_stream_is_raised(server):
    with pytest.raises(openai.APIError, match="not finite"):
        events_of(server, **asking({"condition": {"concept": "pets", "k": 300, "strength": 1e30}}))


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"previous_response_id": "resp_1"}, "whole chat"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "vLLM plugin"),
        ({"text": {"format": {"type": "json_object"}}}, "vLLM plugin"),
        ({"input": [{"type": "function_call_output", "call_id": "1", "output": "4"}]}, "messages of text"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input.0.content"),
        ({"input": []}, "input"),
        ({"input": [7]}, "JSON object"),
        ({"input": "a" * 300}, "maximum context length"),
        ({"max_output_tokens": 201}, "max_output_tokens is past"),
        ({"n": 2}, "n:"),
    ],
)
def test_what_it_lacks_is_refused(server, change, says):
    status, reply = server.ask("/v1/responses", {"input": "a"} | change)
    assert status == 400 and says in reply["error"]["message"]
