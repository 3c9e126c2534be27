"""Log-probabilities in OpenAI's two layouts, with each token's text and bytes."""

import codecs
import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

from transformers.convert_slow_tokenizer import bytes_to_unicode

from selfcond.generation.logprobs import Logprob
from selfcond.generation.text import decode_after
from selfcond.model.anatomy import Tokenizer
from selfcond.serve.transcript import BYTE_TOKEN, INCOMPLETE

LOWEST = -9999.0  # as OpenAI writes -inf, which JSON lacks
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}  # of byte-level vocabularies


class Spelling(NamedTuple):
    text: str  # for part of a character, its bytes as OpenAI writes them: bytes:\xe2\x80
    data: bytes


class Speller:
    """A token as it reads in the middle of a text."""

    def __init__(self, tokenizer: Tokenizer, specials: Collection[int]) -> None:
        self.tokenizer, self.specials = tokenizer, specials
        self._before = tokenizer.encode("a", add_special_tokens=False)
        self.spell = cache(self._spell)

    def _spell(self, token: int) -> Spelling:
        if token >= len(self.tokenizer):  # a model's vocabulary is often padded past its tokenizer's
            return Spelling(f"token_id:{token}", b"")
        text = decode_after(self.tokenizer, self._before, [token], specials=True)
        if INCOMPLETE not in text:
            return Spelling(text, text.encode())
        piece = str(self.tokenizer.convert_ids_to_tokens(token))
        if re.fullmatch(BYTE_TOKEN, piece):
            data = bytes.fromhex(piece[3:5])
        elif set(piece) <= _BYTES.keys():
            data = bytes(map(_BYTES.__getitem__, piece))
        else:
            return Spelling(f"token_id:{token}", text.encode())
        return Spelling("bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data)

    def for_chat(self, logprobs: Sequence[Logprob]) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            text, data = self.spell(token)
            return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

        content = [
            entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
            for token, logprob, top in logprobs
        ]
        return {"content": content, "refusal": None}


class Columns:
    """Lays out one choice of a completion, a stretch of its tokens at a time."""

    def __init__(self, speller: Speller) -> None:
        self.speller, self._offset = speller, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def echoed(self, text: str, first: int, logprobs: Sequence[Logprob]) -> dict[str, list[Any]]:
        """Of a prompt that reads `text`. Nothing predicts its first token."""
        columns = self.following([Logprob(first, 0.0, ()), *logprobs], text)
        columns["token_logprobs"][0] = columns["top_logprobs"][0] = None
        self._offset = len(text)
        return columns

    def following(self, logprobs: Sequence[Logprob], text: str | None = None) -> dict[str, list[Any]]:
        spell = self.speller.spell
        return {
            "tokens": [spell(own.token).text for own in logprobs],
            "token_logprobs": [_finite(own.logprob) for own in logprobs],
            "top_logprobs": [self._top(own) for own in logprobs],
            "text_offset": [self._pass(own.token, text) for own in logprobs],
        }

    def _top(self, own: Logprob) -> dict[str, float]:
        """As in OpenAI's API, the token itself is always there. Of two that read alike, the likelier is."""
        top: dict[str, float] = {}
        for token, logprob in (*own.top, (own.token, own.logprob)):
            top.setdefault(self.speller.spell(token).text, _finite(logprob))
        return top

    def _pass(self, token: int, text: str | None) -> int:
        """Where the token starts. A prompt's text may lack a special token, or a space that one adds."""
        start, piece = self._offset, self._decoder.decode(self.speller.spell(token).data)
        shown = [] if text is None else [p for p in (piece, piece[1:]) if p and text.startswith(p, start)]
        self._offset += len(shown[0]) if shown else len(piece) * (token not in self.speller.specials)
        if text is not None:
            self._offset = min(self._offset - (piece == " " and not shown), len(text))
        return start


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST else LOWEST
