"""Incremental detokenization of a row's tokens.

The pieces add up to the text that the library would return, cut at the first stop string.
"""

import re
from collections.abc import Iterator, Mapping, Sequence

from selfcond.engine.request import Request
from selfcond.generation.prompts import decode_after
from selfcond.generation.reasoning import Splitter, special_tokens
from selfcond.model.anatomy import Tokenizer

INCOMPLETE = "\ufffd"  # The bytes of an unfinished character decode to this.
BYTE_TOKEN = "<0x[0-9A-F]{2}>"


def open_ended_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """Return the tokens after which the decoded text may still change.

    SentencePiece decodes a run of byte tokens as a whole, and a special token does not end the run.
    """
    single_bytes = [i for token, i in tokenizer.get_vocab().items() if re.fullmatch(BYTE_TOKEN, token)]
    return frozenset([*single_bytes, *special_tokens(tokenizer)])


class Detokenizer:
    """Decodes only the newest tokens, so a step costs the same however long the text is.

    With a `splitter`, reasoning is kept apart, and stop strings end only the answer. `specials` are the
    special tokens that the stop strings spell out, by id. With `continues`, a chat's reply goes on with the
    prompt's last message.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        open_ended: frozenset[int],
        request: Request,
        stops: Sequence[str],
        splitter: Splitter | None = None,
        specials: Mapping[int, str] | None = None,
        continues: bool = False,
    ) -> None:
        self.tokenizer, self.open_ended, self.request = tokenizer, open_ended, request
        self.stops = [stop for stop in stops if stop]
        self.tokens = 0  # This many tokens have been read.
        self.finish: str | None = None
        # Text is settled when no later token can change it. These are the tokens of the last such text.
        self._before = request.prompt if continues or not request.chat else []
        self._unsettled: list[int] = []
        self._held = ""  # This text is settled, but it may be the start of a stop string.
        self._ready: list[str] = []
        self._splitter, self._reasoning = splitter, ""
        self._specials = specials or {}
        # These are the `specials` that were generated, each with its offset from the start of `_held`.
        self._hidden: list[tuple[int, str]] = []

    def advance(self, tokens: int, finish: str | None) -> None:
        """Read the request's tokens up to the count `tokens`. `finish` is its finish reason at that point.

        A stop string ends the row at the same token, however many tokens come at a time.
        """
        new = self.request.tokens[self.tokens : tokens]
        if finish and not self.stops:
            self._unsettled += new
            self.tokens = tokens
        elif new:
            self._read(new)
        if finish and not self.finish:
            rest = self._answer_in(self._decode(self._unsettled), is_last=True)
            if not self._stops_in(rest):
                self._ready.append(self._held + rest)
                self.finish = finish

    @property
    def has_news(self) -> bool:
        return bool(self.finish or self._reasoning or any(self._ready))

    def take(self) -> str:
        """Return the text that has become final since the last call."""
        text, self._ready = "".join(self._ready), []
        return text

    def take_reasoning(self) -> str:
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def _read(self, new: list[int]) -> None:
        """Decode the tokens together if they give settled text with no stop string, and else in halves."""
        if len(new) == 1:
            return self._read_one(new[0])
        # A stop string may be visible after one token only, and a splitter cannot undo what it was fed.
        if not (self.stops and (self._splitter or not self.open_ended.isdisjoint(new))):
            text = self._decode(self._unsettled + new)
            if self._is_settled(text, new[-1]) and self._stop_at(self._held + text) is None:
                self.tokens += len(new)
                self._unsettled += new
                return self._settle(self._answer_in(text))
        self._read(new[: len(new) // 2])
        if not self.finish:
            self._read(new[len(new) // 2 :])

    def _read_one(self, token: int) -> None:
        self.tokens += 1
        self._unsettled.append(token)
        text = self._decode(self._unsettled)
        is_settled = self._is_settled(text, token)
        if self._splitter:
            text = self._answer_in(text) if is_settled else ""
        if token in self._specials:
            self._hidden.append((len(self._held + text), self._specials[token]))
        if not self._stops_in(text.rstrip(INCOMPLETE)) and is_settled:
            self._settle(text)

    def _is_settled(self, text: str, last: int) -> bool:
        return bool(text) and not text.endswith(INCOMPLETE) and last not in self.open_ended

    def _decode(self, tokens: Sequence[int]) -> str:
        return decode_after(self.tokenizer, self._before, tokens, self._splitter is not None)

    def _answer_in(self, text: str, is_last: bool = False) -> str:
        if self._splitter:
            reasoning, text = self._splitter.feed(text, self._unsettled, is_last)
            self._reasoning += reasoning
        return text

    def _variants(self, text: str) -> Iterator[tuple[str, Sequence[int], list[str]]]:
        """Yield the text as the client sees it, and then with the special tokens that stop strings contain.

        Each comes with the offset in `text` of each of its characters, and the stop strings to look for.
        """
        yield text, range(len(text)), self.stops
        if self._hidden:
            spelled, offsets = text, list(range(len(text)))
            for offset, special in reversed(self._hidden):
                offset = min(offset, len(text))
                spelled = spelled[:offset] + special + spelled[offset:]
                offsets[offset:offset] = [offset] * len(special)
            yield spelled, offsets, [s for s in self.stops if any(t in s for t in self._specials.values())]

    def _stop_at(self, text: str) -> int | None:
        """Return the offset of the first stop string, or None."""
        variants = self._variants(text) if self.stops else ()
        starts = (offsets[read.index(s)] for read, offsets, stops in variants for s in stops if s in read)
        return min(starts, default=None)

    def _stops_in(self, text: str) -> bool:
        if (start := self._stop_at(text := self._held + text)) is not None:
            self._ready.append(text[:start])
            self.finish = "stop"
        return start is not None

    def _settle(self, text: str) -> None:
        self._before, self._unsettled = self._unsettled, []
        end = len(text := self._held + text)
        for read, offsets, stops in self._variants(text) if self.stops else ():
            for stop in stops:
                start = read.find(stop[0], max(len(read) - len(stop), 0))
                while start >= 0 and not stop.startswith(read[start:]):
                    start = read.find(stop[0], start + 1)
                end = end if start < 0 else min(end, offsets[start])
        self._ready.append(text[:end])
        self._held = text[end:]
        self._hidden = [(offset - end, special) for offset, special in self._hidden if offset >= end]
