"""The body and reply of /v1/responses, which is OpenAI's Responses API, for text and without stored state.

It is served as a chat. It is unrelated to the units' responses in the package `selfcond.responses`.
"""

import time
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from selfcond.serve.batcher import Job, Piece, new_id
from selfcond.serve.errors import ApiError, to_json
from selfcond.serve.protocol import UNSUPPORTED, USE_VLLM, Conversation, Message, StrictModel
from selfcond.serve.replies import TokenDecoder

# These fields are not supported either. Each is accepted only with a value that turns its feature off.
ALSO_UNSUPPORTED: dict[str, list[Any]] = {
    "background": [False],
    "context_management": [[]],
    "prompt": [None],
    "truncation": ["disabled"],
}
STATEFUL_FIELDS = ("previous_response_id", "conversation")
LOGPROBS = "message.output_text.logprobs"  # No other value of `include` adds anything.
# This maps the type of an output item to the type of its content.
PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class InputMessage(Message):
    ignored: ClassVar[set[str]] = {*Message.ignored, "id", "phase", "status", "type"}


def _as_messages(items: Any) -> Any:
    """Convert `input` to messages. A reasoning item joins the assistant's message that follows it."""
    if not isinstance(items, list):
        return [{"role": "user", "content": items}] if isinstance(items, str) else items
    messages, reasoning = [], {}
    for item in items:
        kind = item.get("type") if isinstance(item, dict) else None
        if kind == "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            reasoning = {"reasoning": "".join(str(p.get("text", "")) for p in parts if isinstance(p, dict))}
        elif kind in (None, "message"):
            is_reply = isinstance(item, dict) and item.get("role") == "assistant"
            messages.append(reasoning | item if is_reply else item)
            reasoning = {}
        else:
            raise ValueError(f"an item of the type {kind!r} is not supported; send messages of text")
    return messages


class ReasoningOptions(StrictModel):
    # The reply holds the whole reasoning, so it needs no summary.
    ignored: ClassVar[set[str]] = {"generate_summary", "summary"}
    effort: str | None = None


class TextOptions(StrictModel):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: Literal["medium"] = "medium"

    @model_validator(mode="after")
    def _is_plain(self) -> Self:
        if self.format != {"type": "text"}:
            raise ValueError(f"only the format of plain text is supported; {USE_VLLM}")
        return self


class ResponseBody(Conversation):
    prompt_field: ClassVar[str] = "input"
    length_field: ClassVar[str] = "max_output_tokens"
    unsupported: ClassVar[dict[str, list[Any]]] = UNSUPPORTED | ALSO_UNSUPPORTED
    ignored: ClassVar[set[str]] = {*Conversation.ignored, *ALSO_UNSUPPORTED, "max_tool_calls"}
    input: Annotated[list[InputMessage], Field(min_length=1, fail_fast=True), BeforeValidator(_as_messages)]
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[str] = Field([])
    n: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _is_stateless(cls, fields: Any) -> Any:
        for name in STATEFUL_FIELDS:
            if isinstance(fields, dict) and fields.get(name) is not None:
                raise ValueError(
                    f"this server stores nothing; leave {name} out, and send the whole chat as input"
                )
        return fields

    @property
    def turns(self) -> list[Message]:
        system = (
            [Message.model_validate({"role": "system", "content": self.instructions})]
            if self.instructions
            else []
        )
        return [*system, *self.input]

    @property
    def effort(self) -> str | None:
        return self.reasoning.effort or self.reasoning_effort

    @property
    def new_tokens(self) -> int | None:
        return self.max_output_tokens or super().new_tokens

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if LOGPROBS in self.include else super().alternatives


