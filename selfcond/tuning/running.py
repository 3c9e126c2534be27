"""`selfcond tune` as one call: sweep k, and keep the result, from a model that is yet to load."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from selfcond.catalog.sources import Sources
from selfcond.concepts import Concept
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.outputs import TEXTS, write_texts
from selfcond.io.plotting import check_plotting
from selfcond.io.reading import PathLike, word_list
from selfcond.model.checkpoint import Checkpoint
from selfcond.steering.options import Limits

if TYPE_CHECKING:
    from selfcond.experts.table import Experts
    from selfcond.tuning.sweep import Tuning


class Outcome(NamedTuple):
    tuning: Tuning
    recorded: Path | None  # the table, or a file in the cache
    plot: Path | None


def tune_checkpoint(
    checkpoint: Checkpoint,
    sources: Sources,
    recipe: Recipe = Recipe(),  # noqa: B008 (frozen)
    ks: Sequence[int] | None = None,
    *,
    words: PathLike | Sequence[str] | None = None,
    prompts: Sequence[str] | None = None,
    questions: Sequence[str] | None = None,
    n: int | None = None,
    chat: bool = False,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    limits: Limits | None = None,
    record: bool = True,
    plot: PathLike | bool = False,
    out: PathLike | None = None,
    progress: bool | None = False,
    on_measured: Callable[[Tuning], object] = lambda tuning: None,
) -> Outcome:
    """Run `selfcond.tune`, and record its k for generate, serve and export.

    Args:
        checkpoint: the model, which loads once all else has been checked.
        sources: one concept or table.
        recipe: the kind, value, strength and positions to tune for.
        words: those that show the concept, or a file of them; by default the experts judge.
        ks, prompts, questions, n, chat, max_new_tokens, seed, limits, progress: as for `selfcond.tune`.
        temperature, top_k, top_p: as for `selfcond.generate`.
        record: keep the k, if one qualifies. That of a control is never kept.
        plot: a file for the figure, or True for NAME-tune.png beside the table.
        out: a JSON Lines file for every text with its measures.
        on_measured: hears the result before anything is written.

    Example:
        tune_checkpoint(Checkpoint("openai-community/gpt2"), Sources(experts=["football.parquet"])).tuning.k
    """
    if len(sources.given) > 1 or sources.conditions:
        raise SelfcondError("tune takes one concept or table; run it once for each")
    if recipe.kind == "aura":
        raise SelfcondError("aura has no k to tune; use it as it is, or soften it with --strength")
    if out:
        TEXTS.check(out, sources.given)
    if figure := None if isinstance(plot, bool) else Path(plot).expanduser():
        check_plotting(figure)
    listed = None if words is None else word_list(words)
    source, path = cast("Concept | Experts", sources.read(recipe)[0]), Path(sources.given[0]).expanduser()
    if plot is True:
        figure = _default_plot(
            Path(source.name) if isinstance(source, Concept) else path.with_suffix(""), chat
        )

    from selfcond.catalog.resolving import Resolver
    from selfcond.sampling import Sampling
    from selfcond.steering.judges import WordJudge
    from selfcond.tuning.plot import plot_tuning
    from selfcond.tuning.record import record_k
    from selfcond.tuning.sweep import Sweep

    judge, setting = None if listed is None else WordJudge(listed), Setting(recipe, chat)
    sweep = Sweep(
        setting, ks, prompts, questions, n, max_new_tokens, Sampling(temperature, top_k, top_p), seed
    )
    model, tokenizer = checkpoint.load()
    sweep.exams_for(model, tokenizer)  # before any responses are computed
    resolver = Resolver(model, tokenizer, sources, [source])
    experts = cast("Experts", resolver.tables(max(ks or [0]))[0])
    tuning = sweep.run(model, tokenizer, experts, judge, limits or Limits(), progress)
    on_measured(tuning)
    recorded = None
    if record and tuning.k and not recipe.is_control:
        recorded = record_k(resolver.tuned(source), source, path, setting, tuning.k)
    if out:
        write_texts(out, tuning.texts)
    if figure:
        plot_tuning(tuning, figure)
    return Outcome(tuning, recorded, figure)


def _default_plot(stem: Path, chat: bool) -> Path | None:
    path = stem.with_name(f"{stem.name}-tune{'-chat' * chat}.png")
    try:
        check_plotting(path)
    except SelfcondError as error:  # nobody asked for this plot, so it does not stop the sweep
        warnings.warn(f"no plot is drawn: {error}", SelfcondWarning, stacklevel=1)
        return None
    return path
