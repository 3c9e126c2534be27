"""The library call behind `selfcond generate`: it writes texts for each condition and prompt."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from selfcond.catalog.sources import Sources, source_entries
from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError, check_whole
from selfcond.io.outputs import TEXTS, write_texts
from selfcond.io.reading import PathLike, as_list, excerpt
from selfcond.model.checkpoint import Checkpoint
from selfcond.sampling import Sampling, check_sampling

if TYPE_CHECKING:
    import torch

    from selfcond.generation.prompts import Prompt
    from selfcond.generation.requests import Completion
    from selfcond.model.anatomy import Tokenizer

MAX_TEXTS = 1_000_000
CHAT_FIX = "add --chat, or give --positions to force it on plain prompts anyway"
QUIET_ROWS = 64  # Up to this many rows, the progress bar shows only on a terminal.


class Texts:
    """The texts to generate under each condition. Row i of the whole run samples with seed + i.

    Args:
        prompts: The texts to continue, or with `chat` the messages to answer.
        n: The number of texts for each prompt.
        sampling: How tokens are chosen.
        system: A system message that comes before each prompt. It implies `chat`.
        out: A JSON Lines file for the rows. It may replace only another such file.
        chat, max_new_tokens, seed, max_rows, chat_template_kwargs, reasoning_effort: As for `generate`.
        overrides: Fields of `Sampling` given by name, such as `top_k=10`, as `generate` takes them.

    Example:
        selfcond.Texts(["Once upon a time"], n=4, sampling=selfcond.Sampling(top_k=10), out="texts.jsonl")
    """

    def __init__(
        self,
        prompts: Sequence[str],
        n: int = 1,
        chat: bool = False,
        max_new_tokens: int = 20,
        *,
        system: str | None = None,
        sampling: Sampling = Sampling(),
        seed: int = 0,
        max_rows: int | None = None,
        out: PathLike | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        reasoning_effort: str | None = None,
        **overrides: Any,
    ) -> None:
        self.prompts: list[str] = [] if isinstance(prompts, str) else as_list(prompts, "prompts")
        if not self.prompts:
            raise SelfcondError("there is no list of prompts; give one or more")
        check_whole("n", n, 1)
        check_sampling(sampling)
        if not isinstance(system, str | None):
            raise SelfcondError(f"system is {excerpt(system)}; give the text of the system message")
        self.system, self.chat = system, chat or system is not None
        self.n, self.max_new_tokens = n, max_new_tokens
        self.sampling, self.seed, self.max_rows, self.out = (
            replace(sampling, **overrides),
            seed,
            max_rows,
            out,
        )
        self.chat_template_kwargs, self.reasoning_effort = chat_template_kwargs, reasoning_effort

    def __len__(self) -> int:
        return len(self.prompts) * self.n

    @property
    def rows(self) -> list[str]:
        return [prompt for prompt in self.prompts for _ in range(self.n)]

    @property
    def inputs(self) -> list[Prompt]:
        """Each row's prompt as the model is given it, after the system message if there is one."""
        return list(map(self._with_system, self.rows))

    def _with_system(self, prompt: str) -> Prompt:
        if self.system is None:
            return prompt
        return [{"role": "system", "content": self.system}, {"role": "user", "content": prompt}]

    def check(self, conditions: int, inputs: Iterable[PathLike | None]) -> None:
        """Check the run's size, seed and output file. `inputs` are the files that it must not overwrite."""
        if (count := len(self) * conditions) > MAX_TEXTS:
            raise SelfcondError(f"that makes {count:,} texts, past the limit of {MAX_TEXTS:,}; split the run")
        check_whole("seed", self.seed, -(2**63), 2**63 - count)
        if self.out:
            TEXTS.check(self.out, inputs)

    def open(self, checkpoint: Checkpoint) -> tuple[torch.nn.Module, Tokenizer, Sampling]:
        """Load the model, and refuse a prompt that it cannot take before any slow work."""
        from selfcond.generation.prompts import check_system_role, template_variables
        from selfcond.generation.requests import RequestBuilder

        model, tokenizer = checkpoint.load()
        builder = RequestBuilder(model, tokenizer)
        variables = template_variables(tokenizer, self.chat_template_kwargs, self.reasoning_effort)
        if self.system is not None:
            check_system_role(tokenizer, variables)
        for prompt in self.prompts:
            given = self._with_system(prompt)
            try:
                builder.request(given, self.max_new_tokens, None, self.sampling, 0, self.chat, variables)
            except SelfcondError as error:
                raise SelfcondError(f"{excerpt(prompt, 40)}: {error}") from None
        return model, tokenizer, self.sampling

    def finish(self, facts: Sequence[dict[str, Any]], texts: Sequence[Completion]) -> list[dict[str, Any]]:
        """Join each text with its prompt and its condition's `facts`. Return the rows, and write `out`."""
        cases = [(prompt, own) for own in facts for prompt in self.rows]
        rows = [
            {"prompt": prompt, "text": text.text, **own, "seed": self.seed + i, **_extras(text)}
            for i, ((prompt, own), text) in enumerate(zip(cases, texts, strict=True))
        ]
        if self.out:
            write_texts(self.out, rows)
        return rows