class ResponseReply:
    """Like `Reply`, for this API. The output is a reasoning item, if there is one, and then a message."""

    def __init__(self, model: str, job: Job, token_decoder: TokenDecoder) -> None:
        body = job.body
        assert isinstance(body, ResponseBody)
        self._body, self._token_decoder, self._request = body, token_decoder, job.rows[0].request
        self._numbers = count()
        self._items: list[dict[str, Any]] = []  # The last item may still be in progress.
        self._texts: list[str] = []  # These are the text deltas of the last item.
        self._logprobs: list[dict[str, Any]] = []  # These are its log-probabilities.
        self._logprobs_sent = 0
        self._response = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.new_tokens,
            "temperature": self._request.sampling.temperature,
            "top_p": self._request.sampling.top_p,
            "seed": job.seed,
            "text": {"format": body.text.format},
            "parallel_tool_calls": False,
            "tool_choice": "none",
            "tools": [],
            "store": False,
        }

    def whole(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        list(self.chunks(pieces))  # This fills in the response.
        yield to_json(self._response).encode()

    def opening(self) -> bytes:
        return b"".join(self._event(name, response=self._response) for name in ("created", "in_progress"))

    def chunks(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        for piece in pieces:
            if piece.reasoning:
                yield from self._add("reasoning", piece.reasoning)
            if piece.text or piece.finish:
                yield from self._add("message", piece.text, logprobs=self._new_logprobs(piece.tokens))
            if piece.finish:
                status = "incomplete" if piece.finish == "length" else "completed"
                yield from self._close_item(status)
                details = {"reason": "max_output_tokens"} if status == "incomplete" else None
                self._response |= {
                    "status": status,
                    "incomplete_details": details,
                    "usage": self._usage(piece.tokens),
                }

    def closing(self) -> bytes:
        return self._event(str(self._response["status"]), response=self._response)

    def failure(self, error: ApiError) -> bytes:
        """The API puts the error's fields in the event itself, but OpenAI's clients raise only on `error`."""
        fields = error.body["error"] | error.body | {"type": "error", "sequence_number": next(self._numbers)}
        return f"event: error\ndata: {to_json(fields)}\n\n".encode()

    def _add(self, kind: str, text: str, **logprobs: list[dict[str, Any]]) -> Iterator[bytes]:
        if not self._items or self._items[-1]["type"] != kind:
            if self._items:
                yield from self._close_item("completed")
            yield from self._open_item(kind)
        self._texts.append(text)
        self._logprobs += logprobs.get("logprobs", [])
        if text or any(logprobs.values()):
            yield self._part_event(f"{PART_TYPES[kind]}.delta", delta=text, **logprobs)

    def _open_item(self, kind: str) -> Iterator[bytes]:
        self._texts, self._logprobs = [], []
        prefix = "msg_" if kind == "message" else "rs_"
        own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
        item: dict[str, Any] = {"id": new_id(prefix), "type": kind, "status": "in_progress", "content": []}
        self._items.append(item | own)
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])
        yield self._part_event("content_part.added", part=self._part())

    def _close_item(self, status: str) -> Iterator[bytes]:
        item, part = self._items[-1], self._part()
        item |= {"status": status, "content": [part]}
        fields = {name: part[name] for name in ("text", "logprobs") if name in part}
        yield self._part_event(f"{part['type']}.done", **fields)
        yield self._part_event("content_part.done", part=part)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _part(self) -> dict[str, Any]:
        kind = self._items[-1]["type"]
        part = {"type": PART_TYPES[kind], "text": "".join(self._texts)}
        return part | {"annotations": [], "logprobs": self._logprobs} if kind == "message" else part

    def _new_logprobs(self, tokens: int) -> list[dict[str, Any]]:
        """Return the log-probabilities not yet sent. As in a chat, they cover the reasoning too."""
        first, self._logprobs_sent = self._logprobs_sent, tokens
        return self._token_decoder.for_chat(self._request.logprobs[first:tokens])["content"]

    def _usage(self, tokens: int) -> dict[str, Any]:
        thoughts = [item["content"][0]["text"] for item in self._items if item["type"] == "reasoning"]
        reasoning = sum(
            len(self._token_decoder.tokenizer.encode(t, add_special_tokens=False)) for t in thoughts
        )
        return {
            "input_tokens": len(self._request.prompt),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning, tokens)},
            "total_tokens": len(self._request.prompt) + tokens,
        }

    def _part_event(self, name: str, **fields: Any) -> bytes:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, "content_index": 0}
        return self._event(name, **place, **fields)

    def _event(self, name: str, **fields: Any) -> bytes:
        if not self._body.stream:
            return b""
        content = {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{name}\ndata: {to_json(content)}\n\n".encode()
