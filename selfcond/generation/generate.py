"""`generate` continues prompts, and `complete` runs requests that are already built."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import torch

from selfcond.conditions.condition import Conditions, per_row
from selfcond.engine.base import Engine, check_prompt
from selfcond.engine.opening import batch_size, open_engine
from selfcond.engine.pages import pages_for
from selfcond.engine.request import Request
from selfcond.engine.runner import TOKENS_PER_PASS
from selfcond.errors import SelfcondError, check_whole
from selfcond.generation.prompts import Prompt, template_variables
from selfcond.generation.requests import RequestBuilder
from selfcond.io.printing import progress_bar
from selfcond.io.reading import as_list
from selfcond.model.anatomy import Tokenizer, unwrap
from selfcond.sampling import Sampling, check_sampling
from selfcond_kernels.attention import PAGE


def generate(
    model: torch.nn.Module,
    tokenizer: Tokenizer,
    prompts: str | Sequence[Prompt],
    condition: Conditions = None,
    max_new_tokens: int | Sequence[int] = 20,
    temperature: float | Sequence[float] | None = None,
    top_k: int | Sequence[int | None] | None = None,
    top_p: float | Sequence[float | None] | None = None,
    seed: int | Sequence[int] = 0,
    *,
    sampling: Sampling | Sequence[Sampling] = Sampling(),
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
    **settings: Any,
) -> list[Any]:
    """Continue each prompt, under one condition or under a condition of its own.

    `condition`, `max_new_tokens`, `seed`, `sampling` and each field of `Sampling` take either one value for
    all prompts, or a list with one value for each prompt.

    The rules in the checkpoint's generation config apply first, as they do in `model.generate`. They are the
    repetition penalty, suppressed tokens, bad words, sequence biases, the n-gram and length rules, forced
    first and last tokens, `remove_invalid_values` and stop strings. To turn one off, set it to None in
    `model.generation_config`. The config's `do_sample`, temperature, top-k, top-p, min-p, maximum length and
    number of sequences are not used.

    A text that already starts with the BOS token does not get a second one. A chat template receives
    `reasoning_effort` under that name, along with `enable_thinking` and `thinking`, which are false only for
    "none". The reasoning is found by the tokenizer's `response_template`, or else by a marker such as
    <think>.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        prompts: One text, or a list of prompts. Each is text, token ids, or a list of chat messages.
        condition: What to force; None runs the plain model.
        max_new_tokens: The most tokens to add.
        temperature, top_k, top_p: These replace the fields of `sampling` that have the same names.
        seed: Row i samples with seed + i.
        sampling: How to choose each token. Asking for log-probabilities implies `details`. To score the
            prompts and generate nothing, give `echo=True, max_new_tokens=0`.
        chat: Make each text a user's message.
        chat_template_kwargs: Variables for the chat template, such as `{"enable_thinking": False}`.
        reasoning_effort: "none" turns a model's thinking off; "low", "medium" and "high" turn it on.
        details: Return a `Completion` for each prompt, with its tokens, its reasoning and why it ended.
        stop_tokens: Ids that end a text, in place of the model's own.
        max_rows: The batch size; by default 64 on a CPU and 256 on CUDA.
        cache_tokens: How many tokens the key/value cache holds, for all rows together.
        backend: How the overwrite runs: "auto" (the default), "sparse" or "fused"; see docs/generation.md.
        weights: "int8" runs a CPU model on quantized copies of its weights, which is faster but not exact.
        progress: Whether to show a progress bar; None shows it on a terminal.
        settings: Any other field of `Sampling`, such as `min_p=0.1`. It replaces that field of `sampling`.

    Returns:
        The continuation of each prompt, or a chat reply's answer, as a string unless `details` is set.

    Example:
        selfcond.generate(model, tokenizer, ["Once upon a time"] * 2, [None, experts.top(30)], top_k=10)
    """
    prompts = as_list(prompts, "prompts")
    count = len(prompts)
    if not isinstance(seed, Sequence):
        check_whole("seed", seed, -(2**63))
        seed = range(seed, seed + count)
    builder = RequestBuilder(model, tokenizer, stop_tokens)
    variables = template_variables(tokenizer, chat_template_kwargs, reasoning_effort)
    samplings = _samplings(count, sampling, temperature=temperature, top_k=top_k, top_p=top_p, **settings)
    rows = zip(
        prompts,
        _for_each(count, "max_new_tokens", max_new_tokens),
        _for_each(count, "condition", per_row(condition) or condition),
        samplings,
        _for_each(count, "seed", seed),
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
    details = details or any(own.keeps_logprobs for own in samplings)
    return completions if details else [completion.text for completion in completions]


def _for_each(count: int, name: str, value: Any) -> list[Any]:
    """Return one value for each of `count` prompts, from a single value or a list."""
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count:
        raise SelfcondError(
            f"there are {count} prompts but {len(values)} of {name}; give one for all prompts, or one for "
            "each"
        )
    return values


def _samplings(count: int, sampling: Sampling | Sequence[Sampling], /, **settings: Any) -> list[Sampling]:
    """Return each prompt's `Sampling`, in which the settings that are not None have replaced their fields."""
    if unknown := settings.keys() - {field.name for field in fields(Sampling)}:
        raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")

    def merged(base: Any, *values: Any) -> Sampling:
        check_sampling(base)
        given = zip(settings, values, strict=True)
        return replace(base, **{name: value for name, value in given if value is not None})

    columns = {"sampling": sampling, **settings}
    if not any(isinstance(value, Sequence) for value in columns.values()):
        return [merged(*columns.values())] * count
    return list(map(merged, *(_for_each(count, name, value) for name, value in columns.items())))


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
    """Run requests to their end, in an engine that is sized for them. Their `tokens` hold the result."""
    if not requests:
        return
    for request in requests:
        check_prompt(unwrap(model), request)
    max_rows = batch_size(model, max_rows)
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
    """Run requests to their end, in an engine that is already open."""
    with progress_bar("generating", len(requests), "text", progress) as bar:
        for request in engine.run(requests):
            if request.finish == "error":
                raise SelfcondError(
                    f"the model's logits for row {requests.index(request)} are not finite; lower k or the "
                    "strength, or use bf16 or fp32 instead of fp16"
                )
            bar.update()
