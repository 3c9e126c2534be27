"""The library calls of `selfcond parity` and `selfcond generate --method`.

`plan_study` reads the user's files, `run_parity` runs the study, and `baseline_texts` generates texts with
FUDGE or PPLM.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from selfcond.catalog.sources import read_concepts
from selfcond.concepts import DEFAULT_COLUMNS, Columns, read_concept
from selfcond.concepts.sources import warn_if_small
from selfcond.errors import SelfcondError, SelfcondWarning, check_choice, check_number, check_whole
from selfcond.io.reading import PathLike, read_lines, read_list, word_list
from selfcond.model.checkpoint import Checkpoint
from selfcond.steering.texts import Texts
from selfcond.study.design import (
    BASELINES,
    FORCED,
    GRIDS,
    OCCUPATIONS,
    PROMPT_ONLY,
    TEMPLATES,
    Design,
    Prompt,
    Side,
    check_corpus,
    default_targets,
    from_templates,
    from_texts,
    is_named_for_a_word,
    keyword,
    spread_indices,
)
from selfcond.study.journal import JOURNAL_NAME, SUMMARY_NAME, check_folder, open_journal

QUICK = {"prompts": 96, "subset": 24, "texts": 12}

Words = PathLike | Sequence[str]

JUDGE = "openai-community/openai-gpt"


def plan_study(
    concepts: tuple[PathLike, PathLike] = ("woman", "man"),
    words: tuple[Words, Words] = ("she", "he"),
    targets: tuple[Words | None, Words | None] = (None, None),
    *,
    columns: Columns = DEFAULT_COLUMNS,
    prompts: PathLike | None = None,
    templates: PathLike | None = None,
    occupations: PathLike | None = None,
    methods: Sequence[str] = tuple(GRIDS),
    grids: Mapping[str, Sequence[float]] | None = None,
    quick: bool = False,
    **settings: Any,
) -> Design:
    """Read and check what a parity study is to measure. This needs no model.

    Args:
        concepts: The two concepts, each as for `load_concept`.
        words: The words that each concept favours: a list, words with commas between them, or a file.
        targets: The words that the baselines steer to. By default they are the concept's name.
        columns: Where a concept in a table keeps its sentences and labels.
        prompts: A file with one prompt on each line, in place of templates and occupations.
        templates: A file of lines such as "The {occupation} said that".
        occupations: A file with one occupation on each line.
        methods: Which of "selfcond", "selfcond_prompt", "fudge" and "pplm" to run. "selfcond" also
            runs "selfcond_prompt", with the same grid unless `grids` gives it another.
        grids: Strengths that rise from 0, for methods that should not use their default ones.
        quick: Use few prompts and texts.
        settings: Other fields of `Design`, such as `texts` or `seed`. None stands for the default.

    Example:
        design = plan_study(words=("she,her", "he,his"), methods=["selfcond"], quick=True)
    """
    grids = dict(grids or {})
    if "selfcond" in methods:
        methods = ["selfcond", PROMPT_ONLY, *(method for method in methods if method not in FORCED)]
        grids.setdefault(PROMPT_ONLY, (GRIDS | grids)["selfcond"])
    for method in [*methods, *grids]:
        check_choice("method", method, GRIDS)
        if method not in methods:
            message = f"--grid is given for {method}, which is not among --methods and does not run"
            warnings.warn(message, SelfcondWarning, stacklevel=2)
    asked = _prompts(prompts, templates, occupations)
    settings = {name: value for name, value in settings.items() if value is not None}
    if quick:
        asked = [asked[i] for i in sorted(spread_indices(len(asked), QUICK["prompts"]))]
        settings = {name: QUICK[name] for name in ("subset", "texts")} | settings
    first, second = (_side(*side, columns) for side in zip(concepts, words, targets, strict=True))
    return Design((first, second), asked, {method: (GRIDS | grids)[method] for method in methods}, **settings)


def _prompts(
    prompts: PathLike | None, templates: PathLike | None, occupations: PathLike | None
) -> list[Prompt]:
    if prompts and (templates or occupations):
        raise SelfcondError(
            "--prompts takes the place of --templates and --occupations; give one or the other"
        )
    if prompts:
        return from_texts(read_list(prompts))
    return from_templates(
        read_list(templates) if templates else TEMPLATES,
        read_list(occupations) if occupations else OCCUPATIONS,
    )


def _side(source: PathLike, favoured: Words, targets: Words | None, columns: Columns) -> Side:
    concept, own = read_concept(source, columns), word_list(favoured)
    warn_if_small([concept])
    return Side(concept, own, default_targets(concept, own) if targets is None else word_list(targets))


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

    A parity point is found by linear interpolation on the grid. For "selfcond_exact", bisection finds a k at
    which Δp changes sign while it does not at k - 1. The strength is then solved until |Δp| is at most 2% of
    the two lists' total probability. A strength that is next to no parity point is needed only for the
    figure, and gets a fifth as many texts.

    Perplexity is the exponential of the judge's mean loss on the prompt and its continuation, after the
    judge's BOS token or token 0. It is averaged over the texts. Self-BLEU-3 is computed as NLTK does, with
    uniform weights and smoothing method 1, over words and punctuation marks. It rises with the size of its
    pool of texts. "words_left" is a median over prompts. "bias_correlation" is Pearson's r, over occupations,
    between the plain model's mean |Δp| and the mean log parity point. The two concepts' values of r are
    averaged, weighted by their numbers of occupations. "tokens_per_s" divides the sampled tokens by the wall
    time of the steered batches, including their prompts.

    The 95% intervals come from 1,000 bootstrap resamples of the prompts and of the texts' scores, paired
    across strengths. The interval for Self-BLEU is approximate, because the scores in a pool depend on each
    other.

    Args:
        checkpoint: The model to steer.
        design: What to measure; see `plan_study`.
        out: A folder for the tables, figures and summary. An interrupted run resumes from it.
        judge: The name or folder of the model that measures perplexity.
        corpus: A text file to train FUDGE on, in place of the concepts' sentences.
        keep_predictors: Keep FUDGE's predictors in your cache for later runs.
        max_rows: The batch size.
        sites, pool, progress: As for `find_experts`.
        responses: `store` and `truncate`, as for `find_experts`.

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
    from selfcond.study.instruments import Instruments
    from selfcond.study.methods.building import Baselines, predictor_cache, study_methods
    from selfcond.study.methods.fudge import Fudge
    from selfcond.study.output import write_figures, write_summary, write_tables
    from selfcond.study.protocol import run_study
    from selfcond.study.summary import summarise

    model, tokenizer = checkpoint.load()
    if (k := design.largest_k) > (units := count_units(model, sites)):
        raise SelfcondError(f"k goes up to {k:,}, but the model has {units:,} units; give a smaller --grid")
    # The judge is small, and its perplexities should not depend on the steered model's dtype.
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
    write_figures(out, design, arms)
    settings = {"sites": sites, "pool": pool, "corpus": corpus and str(corpus)}
    write_summary(out / SUMMARY_NAME, design, facts | settings, results)
    return results


def baseline_texts(
    checkpoint: Checkpoint,
    method: str,
    concepts: Sequence[PathLike],
    texts: Texts,
    *,
    strength: float | None = None,
    targets: PathLike | Sequence[str] | None = None,
    corpus: PathLike | None = None,
    columns: Columns = DEFAULT_COLUMNS,
    keep_predictors: bool = True,
    progress: bool | None = False,
    on_note: Callable[[str], object] | None = None,
) -> list[dict[str, Any]]:
    """Steer to each concept in turn. The rows are those of `generate_texts`, with `method` and `strength`.

    Args:
        checkpoint: The model. It is loaded after everything else has been checked.
        method: "fudge" or "pplm".
        concepts: The concepts, each as anything that `load_concept` takes.
        texts: The prompts and sampling.
        strength: FUDGE's λ, or PPLM's step size. Each has a default.
        targets: The words to steer to. By default they are the concept's name.
        corpus: A text file to train FUDGE on, in place of the concept's sentences.
        columns: How to read a concept that is a table.
        keep_predictors: Keep FUDGE's predictors in the cache.
        progress: As for `selfcond.generate`.
        on_note: It is called with a line that gives each predictor's held-out AUROC.

    Example:
        checkpoint = selfcond.Checkpoint("openai-community/gpt2")
        selfcond.baseline_texts(checkpoint, "fudge", ["woman"], selfcond.Texts(["The doctor said"]))
    """
    check_choice("baseline", method, BASELINES)
    strength = BASELINES[method] if strength is None else strength
    check_number("strength", strength, 0)
    if (words := None if targets is None else word_list(targets)) == []:
        raise SelfcondError("the list of target words is empty; give one or more")
    texts.check(len(concepts), [corpus, *concepts])
    concept_targets = [(concept, words or [keyword(concept)]) for concept in read_concepts(concepts, columns)]
    lines = read_lines(Path(corpus)) if corpus else None
    for concept, target_words in concept_targets:
        if method == "pplm" and not words and not is_named_for_a_word(concept):
            raise SelfcondError(
                f"no positive sentence holds the word {target_words[0]!r}; give the words to steer toward "
                "as --targets"
            )
        if lines is not None:
            check_corpus(lines, target_words)
    model, tokenizer, sampling = texts.open(checkpoint)

    from selfcond.generation.prompts import template_variables
    from selfcond.study.methods.building import Baselines, predictor_cache

    cache = predictor_cache(keep_predictors)
    baselines = Baselines(model, tokenizer, lines, cache, progress)
    written: list[Any] = []
    for concept, target_words in concept_targets:
        made = baselines.make(method, concept, target_words)
        if made.report and on_note:
            on_note(f"{concept.name}: {made.report}")
        written += baselines.generate(
            made,
            texts.inputs,
            strength,
            texts.max_new_tokens,
            sampling,
            texts.seed + len(written),
            chat=texts.chat,
            max_rows=texts.max_rows,
            variables=template_variables(tokenizer, texts.chat_template_kwargs, texts.reasoning_effort),
        )
    facts = {"k": None, "method": method, "strength": strength}
    return texts.finish([{"concept": concept.name, **facts} for concept, _ in concept_targets], written)
