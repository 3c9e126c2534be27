"""`selfcond generate` as one call: texts for each condition and prompt, from a model that is yet to load."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from selfcond.catalog.sources import Sources
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.outputs import TEXTS, write_texts
from selfcond.io.reading import PathLike, as_list, excerpt
from selfcond.model.checkpoint import Checkpoint

if TYPE_CHECKING:
    import torch

    from selfcond.generation.requests import Completion
    from selfcond.model.anatomy import Tokenizer
    from selfcond.sampling import Sampling

MAX_TEXTS = 1_000_000
SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", "logprobs", "top_logprobs"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
QUIET_ROWS = 64  # up to so many, progress shows only on a terminal


@dataclass(frozen=True)
class Texts:
    """What to generate under each condition. Row i of the whole run samples with seed + i.

    Args:
        prompts: texts to continue, or with `chat` messages to answer.
        n: texts for each prompt.
        out: a JSON Lines file for the rows. It may replace only another such file.
        chat, max_new_tokens, temperature, top_k, top_p, seed, max_rows, repetition_penalty, presence_penalty,
            frequency_penalty, min_p, logit_bias, logprobs, top_logprobs, chat_template_kwargs,
            reasoning_effort: as for `selfcond.generate`.

    Example:
        Texts(["Once upon a time"], n=4, top_k=10, out="texts.jsonl")
    """

    prompts: Sequence[str]
    n: int = 1
    chat: bool = False
    max_new_tokens: int = 20
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    max_rows: int | None = None
    out: PathLike | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_p: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    chat_template_kwargs: Mapping[str, Any] | None = None
    reasoning_effort: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompts, str):
            object.__setattr__(self, "prompts", as_list(self.prompts, "prompts"))
        if isinstance(self.prompts, str) or not self.prompts:
            raise SelfcondError("there is no list of prompts; give one or more")
        check_whole("n", self.n, 1)

    def __len__(self) -> int:
        return len(self.prompts) * self.n

    @property
    def rows(self) -> list[str]:
        return [prompt for prompt in self.prompts for _ in range(self.n)]

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SAMPLING}

    def check(self, conditions: int, inputs: Iterable[PathLike | None]) -> None:
        """Refuse what can be known without torch, for a run of so many conditions that reads `inputs`."""
        if (count := len(self) * conditions) > MAX_TEXTS:
            raise SelfcondError(f"that makes {count:,} texts, past the limit of {MAX_TEXTS:,}; split the run")
        check_whole("seed", self.seed, -(2**63), 2**63 - count)
        if self.out:
            TEXTS.check(self.out, inputs)

    def open(self, checkpoint: Checkpoint) -> tuple[torch.nn.Module, Tokenizer, Sampling]:
        """Load the model, and refuse a prompt that it cannot take before any slow work."""
        from selfcond.generation.prompts import template_variables
        from selfcond.generation.requests import RequestBuilder
        from selfcond.sampling import Sampling

        sampling = Sampling(**self.sampling)
        model, tokenizer = checkpoint.load()
        builder = RequestBuilder(model, tokenizer)
        variables = template_variables(tokenizer, self.chat_template_kwargs, self.reasoning_effort)
        for prompt in self.prompts:
            try:
                builder.request(prompt, self.max_new_tokens, None, sampling, 0, self.chat, variables)
            except SelfcondError as error:
                raise SelfcondError(f"{excerpt(prompt, 40)}: {error}") from None
        return model, tokenizer, sampling

    def finish(self, facts: Sequence[dict[str, Any]], texts: Sequence[Completion]) -> list[dict[str, Any]]:
        """The run's rows, from each condition's facts and all the texts. They are written to `out`."""
        cases = [(prompt, own) for own in facts for prompt in self.rows]
        rows = [
            {"prompt": prompt, "text": text.text, **own, "seed": self.seed + i, **_extras(text)}
            for i, ((prompt, own), text) in enumerate(zip(cases, texts, strict=True))
        ]
        if self.out:
            write_texts(self.out, rows)
        return rows


def _extras(text: Completion) -> dict[str, Any]:
    """A row's `reasoning` and `logprobs`, where it has any."""
    extras = {"reasoning": text.reasoning, "logprobs": [logprob._asdict() for logprob in text.logprobs]}
    return {name: value for name, value in extras.items() if value}


def generate_texts(
    checkpoint: Checkpoint,
    sources: Sources,
    texts: Texts,
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    ks: Sequence[int] = (),
    *,
    combine: bool = False,
    backend: str | None = None,
    weights: str = "exact",
    progress: bool | None = False,
) -> list[dict[str, Any]]:
    """Generate under each source and k, in one batch.

    Args:
        checkpoint: the model, which loads once all else has been checked.
        sources: the concepts, tables or saved conditions.
        texts: the prompts and sampling.
        recipe: how each source becomes a condition.
        ks: the values of k to run; by default the recipe's, or else the tuned one.
        combine: force the sources together, not in turn.
        backend, weights, progress: as for `selfcond.generate`.

    Returns:
        A row with `prompt`, `text`, `concept`, `k` and `seed` for each text: by source, k and prompt.

    Example:
        model = Checkpoint("openai-community/gpt2")
        rows = generate_texts(model, Sources(["football"]), Texts(["Once upon a time"]), ks=[0, 30])
    """
    recipes = [replace(recipe, k=k) for k in ks] or [recipe]
    texts.check(len(recipes) * (1 if combine else len(sources.given)), sources.given)
    read = sources.read(recipes[0])
    for path, source in zip(sources.given, read, strict=True):
        if getattr(source, "is_for_chat", False) and not (texts.chat or recipe.positions):
            raise SelfcondError(
                f"{path} was measured on chat replies, and a chat model often writes nothing after a plain "
                "prompt; add --chat, or give --positions to force it on plain prompts anyway"
            )
    model, tokenizer, _ = texts.open(checkpoint)

    from selfcond.catalog.resolving import Resolver
    from selfcond.conditions.condition import combine as together
    from selfcond.conditions.forcing import check_backend
    from selfcond.generation.generate import generate

    check_backend(backend, any(weight.is_cuda for weight in model.parameters()))
    made = Resolver(model, tokenizer, sources, read).conditions(recipes, [Setting(recipe, texts.chat)])
    if combine and len(made) > 1:
        made = [[together(*parts) for parts in zip(*made, strict=True)]]
    runs = [(condition, own.k) for row in made for condition, own in zip(row, recipes, strict=True)]
    written = generate(
        model,
        tokenizer,
        texts.rows * len(runs),
        [condition for condition, _ in runs for _ in range(len(texts))],
        texts.max_new_tokens,
        seed=texts.seed,
        **texts.sampling,
        chat=texts.chat,
        chat_template_kwargs=texts.chat_template_kwargs,
        reasoning_effort=texts.reasoning_effort,
        details=True,
        max_rows=texts.max_rows,
        backend=backend,
        weights=weights,
        progress=True if progress is None and len(texts) * len(runs) > QUIET_ROWS else progress,
    )
    return texts.finish([{"concept": c.name, "k": len(c) if k is None else k} for c, k in runs], written)
