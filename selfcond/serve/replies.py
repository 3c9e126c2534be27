"""Pieces of text, dressed as OpenAI's completions and chat completions."""

import time
import uuid
from collections.abc import Iterable
from typing import Any

from selfcond.serve.errors import to_json
from selfcond.serve.job import Job, Piece
from selfcond.serve.protocol import ChatBody

DONE = b"data: [DONE]\n\n"


def event(content: Any) -> bytes:
    return f"data: {to_json(content)}\n\n".encode()


class Reply:
    def __init__(self, model: str, job: Job) -> None:
        body = job.body
        self._chat, self._choices = isinstance(body, ChatBody), len(job.rows)
        self._with_usage = body.stream_options.include_usage
        self._prompt_tokens = sum(len(row.request.prompt) for row in job.rows[:: body.n])
        self._tokens: dict[int, int] = {}  # by choice
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "seed": job.seed,
        }

    def whole(self, pieces: Iterable[Piece]) -> dict[str, Any]:
        choices = [self._choice(piece, "message", role="assistant") for piece in sorted(pieces)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def opening(self) -> bytes:
        starts = [Piece(index, "", None, 0) for index in range(self._choices if self._chat else 0)]
        return b"".join(self._chunk([self._choice(piece, "delta", role="assistant")]) for piece in starts)

    def chunks(self, pieces: Iterable[Piece]) -> bytes:
        return b"".join(self._chunk([self._choice(piece, "delta")]) for piece in pieces)

    def closing(self) -> bytes:
        return (self._chunk([], self._usage()) if self._with_usage else b"") + DONE

    def _choice(self, piece: Piece, key: str, **role: str) -> dict[str, Any]:
        self._tokens[piece.choice] = piece.tokens
        text = {key: role | {"content": piece.text}} if self._chat else {"text": piece.text}
        return {"index": piece.choice, **text, "logprobs": None, "finish_reason": piece.finish}

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> bytes:
        return event(self._head | {"choices": choices} | ({"usage": usage} if self._with_usage else {}))

    def _usage(self) -> dict[str, int]:
        prompt, completion = self._prompt_tokens, sum(self._tokens.values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