def _extras(text: Completion) -> dict[str, Any]:
    """Return a row's `reasoning` and `logprobs`, if it has any."""
    extras = {"reasoning": text.reasoning, "logprobs": [logprob._asdict() for logprob in text.logprobs]}
    return {name: value for name, value in extras.items() if value}


def generate_texts(
    checkpoint: Checkpoint,
    sources: Sources | None,
    texts: Texts,
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    ks: Sequence[int] = (),
    *,
    combine: bool = False,
    backend: str | None = None,
    weights: str = "exact",
    progress: bool | None = False,
) -> list[dict[str, Any]]:
    """Generate texts under each source and each k in one batch, as `selfcond generate` does.

    Args:
        checkpoint: The model. It is loaded after everything else has been checked.
        sources: The concepts, tables or saved conditions. With a system message, None runs the plain model.
        texts: The prompts and the sampling settings.
        recipe: How each source becomes a condition.
        ks: The values of k to run. The default is the recipe's k, or else the tuned k.
        combine: Force the sources together instead of one at a time.
        backend, weights, progress: As for `generate`.

    Returns:
        A row with `prompt`, `text`, `concept`, `k` and `seed` for each text, ordered by source, k and prompt.

    Example:
        model = Checkpoint("openai-community/gpt2")
        rows = generate_texts(model, Sources(["football"]), Texts(["Once upon a time"]), ks=[0, 30])
    """
    recipes = [replace(recipe, k=k) for k in ks] or [recipe]
    if sources is None and (texts.system is None or ks or replace(recipe, seed=0) != Recipe()):
        raise SelfcondError(
            "there is nothing to steer with; give --concept, --experts or --condition, or for the plain "
            "model give --system and no option of a condition"
        )
    given = sources.given if sources else ()
    texts.check(len(recipes) * (1 if combine else len(given) or 1), given)
    read = sources.read(recipes[0]) if sources else []

    from selfcond.catalog.resolving import check_prompt_kind, resolve
    from selfcond.conditions.condition import Condition
    from selfcond.conditions.forcing import check_backend
    from selfcond.generation.generate import generate

    for path, source in zip(given, read, strict=True):
        check_prompt_kind(source, str(path), recipe, texts.chat, CHAT_FIX)
    model, tokenizer, _ = texts.open(checkpoint)
    check_backend(backend, any(weight.is_cuda for weight in model.parameters()))
    runs: list[tuple[Condition, int | None]] = [(Condition.from_entries([], [], [], []), 0)]
    if sources:
        entries = source_entries(model, tokenizer, sources, read)
        groups = [entries] if combine else [[entry] for entry in entries]
        parts = [[(entry, own) for entry in group] for group in groups for own in recipes]
        runs = list(zip(resolve(parts, texts.chat), [own.k for own in recipes] * len(groups), strict=True))
    written = generate(
        model,
        tokenizer,
        texts.inputs * len(runs),
        [condition for condition, _ in runs for _ in range(len(texts))],
        texts.max_new_tokens,
        seed=texts.seed,
        sampling=texts.sampling,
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
