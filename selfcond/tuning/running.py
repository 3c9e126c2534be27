"""The library call behind `selfcond tune`. It checks its input before it loads the model."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from selfcond.catalog.sources import Sources, source_entries
from selfcond.concepts import Concept
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.outputs import TEXTS, write_texts
from selfcond.io.plotting import check_plotting
from selfcond.io.reading import PathLike, word_list
from selfcond.model.checkpoint import Checkpoint
from selfcond.sampling import Sampling
from selfcond.steering.options import Limits

if TYPE_CHECKING:
    from selfcond.catalog.tuned import CachedK
    from selfcond.experts.table import Experts
    from selfcond.tuning.sweep import Tuning


class Outcome(NamedTuple):
    tuning: Tuning
    recorded: Path | None  # The file that now holds k: the table, or a file in the cache.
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
    sampling: Sampling | None = None,
    seed: int = 0,
    limits: Limits | None = None,
    record: bool = True,
    plot: PathLike | bool = False,
    out: PathLike | None = None,
    progress: bool | None = False,
    on_measured: Callable[[Tuning], object] = lambda tuning: None,
) -> Outcome:
    """Run `selfcond.tune`, and record its k for generate, serve and export.

    k goes into the table if selfcond wrote it and it is writable. For a concept, any other table or a table
    that is used with `any_model`, k goes into the user's cache, which servers do not read. A table's own k
    comes before the cache's. Prompts and sampling are not part of the record. To tune a condition that
    suppresses, give prompts that lead to the concept.

    Args:
        checkpoint: The model to tune k for.
        sources: One concept or one table of experts.
        recipe: The kind, value, strength and positions to tune k for.
        words: Words that show the concept, or a file of them. By default the experts judge the texts.
        ks, prompts, questions, n, chat, max_new_tokens, sampling, seed, limits, progress: As for
            `selfcond.tune`.
        record: Whether to record the best k. The k of a control, such as kind "random", is never recorded.
        plot: A file for the figure, or True for NAME-tune.png beside the table.
        out: A JSON Lines file to save every text in, with its measures.
        on_measured: A function that is called with the result before anything is written.

    Example:
        table = Sources(experts=["experts/football.parquet"])
        tune_checkpoint(Checkpoint("openai-community/gpt2"), table).tuning.k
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

    from selfcond.steering.judges import WordJudge
    from selfcond.tuning.plot import plot_tuning
    from selfcond.tuning.record import record_k
    from selfcond.tuning.sweep import Tuner

    judge, setting = None if listed is None else WordJudge(listed), Setting(recipe, chat)
    tuner = Tuner(setting, ks, prompts, questions, n, max_new_tokens, sampling or Sampling(), seed)
    model, tokenizer = checkpoint.load()
    tuner.evaluation_sets(model, tokenizer)  # This refuses bad prompts before the experts are found.
    (entry,) = source_entries(model, tokenizer, sources, [source])
    entry.check_k(max(ks or [0]))
    experts = cast("Experts", entry.load())
    tuning = tuner.run(model, tokenizer, experts, judge, limits or Limits(), progress)
    on_measured(tuning)
    recorded = None
    if record and tuning.k and not recipe.is_control:
        recorded = record_k(cast("CachedK", entry.tuned), source, path, setting, tuning.k)
    if out:
        write_texts(out, tuning.texts)
    if figure:
        plot_tuning(tuning, figure)
    return Outcome(tuning, recorded, figure)


def _default_plot(base: Path, chat: bool) -> Path | None:
    path = base.with_name(f"{base.name}-tune{'-chat' * chat}.png")
    try:
        check_plotting(path)
    except SelfcondError as error:  # Nobody asked for this plot, so its failure does not stop the sweep.
        warnings.warn(f"no plot is saved: {error}", SelfcondWarning, stacklevel=1)
        return None
    return path
