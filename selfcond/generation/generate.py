"""`generate`: prompts in, continuations out."""

from collections.abc import Collection, Sequence
from numbers import Integral
from typing import Any

import torch

from selfcond.conditions.condition import Conditions, per_row
from selfcond.errors import SelfcondError, check_whole
from selfcond.generation.engine import check_prompt
from selfcond.generation.opening import default_rows, open_engine
from selfcond.generation.request import Request, Sampling
from selfcond.generation.text import Prompt, continuation, encode_prompt, end_tokens
from selfcond.io.progress import progress_bar
from selfcond.io.reading import excerpt
from selfcond.model.anatomy import Tokenizer, unwrap


def generate(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    prompts: str | Sequence[Prompt],
    condition: Conditions = None,
    max_new_tokens: int | Sequence[int] = 20,
    temperature: float | Sequence[float] = 1.0,
    top_k: int | Sequence[int | None] | None = None,
    top_p: float | Sequence[float | None] | None = None,
    seed: int | Sequence[int] = 0,
    *,
    chat: bool = False,
    stop_tokens: Collection[int] | None = None,
    max_rows: int | None = None,
    cache_tokens: int | None = None,
    backend: str | None = None,
    progress: bool | None = False,
) -> list[str]:
    """Continue each prompt. The condition and each setting are one for all, or a list with one per prompt.

    Row i samples with seed + i, and temperature 0 is greedy. `stop_tokens` default to the model's own.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)

    def each(name: str, value: Any) -> list[Any]:
        values = list(value) if isinstance(value, Sequence) else [value] * len(prompts)
        if len(values) != len(prompts):
            raise SelfcondError(
                f"{len(prompts)} prompts but {len(values)} of {name}; give one, or one for each"
            )
        return values

    if not isinstance(seed, Sequence):
        check_whole("seed", seed, -(2**63))
        seed = range(seed, seed + len(prompts))
    if stop_tokens is not None and not (
        isinstance(stop_tokens, Collection) and all(isinstance(token, Integral) for token in stop_tokens)
    ):
        raise SelfcondError(f"stop_tokens is {excerpt(stop_tokens)}; give a list of token ids")
    stops = end_tokens(model, tokenizer) if stop_tokens is None else frozenset(map(int, stop_tokens))
    rows = zip(
        prompts,
        each("condition", per_row(condition) or condition),
        each("max_new_tokens", max_new_tokens),
        each("temperature", temperature),
        each("top_k", top_k),
        each("top_p", top_p),
        each("seed", seed),
        strict=True,
    )
    requests = [
        Request(
            encode_prompt(tokenizer, prompt, chat),
            length,
            forced,
            Sampling(t, 0 if k is None else k, 1.0 if p is None else p),
            row_seed,
            stops,
            chat or not isinstance(prompt, str),
        )
        for prompt, forced, length, t, k, p, row_seed in rows
    ]
    complete(
        model, requests, max_rows=max_rows, cache_tokens=cache_tokens, backend=backend, progress=progress
    )
    return [continuation(tokenizer, request) for request in requests]


def complete(
    model: torch.nn.Module,
    requests: Sequence[Request],
    *,
    max_rows: int | None = None,
    cache_tokens: int | None = None,
    backend: str | None = None,
    progress: bool | None = False,
) -> None:
    """Run requests to their end, in an engine sized for them. Their `tokens` hold the result."""
    if not requests:
        return
    for request in requests:
        check_prompt(unwrap(model), request)
    max_rows = default_rows(model) if max_rows is None else max_rows
    check_whole("max_rows", max_rows, 1)
    needs = sorted(request.cache_tokens for request in requests)
    with (
        open_engine(
            model,
            max_rows=min(max_rows, len(requests)),
            cache_tokens=sum(needs[-max_rows:]) if cache_tokens is None else cache_tokens,
            longest=needs[-1] + 1,
            steps=sum(request.max_new_tokens for request in requests) // min(max_rows, len(requests)),
            conditions=[request.condition for request in requests if request.condition is not None],
            backend=backend,
        ) as engine,
        progress_bar("generating", len(requests), "text", progress) as bar,
    ):
        for request in engine.run(requests):
            if request.finish == "error":
                raise SelfcondError(
                    f"the model's logits for row {requests.index(request)} are not finite; lower k or the "
                    "strength, or use bf16 or fp32 instead of fp16"
                )
            bar.update()
