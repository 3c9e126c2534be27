"""Splits a chat reply into its reasoning and its answer, whole or streamed, with transformers' parser."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from selfcond.errors import SelfcondError
from selfcond.generation.prompts import decode_after
from selfcond.model.anatomy import Tokenizer

REASONING, ANSWER = ("reasoning_content", "reasoning", "thinking"), "content"  # fields of a response template
BOUNDS = ("open", "open_pattern", "close", "close_pattern")
# These markers open and close the reasoning, for tokenizers that have no response template.
MARKERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|end|>",
}
# In the format with channels, every message has a header, which is neither reasoning nor answer.
CHANNEL, SPEAKER = "<|channel|>", r"(?:<\|start\|>assistant)?"
HEADER = {
    "open_pattern": r"<\|start\|>|<\|channel\|>|final(?=<\|\w+\|>)",
    "close_pattern": r"<\|(?!channel|constrain)\w+\|>",
}
TAIL = 16  # A template may have opened the reasoning within this many tokens of the prompt's end.


class ReplyFormat:
    """The layout of one tokenizer's replies. The object is falsy if they hold nothing but an answer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.template = getattr(tokenizer, "response_template", None)
        self.is_own, self._opener = bool(self.template), ""
        if self.template:  # Only the fields' bounds are kept, so that a malformed tool call does not raise.
            fields = {
                name: {key: field[key] for key in BOUNDS if key in field} | {"transform": "{content}"}
                for name, field in self.template.get("fields", {}).items()
            }
            self.template = self.template | {"fields": fields}
        elif opener := next(filter(self._is_known, MARKERS), None):
            self._opener, has_channels = opener, opener.startswith(CHANNEL)
            start = SPEAKER if has_channels else r"\A\s*"  # An answer may itself mention <think>.
            reasoning = {"open_pattern": start + re.escape(opener), "close": MARKERS[opener]}
            fields = {REASONING[0]: reasoning, ANSWER: {}} | ({"header": HEADER} if has_channels else {})
            self.template = {"start_anchor_pattern": r"\A", "fields": fields}
        self.specials = special_tokens(tokenizer) if self.template else {}

    def __bool__(self) -> bool:
        return bool(self.template)

    def parser(self, prompt: Sequence[int], begun: str = "") -> ResponseParser:
        """Return a parser in the state at the prompt's end, which may hold the reply's start, `begun`."""
        prefix = decode_after(self.tokenizer, [], prompt if self.is_own else prompt[-TAIL:], specials=True)
        if not self.is_own:
            is_open = begun.lstrip().startswith(self._opener) and MARKERS.get(self._opener, "") not in begun
            prefix = self._opener if is_open or prefix.rstrip().endswith(self._opener) else ""
        try:
            return ResponseParser(self.template or {}, prefix=prefix)
        except ValueError as error:
            raise SelfcondError(f"the tokenizer has a bad response template: {error}") from error

    def split(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, str]:
        """Return the reasoning and the answer of a whole reply."""
        text = decode_after(self.tokenizer, [], tokens, specials=True)
        return Splitter(self, prompt).feed(text, tokens, is_last=True)

    def _is_known(self, opener: str) -> bool:
        tokenizer, closer = self.tokenizer, MARKERS[opener]
        return all(
            marker in str(tokenizer.chat_template)
            or marker in tokenizer.all_special_tokens
            or len(tokenizer.encode(marker, add_special_tokens=False)) == 1
            for marker in ([CHANNEL, closer] if opener.startswith(CHANNEL) else [closer])
        )


class Splitter:
    """Splits one streamed reply. The result does not depend on how the text is cut into pieces."""

    def __init__(self, layout: ReplyFormat, prompt: Sequence[int], begun: str = "") -> None:
        self._layout, self._parser = layout, layout.parser(prompt, begun)
        self._follows_on = bool(begun)  # If so, leading spaces belong to the text.
        # Only special tokens that were generated are removed. The same characters spelled out are text.
        self._specials: set[str] = set()
        self._trims_answer = layout.is_own  # Otherwise it is trimmed only after some reasoning.
        # trailing spaces that are held back, for the reasoning and the answer
        self._spaces: dict[bool, str] = {}

    def feed(self, text: str, tokens: Iterable[int], is_last: bool = False) -> tuple[str, str]:
        """Return what `text` adds to the reasoning and the answer. It must keep its special `tokens`."""
        self._specials.update(filter(None, map(self._layout.specials.get, tokens)))
        events: list[dict[str, Any]] = self._parser.feed(text)
        if is_last:
            events += self._parser.finalize()[1]
        parts = {True: "", False: ""}
        for event in events:
            self._trims_answer |= (is_reasoning := event["field"] in REASONING)
            if event["type"] == "region_chunk" and (is_reasoning or event["field"] == ANSWER):
                parts[is_reasoning] += self._tidy(event["text"], is_reasoning)
        return parts[True], parts[False]

    def _tidy(self, text: str, is_reasoning: bool) -> str:
        for special in self._specials:
            text = text.replace(special, "")
        if self._follows_on:
            self._follows_on, self._spaces[is_reasoning] = False, ""
        if not (is_reasoning or self._trims_answer):
            return text
        text = self._spaces[is_reasoning] + text if is_reasoning in self._spaces else text.lstrip()
        if text:
            self._spaces[is_reasoning] = text[len(text.rstrip()) :]
        return text.rstrip()


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """Return the special tokens, which a decoded text leaves out, by id."""
    named = tokenizer.all_special_ids
    found = dict(zip(named, tokenizer.convert_ids_to_tokens(named), strict=True))
    if getattr(tokenizer, "backend", None) != "mistral_common":  # That backend has already named them all.
        found |= {i: token.content for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    return found
