"""A row's text, piece by piece. The pieces join to the library's text, cut at the first stop string."""

import re
from collections.abc import Collection, Sequence

from selfcond.generation.reasoning import Splitter, special_tokens
from selfcond.generation.request import Request
from selfcond.generation.text import decode_after
from selfcond.model.anatomy import Tokenizer

INCOMPLETE = "\ufffd"  # what the bytes of an unfinished character decode to
BYTE_TOKEN = "<0x[0-9A-F]{2}>"


def open_ended_tokens(tokenizer: Tokenizer) -> frozenset[int]:
    """Tokens after which the text may still change.

    SentencePiece decodes a run of byte tokens as a whole, and a special token does not end the run.
    """
    single_bytes = [i for token, i in tokenizer.get_vocab().items() if re.fullmatch(BYTE_TOKEN, token)]
    return frozenset([*single_bytes, *special_tokens(tokenizer)])


class Transcript:
    """Decodes only the newest tokens, so a step costs the same however long the text is.

    With a `splitter`, reasoning is kept apart, and stop strings end only the answer.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        open_ended: Collection[int],
        request: Request,
        stops: Sequence[str],
        splitter: Splitter | None = None,
    ) -> None:
        self.tokenizer, self.open_ended, self.request = tokenizer, open_ended, request
        self.stops = [stop for stop in stops if stop]
        self.tokens = 0  # read so far
        self.finish: str | None = None
        self._before = [] if request.chat else request.prompt  # the tokens of the last settled text
        self._unsettled: list[int] = []
        self._held = ""  # settled, but perhaps the start of a stop string
        self._ready: list[str] = []
        self._splitter, self._reasoning = splitter, ""

    def advance(self, tokens: int, finish: str | None) -> None:
        """Catch up with a request that had so many tokens, and that finish, after some step.

        New tokens are read one by one, so that a stop string always ends the row at the same token.
        """
        if finish and not self.stops:
            self._unsettled += self.request.tokens[self.tokens : tokens]
            self.tokens = tokens
        for token in self.request.tokens[self.tokens : tokens]:
            self.tokens += 1
            self._unsettled.append(token)
            text = self._decode()
            is_settled = text and not text.endswith(INCOMPLETE) and token not in self.open_ended
            if self._splitter:  # it can take nothing back
                text = self._answer_in(text) if is_settled else ""
            if self._stops_in(text.rstrip(INCOMPLETE)):
                return
            if is_settled:
                self._settle(text)
        if finish:
            rest = self._answer_in(self._decode(), is_last=True)
            if not self._stops_in(rest):
                self._ready.append(self._held + rest)
                self.finish = finish

    def take(self) -> str:
        """The text that has become certain since the last call."""
        text, self._ready = "".join(self._ready), []
        return text

    def take_reasoning(self) -> str:
        reasoning, self._reasoning = self._reasoning, ""
        return reasoning

    def _decode(self) -> str:
        return decode_after(self.tokenizer, self._before, self._unsettled, self._splitter is not None)

    def _answer_in(self, text: str, is_last: bool = False) -> str:
        if self._splitter:
            reasoning, text = self._splitter.feed(text, self._unsettled, is_last)
            self._reasoning += reasoning
        return text

    def _stops_in(self, text: str) -> bool:
        text = self._held + text
        if starts := [text.index(stop) for stop in self.stops if stop in text]:
            self._ready.append(text[: min(starts)])
            self.finish = "stop"
        return bool(starts)

    def _settle(self, text: str) -> None:
        self._before, self._unsettled = self._unsettled, []
        text = self._held + text
        doubtful = (i for i in range(len(text)) for stop in self.stops if stop.startswith(text[i:]))
        end = next(doubtful, len(text))
        self._ready.append(text[:end])
        self._held = text[end:]
