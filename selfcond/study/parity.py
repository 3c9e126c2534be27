"""The parity study from end to end. Bad input is refused before torch is imported."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from selfcond.errors import SelfcondError, check_whole
from selfcond.io.reading import PathLike, read_lines
from selfcond.model.checkpoint import Checkpoint
from selfcond.study.design import Design, check_corpus
from selfcond.study.folder import JOURNAL_NAME, SUMMARY_NAME, check_folder
from selfcond.study.journal import open_journal

JUDGE = "openai-community/openai-gpt"


def run_parity(
    checkpoint: Checkpoint,
    design: Design,
    out: PathLike,
    *,
    judge: str = JUDGE,
    corpus: PathLike | None = None,
    keep_predictors: bool = False,
    max_rows: int | None = None,
    sites: str | None = None,
    pool: str = "max",
    progress: bool | None = None,
    **responses: Any,
) -> dict[str, Any]:
    """Run a study as `selfcond parity` does, and return each method's results as summary.json holds them.

    Args:
        checkpoint: The model to steer.
        design: What to measure; see `plan_study`.
        out: A folder for the tables, figures and summary. An interrupted run resumes from it.
        judge: The name or folder of the model that measures perplexity.
        corpus: A text file to train FUDGE on, in place of the concepts' sentences.
        keep_predictors: Keep FUDGE's predictors in your cache for later runs.
        max_rows: The batch size.
        sites, pool, progress: As for `find_experts`.
        responses: Its `store` and `truncate`.

    Example:
        results = run_parity(Checkpoint("openai-community/gpt2"), plan_study(quick=True), "parity")
        results["selfcond"]["reached"]
    """
    if max_rows is not None:
        check_whole("max_rows", max_rows, 1)
    lines = read_lines(corpus) if corpus else None
    if lines is not None:
        for side in design.sides:
            check_corpus(lines, side.targets)
    check_folder(out := Path(out).expanduser())

    from selfcond.experts.finding import count_units
    from selfcond.study.figures import draw_figures
    from selfcond.study.instruments import Instruments
    from selfcond.study.methods.building import Baselines, predictor_cache, study_methods
    from selfcond.study.methods.fudge import Fudge
    from selfcond.study.output import write_summary, write_tables
    from selfcond.study.protocol import run_study
    from selfcond.study.summary import summarise

    model, tokenizer = checkpoint.load()
    if (k := design.largest_k) > (units := count_units(model, sites)):
        raise SelfcondError(f"k goes up to {k:,}, but the model has {units:,} units; give a smaller --grid")
    # The judge is small, and its perplexities should not depend on how the steered model is held.
    judging = replace(checkpoint.with_name(judge), dtype="fp32", device_map=None).load()
    with open_journal(out / JOURNAL_NAME, progress) as journal:
        instruments = Instruments((model, tokenizer), judging, design, journal, max_rows)
        baselines = Baselines(model, tokenizer, lines, predictor_cache(keep_predictors), progress)
        methods = study_methods(design, baselines, sites=sites, pool=pool, progress=progress, **responses)
        arms = run_study(instruments, methods)
    results = summarise(design, arms)
    if "fudge" in methods:
        aurocs = [method.predictor.auroc for method in methods["fudge"] if isinstance(method, Fudge)]
        results["fudge"]["predictor_auroc"] = aurocs
    facts = {"model": str(checkpoint.name), "dtype": str(model.dtype), "judge": str(judge)}
    write_tables(out, design, arms)
    draw_figures(out, design, arms)
    settings = {"sites": sites, "pool": pool, "corpus": corpus and str(corpus)}
    write_summary(out / SUMMARY_NAME, design, facts | settings, results)
    return results
