"""Builds checked requests from prompts, and completions from finished requests."""

import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import torch

from selfcond.conditions.condition import Condition
from selfcond.engine.base import check_prompt
from selfcond.engine.request import Logprob, Request
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.generation.prompts import (
    Prompt,
    Variables,
    decode_after,
    encode_prompt,
    end_tokens,
    is_token_ids,
)
from selfcond.generation.reasoning import ReplyFormat
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer, longest_text, unwrap
from selfcond.sampling import Sampling


@dataclass(frozen=True)
class Completion:
    """What a model generated for one prompt.

    Args:
        text: The answer of a chat reply, or else the text that continues the prompt.
        tokens: The ids of the reasoning and the text, without the stop token.
        finish: "stop" if the model ended the text, or "length" if `max_new_tokens` did.
        prompt_tokens: The ids of the prompt.
        reasoning: What a chat model thought before it answered.
        logprobs: One `Logprob` for each of `tokens`, if they were asked for.
        prompt_logprobs: With `echo`, one `Logprob` for each prompt token but the first.

    Example:
        (done,) = selfcond.generate(model, tokenizer, "Once", details=True)
        print(done.text, done.finish)
    """

    text: str
    tokens: tuple[int, ...]
    finish: str
    prompt_tokens: tuple[int, ...]
    reasoning: str = ""
    logprobs: tuple[Logprob, ...] = ()
    prompt_logprobs: tuple[Logprob, ...] = ()

    @property
    def written(self) -> str:
        """The reasoning and the text together, since a short sample may not get past the reasoning."""
        return "\n\n".join(filter(None, (self.reasoning, self.text)))


class RequestBuilder:
    """Builds requests for one model, and decodes them when they have finished.

    `stop_tokens` replace the checkpoint's stop tokens and stop strings. `limit` lowers the context length.
    """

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

    @cached_property
    def reply_format(self) -> ReplyFormat:
        return ReplyFormat(self.tokenizer)

    def encode(self, prompt: Prompt, chat: bool = False, variables: Variables | None = None) -> list[int]:
        """Return a prompt's token ids. `variables` come from `template_variables`."""
        return encode_prompt(self.tokenizer, prompt, chat, self.limit, variables)

    def request(
        self,
        prompt: Prompt,
        max_new_tokens: int,
        condition: Condition | None = None,
        sampling: Sampling = Sampling(),
        seed: int = 0,
        chat: bool = False,
        variables: Variables | None = None,
    ) -> Request:
        """Build and check a request. With `chat`, text is a user's message, and ids are a rendered chat."""
        chat = chat or not (isinstance(prompt, str) or is_token_ids(prompt))
        if variables and (not chat or is_token_ids(prompt)):
            raise SelfcondError(
                "only a chat takes chat_template_kwargs or reasoning_effort; send the prompt as a chat, or "
                "leave those options out"
            )
        if condition and isinstance(prompt, str) and (problem := condition.prompt_problem(chat)):
            warnings.warn(f"{problem}; give chat=True (--chat)", SelfcondWarning, stacklevel=2)
        ids = self.encode(prompt, chat, variables)
        request = Request(ids, max_new_tokens, condition, sampling, seed, self.stop_tokens, chat)
        request.is_over = self._met_stop_string if self._stop_strings else None
        check_prompt(self.model, request, self.limit)
        return request

    def requests(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int,
        condition: Condition | None = None,
        sampling: Sampling = Sampling(),
        seed: int = 0,
        chat: bool = False,
        variables: Variables | None = None,
    ) -> list[Request]:
        """Build a request for each prompt. Request i samples with seed + i."""
        return [
            self.request(prompt, max_new_tokens, condition, sampling, seed + i, chat, variables)
            for i, prompt in enumerate(prompts)
        ]

    def completion(self, request: Request) -> Completion:
        prompt, tokens = tuple(request.prompt), tuple(request.tokens)
        if request.chat and self.reply_format:
            reasoning, text = self.reply_format.split(prompt, tokens)
        else:
            reasoning, text = "", decode_after(self.tokenizer, [] if request.chat else prompt, tokens)
        logprobs = tuple(request.logprobs[: len(tokens)]), tuple(request.prompt_logprobs)
        return Completion(text, tokens, request.finish or "", prompt, reasoning, *logprobs)

    def _met_stop_string(self, request: Request) -> bool:
        """Whether the last token completes a stop string. As in transformers, the text keeps it."""
        most = max(len(stop.encode()) for stop in self._stop_strings) + 1
        tail = [*request.prompt[-most:], *request.tokens[-most:]][-most:]
        before, after = (str(self.tokenizer.decode(ids)) for ids in (tail[:-1], tail))
        return any(after.count(stop) > before.count(stop) for stop in self._stop_strings)
