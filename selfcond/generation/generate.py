"""`generate`: prompts in, continuations out."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from selfcond.conditions.condition import Conditions, per_row
from selfcond.engine.base import Engine, check_prompt
from selfcond.engine.opening import default_rows, open_engine
from selfcond.engine.pages import pages_for
from selfcond.engine.request import Request
from selfcond.engine.runner import TOKENS_PER_PASS
from selfcond.errors import SelfcondError, check_whole
from selfcond.generation.prompts import Prompt, template_variables
from selfcond.generation.requests import RequestBuilder
from selfcond.io.printing import progress_bar
from selfcond.io.reading import as_list
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.sampling import Sampling
from selfcond_kernels.attention import PAGE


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
    repetition_penalty: float | Sequence[float | None] | None = None,
    presence_penalty: float | Sequence[float] = 0.0,
    frequency_penalty: float | Sequence[float] = 0.0,
    min_p: float | Sequence[float] = 0.0,
    logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None = None,
    logprobs: bool | Sequence[bool] = False,
    top_logprobs: int | Sequence[int] = 0,
    echo: bool | Sequence[bool] = False,
    chat: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    reasoning_effort: str | None = None,
    details: bool = False,
    stop_tokens: Collection[int] | None = None,
    max_rows: int | None = None,
    cache_tokens: int | None = None,
    backend: str | None = None,
    weights: str = "exact",
    progress: bool | None = False,
) -> list[Any]:
    """Continue each prompt, with a condition for each row if you like.

    The condition and each setting up to `echo` are one for all, or a list with one per prompt.

    Args:
        model: A causal language model, and
        tokenizer: its tokenizer.
        prompts: One text, or a list of prompts. Each is text, token ids, or a list of chat messages.
        condition: What to force; None is the plain model.
        max_new_tokens: The most tokens to add.
        temperature: 0 is greedy.
        top_k: Draw among so many of the likeliest tokens.
        top_p: Draw among the fewest likeliest tokens that reach this probability.
        seed: Row i samples with seed + i.
        repetition_penalty: 1 is off; by default the checkpoint's.
        presence_penalty, frequency_penalty, min_p, logit_bias: As in `Sampling`.
        logprobs, top_logprobs, echo: As in `Sampling`; each implies `details`. To score the prompts and
            generate nothing, give `echo=True, max_new_tokens=0`.
        chat: Make each text a user's message.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        reasoning_effort: "none" turns a model's thinking off; "low", "medium" and "high" turn it on.
        details: Return a `Completion` for each prompt, with its tokens, reasoning and why it ended.
        stop_tokens: Ids that end a text, in place of the model's own.
        max_rows: The batch size; by default 64 on a CPU and 256 on CUDA.
        cache_tokens: The key/value budget of all rows together.
        backend: How the overwrite runs: "auto" (the default), "sparse" or "fused"; see docs/conditions.md.
        weights: "int8" runs a CPU model on rounded copies of its weights, which is faster and not exact.
        progress: Whether to draw a bar; None draws it on a terminal.

    Returns:
        The continuation of each prompt, or a chat reply's answer, as a string unless `details` is set.

    Example:
        selfcond.generate(model, tokenizer, ["Once upon a time"] * 2, [None, experts.top(30)], top_k=10)
    """
    prompts = as_list(prompts, "prompts")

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
    builder = RequestBuilder(model, tokenizer, stop_tokens)
    variables = template_variables(tokenizer, chat_template_kwargs, reasoning_effort)
    settings = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "min_p": min_p,
        "logit_bias": logit_bias,
        "logprobs": logprobs,
        "top_logprobs": top_logprobs,
        "echo": echo,
    }
    shared = _sampling({name: value for name, value in settings.items() if not isinstance(value, Sequence)})
    lists = {name: each(name, value) for name, value in settings.items() if isinstance(value, Sequence)}
    samplings = [
        _sampling(settings | {name: values[row] for name, values in lists.items()}) if lists else shared
        for row in range(len(prompts))
    ]
    rows = zip(
        prompts,
        each("max_new_tokens", max_new_tokens),
        each("condition", per_row(condition) or condition),
        samplings,
        each("seed", seed),
        strict=True,
    )
    requests = [builder.request(*row, chat, variables) for row in rows]
    complete(
        model,
        requests,
        max_rows=max_rows,
        cache_tokens=cache_tokens,
        backend=backend,
        weights=weights,
        progress=progress,
    )
    completions = [builder.completion(request) for request in requests]
    details = details or any(sampling.keeps_logprobs for sampling in samplings)
    return completions if details else [completion.text for completion in completions]


def _sampling(settings: dict[str, Any]) -> Sampling:
    return Sampling(**{name: value for name, value in settings.items() if value is not None})


def complete(
    model: torch.nn.Module,
    requests: Sequence[Request],
    *,
    max_rows: int | None = None,
    cache_tokens: int | None = None,
    backend: str | None = None,
    weights: str = "exact",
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
    with open_engine(
        model,
        max_rows=min(max_rows, len(requests)),
        cache_tokens=PAGE * sum(map(pages_for, needs[-max_rows:])) if cache_tokens is None else cache_tokens,
        longest=needs[-1] + 1,
        steps=sum(request.max_new_tokens or 1 for request in requests) // min(max_rows, len(requests))
        + sum(needs) // TOKENS_PER_PASS,
        conditions=[request.condition for request in requests if request.condition is not None],
        backend=backend,
        weights=weights,
    ) as engine:
        run_to_end(engine, requests, progress)


def run_to_end(engine: Engine, requests: Sequence[Request], progress: bool | None = False) -> None:
    """`complete` in an engine that is already open."""
    with progress_bar("generating", len(requests), "text", progress) as bar:
        for request in engine.run(requests):
            if request.finish == "error":
                raise SelfcondError(
                    f"the model's logits for row {requests.index(request)} are not finite; lower k or the "
                    "strength, or use bf16 or fp32 instead of fp16"
                )
            bar.update()
