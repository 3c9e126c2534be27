"""`selfcond generate --method`: `baseline_texts` generates texts with FUDGE or PPLM."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from selfcond.catalog.sources import read_concepts
from selfcond.concepts import DEFAULT_COLUMNS, Columns
from selfcond.errors import SelfcondError, check_choice, check_number
from selfcond.io.reading import PathLike, read_lines, word_list
from selfcond.model.checkpoint import Checkpoint
from selfcond.steering.texts import Texts
from selfcond.study.design import BASELINES, check_corpus, is_named_for_a_word, keyword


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
            raise SelfcondError(f"no positive holds the word {target_words[0]!r}; give --targets to steer to")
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
            texts.rows,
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
