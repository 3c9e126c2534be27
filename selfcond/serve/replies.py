"""Pieces of text, dressed as OpenAI's completions and chat completions."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from selfcond.generation.text import decode_after
from selfcond.serve.errors import ApiError, to_json
from selfcond.serve.job import Job, Piece, new_id
from selfcond.serve.logprobs import Columns, Speller
from selfcond.serve.protocol import ChatBody

DONE = b"data: [DONE]\n\n"
REASONING_KEYS = ("reasoning_content", "reasoning")  # clients look for one or the other


class Reply:
    """It comes in parts, none longer than a choice, so that other requests can be served in between."""

    def __init__(self, model: str, job: Job, speller: Speller) -> None:
        self._body, self._speller = job.body, speller
        self._chat, self._requests = isinstance(job.body, ChatBody), [row.request for row in job.rows]
        self._with_usage = job.body.stream_options.include_usage
        self._tokens: dict[int, int] = {}  # by choice
        self._columns: dict[int, Columns] = {}
        kind = "chat.completion.chunk" if job.body.stream else "chat.completion"
        head = {
            "id": new_id("chatcmpl-" if self._chat else "cmpl-"),
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "seed": job.seed,
        }
        self._start = f'{to_json(head)[:-1]},"choices":['  # every chunk repeats it

    def whole(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        yield self._start.encode()
        for piece in sorted(pieces):
            yield (
                b"," * bool(piece.choice) + to_json(self._choice(piece, "message", role="assistant")).encode()
            )
        yield f'],"usage":{to_json(self._usage())}}}'.encode()

    def opening(self) -> bytes:
        starts = [Piece(index, "", None, 0) for index in range(len(self._requests) if self._chat else 0)]
        return b"".join(
            self._chunk(to_json(self._choice(piece, "delta", role="assistant"))) for piece in starts
        )

    def chunks(self, pieces: Iterable[Piece]) -> Iterator[bytes]:
        return (self._chunk(to_json(self._choice(piece, "delta"))) for piece in pieces)

    def closing(self) -> bytes:
        return (self._chunk("", to_json(self._usage())) if self._with_usage else b"") + DONE

    def failure(self, error: ApiError) -> bytes:
        return f"data: {to_json(error.body)}\n\n".encode()

    def _choice(self, piece: Piece, key: str, **role: str) -> dict[str, Any]:
        if self._chat:
            reasoning = dict.fromkeys(REASONING_KEYS if piece.reasoning else (), piece.reasoning)
            own = {key: role | {"content": piece.text} | reasoning, "logprobs": self._chat_logprobs(piece)}
        else:
            echoed = self._echoed(piece.choice)
            own = {"text": (echoed or "") + piece.text, "logprobs": self._completion_logprobs(piece, echoed)}
        self._tokens[piece.choice] = piece.tokens
        return {"index": piece.choice, **own, "finish_reason": piece.finish}

    def _echoed(self, choice: int) -> str | None:
        """The prompt, if it is asked for and the choice begins here."""
        if not self._body.echo or choice in self._tokens:
            return None
        prompt = self._body.prompts[choice // self._body.n]
        return prompt if isinstance(prompt, str) else decode_after(self._speller.tokenizer, [], prompt)

    def _chat_logprobs(self, piece: Piece) -> Any:
        if self._body.alternatives is None:
            return None
        first = self._tokens.get(piece.choice, 0)
        return self._speller.for_chat(self._requests[piece.choice].logprobs[first : piece.tokens])

    def _completion_logprobs(self, piece: Piece, echoed: str | None) -> Any:
        if self._body.alternatives is None:
            return None
        request = self._requests[piece.choice]
        columns = self._columns.setdefault(piece.choice, Columns(self._speller))
        parts = [] if echoed is None else [columns.echoed(echoed, request.prompt[0], request.prompt_logprobs)]
        # Evaluators echo a text with one new token, and drop the last entry. So a stop token must have one.
        is_whole = self._body.echo and piece.finish and piece.tokens == len(request.tokens)
        new = request.logprobs[self._tokens.get(piece.choice, 0) : None if is_whole else piece.tokens]
        parts.append(columns.following(new))
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}

    def _chunk(self, choice: str, usage: str = "null") -> bytes:
        """Both arguments are JSON."""
        rest = f',"usage":{usage}' if self._with_usage else ""
        return f"data: {self._start}{choice}]{rest}}}\n\n".encode()

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(request.prompt) for request in self._requests[:: self._body.n])
        completion = sum(self._tokens.values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
