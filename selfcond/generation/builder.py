"""The one way from prompts to checked requests, and from finished requests to completions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from numbers import Integral

import torch

from selfcond.conditions.condition import Condition
from selfcond.errors import SelfcondError
from selfcond.generation.engine import check_prompt
from selfcond.generation.request import Request, Sampling
from selfcond.generation.text import Prompt, decode_after, encode_prompt, end_tokens, is_token_ids
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer, longest_text, unwrap


@dataclass(frozen=True)
class Completion:
    """What a model made of one prompt."""

    text: str  # a chat reply stands alone; any other text follows on from its prompt
    tokens: tuple[int, ...]  # of the text; never the token that ended it
    finish: str  # "stop" where the model ended the text, "length" where the limit did
    prompt_tokens: tuple[int, ...]


class RequestBuilder:
    """`stop_tokens` replace the ways the checkpoint ends a text. `limit` lowers the context length."""

    def __init__(
        self,
        model: torch.nn.Module,
        tokenizer: Tokenizer,
        stop_tokens: Collection[int] | None = None,
        limit: int | None = None,
    ) -> None:
        if stop_tokens is not None and not (
            isinstance(stop_tokens, Collection) and all(isinstance(token, Integral) for token in stop_tokens)
        ):
            raise SelfcondError(f"stop_tokens is {excerpt(stop_tokens)}; give a list of token ids")
        self.model, self.tokenizer = unwrap(model), tokenizer
        self.limit = min(longest_text(self.model), limit or longest_text(self.model))
        self._stop_strings: Sequence[str] = ()
        if stop_tokens is None:
            stop_tokens = end_tokens(model, tokenizer)
            strings = getattr(getattr(self.model, "generation_config", None), "stop_strings", None) or ()
            self._stop_strings = [strings] if isinstance(strings, str) else strings
        self.stop_tokens = frozenset(map(int, stop_tokens))

    def encode(self, prompt: Prompt, chat: bool = False) -> list[int]:
        return encode_prompt(self.tokenizer, prompt, chat, self.limit)

    def request(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        condition: Condition | None = None,
        sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
        seed: int = 0,
        chat: bool = False,
    ) -> Request:
        """One that fits the model. With `chat`, text is a user's message, and ids are a rendered chat."""
        chat = chat or not (isinstance(prompt, str) or is_token_ids(prompt))
        ids = self.encode(prompt, chat)
        request = Request(ids, max_new_tokens, condition, sampling, seed, self.stop_tokens, chat)
        request.is_over = self._met_stop_string if self._stop_strings else None
        check_prompt(self.model, request, self.limit)
        return request

    def requests(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        condition: Condition | None = None,
        sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
        seed: int = 0,
        chat: bool = False,
    ) -> list[Request]:
        """A request for each prompt. Number i samples with seed + i."""
        return [
            self.request(prompt, max_new_tokens, condition, sampling, seed + i, chat)
            for i, prompt in enumerate(prompts)
        ]

    def completion(self, request: Request) -> Completion:
        text = decode_after(self.tokenizer, [] if request.chat else request.prompt, request.tokens)
        return Completion(text, tuple(request.tokens), request.finish or "", tuple(request.prompt))

    def _met_stop_string(self, request: Request) -> bool:
        """Whether the last token completes one. As in transformers, the string stays in the text."""
        most = max(len(stop.encode()) for stop in self._stop_strings) + 1
        tail = [*request.prompt[-most:], *request.tokens[-most:]][-most:]
        before, after = (str(self.tokenizer.decode(ids)) for ids in (tail[:-1], tail))
        return any(after.count(stop) > before.count(stop) for stop in self._stop_strings)
