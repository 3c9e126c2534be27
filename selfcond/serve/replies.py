"""The replies of /v1/completions and /v1/chat/completions, whole or streamed, with log-probabilities."""

import codecs
import re
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from selfcond.engine.request import Logprob
from selfcond.generation.prompts import decode_after
from selfcond.model.anatomy import Tokenizer
from selfcond.serve.batcher import Job, Piece, new_id
from selfcond.serve.detokenizer import BYTE_TOKEN, INCOMPLETE
from selfcond.serve.errors import ApiError, to_json
from selfcond.serve.protocol import ChatBody

LOWEST = -9999.0  # JSON has no -inf, and OpenAI writes this in its place.
# This maps the characters of a byte-level vocabulary to their bytes.
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}

DONE = b"data: [DONE]\n\n"
REASONING_KEYS = ("reasoning_content", "reasoning")  # Some clients read the first key, others the second.


class DecodedToken(NamedTuple):
    text: str  # Part of a character appears in OpenAI's notation, such as bytes:\xe2\x80.
    data: bytes


class TokenDecoder:
    """Gives the text and bytes that a single token has in the middle of a text."""

    def __init__(self, tokenizer: Tokenizer, specials: Collection[int]) -> None:
        self.tokenizer, self.specials = tokenizer, specials
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self.decode = cache(self._decode)

    def _decode(self, token: int) -> DecodedToken:
        if token >= len(self.tokenizer):  # A model's vocabulary is often padded past its tokenizer's.
            return DecodedToken(f"token_id:{token}", b"")
        text = decode_after(self.tokenizer, self._before, [token], specials=True)
        if INCOMPLETE not in text:
            return DecodedToken(text, text.encode())
        piece = str(self.tokenizer.convert_ids_to_tokens(token))
        if re.fullmatch(BYTE_TOKEN, piece):
            data = bytes.fromhex(piece[3:5])
        elif set(piece) <= _BYTES.keys():
            data = bytes(map(_BYTES.__getitem__, piece))
        else:
            return DecodedToken(f"token_id:{token}", text.encode())
        return DecodedToken("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data)

    def for_chat(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text, data = self.decode(token)
            return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, logprob, top in logprobs
        ]
        return {"content": content, "refusal": None}


class CompletionLogprobs:
    """Formats the log-probabilities of one choice of a completion, a few tokens at a time."""

    def __init__(self, token_decoder: TokenDecoder) -> None:
        self.token_decoder, self._offset = token_decoder, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def echoed(self, text: str, first: int, logprobs: Sequence[Logprob]) -> dict[str, list[Any]]:
        """Format the tokens of the prompt `text`. Its first token has no log-probability."""
        columns = self.following([Logprob(first, 0.0, ()), *logprobs], text)
        columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        self._offset = len(text)
        return columns

    def following(self, logprobs: Sequence[Logprob], text: str | None = None) -> dict[str, list[Any]]:
        decode = self.token_decoder.decode
        return {
            "tokens": [decode(own.token).text for own in logprobs],
            "token_logprobs": [_finite(own.logprob) for own in logprobs],
            "top_logprobs": [self._top(own) for own in logprobs],
            "text_offset": [self._advance(own.token, text) for own in logprobs],
        }

    def _top(self, own: Logprob) -> dict[str, float]:
        """Return the top tokens and the chosen one. If two have the same text, the likelier one is kept."""
        top: dict[str, float] = {}
        for token, logprob in (*own.top, (own.token, own.logprob)):
            top.setdefault(self.token_decoder.decode(token).text, _finite(logprob))
        return top

    def _advance(self, token: int, text: str | None) -> int:
        """Return the token's offset, and move past it. A prompt's text may lack a special token or space."""
        start, piece = self._offset, self._decoder.decode(self.token_decoder.decode(token).data)
        shown = [] if text is None else [p for p in (piece, piece[1:]) if p and text.startswith(p, start)]
        self._offset += len(shown[0]) if shown else len(piece) * (token not in self.token_decoder.specials)
        if text is not None:
            self._offset = min(self._offset - (piece == " " and not shown), len(text))
        return start


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST else LOWEST


class Reply:
    """Writes a reply in parts of at most one choice, so that other requests can be served in between."""

    def __init__(self, model: str, job: Job, token_decoder: TokenDecoder) -> None:
        self._body, self._token_decoder = job.body, token_decoder
        self._chat, self._requests = isinstance(job.body, ChatBody), [row.request for row in job.rows]
        self._with_usage = job.body.stream_options.include_usage
        self._tokens: dict[int, int] = {}  # This counts the tokens that each choice has sent.
        self._formatters: dict[int, CompletionLogprobs] = {}
        kind = "chat.completion.chunk" if job.body.stream else "chat.completion"
        head = {
            "id": new_id("chatcmpl-" if self._chat else "cmpl-"),
            "object": kind if self._chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "seed": job.seed,
        }
        self._start = f'{to_json(head)[:-1]},"choices":['  # Every chunk starts with this.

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
        """Return the prompt if the body asks for `echo` and this is the choice's first piece."""
        if not self._body.echo or choice in self._tokens:
            return None
        prompt = self._body.prompts[choice // self._body.n]
        return prompt if isinstance(prompt, str) else decode_after(self._token_decoder.tokenizer, [], prompt)

    def _chat_logprobs(self, piece: Piece) -> Any:
        if self._body.alternatives is None:
            return None
        first = self._tokens.get(piece.choice, 0)
        return self._token_decoder.for_chat(self._requests[piece.choice].logprobs[first : piece.tokens])

    def _completion_logprobs(self, piece: Piece, echoed: str | None) -> Any:
        if self._body.alternatives is None:
            return None
        request = self._requests[piece.choice]
        columns = self._formatters.setdefault(piece.choice, CompletionLogprobs(self._token_decoder))
        parts = [] if echoed is None else [columns.echoed(echoed, request.prompt[0], request.prompt_logprobs)]
        # Evaluation harnesses echo a text with one new token and drop the last entry, so a stop token needs
        # an entry too.
        is_whole = self._body.echo and piece.finish and piece.tokens == len(request.tokens)
        new = request.logprobs[self._tokens.get(piece.choice, 0) : None if is_whole else piece.tokens]
        parts.append(columns.following(new))
        return {name: [value for part in parts for value in part[name]] for name in parts[0]}

    def _chunk(self, choice: str, usage: str = "null") -> bytes:
        """Return one server-sent event. Both arguments are already encoded as JSON."""
        rest = f',"usage":{usage}' if self._with_usage else ""
        return f"data: {self._start}{choice}]{rest}}}\n\n".encode()

    def _usage(self) -> dict[str, int]:
        prompt = sum(len(request.prompt) for request in self._requests[:: self._body.n])
        completion = sum(self._tokens.values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
