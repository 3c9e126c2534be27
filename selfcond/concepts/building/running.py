"""`selfcond concepts`: from a corpus to a folder of concepts, in one call for each kind."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from selfcond.concepts.building.classes import abstract_concepts, read_classes
from selfcond.concepts.building.folder import check_folder, write_concepts
from selfcond.concepts.building.keywords import keyword_concepts, read_sentences
from selfcond.concepts.building.sampling import PLANS, Built, Plan, sample_concept
from selfcond.concepts.building.senses import homograph_concepts, read_tagged, sense_concepts
from selfcond.concepts.checking import check_concept
from selfcond.concepts.folders import folder_entries, is_concept
from selfcond.concepts.sources import SMALL_CLASS, ConceptSet
from selfcond.concepts.tables import DEFAULT_COLUMNS, Columns, naming_options
from selfcond.errors import SelfcondWarning
from selfcond.io.reading import PathLike, as_list, read_list, some

_Paths = PathLike | Sequence[PathLike]


def build_senses(
    corpus: _Paths,
    out: PathLike,
    *,
    homographs: bool = False,
    only: Collection[str] = (),
    text_column: str = "text",
    lemma_column: str = "lemma",
    sense_column: str = "sense",
    plan: Plan | None = None,
    verbatim: bool = False,
    replace: bool = False,
) -> Built:
    """Write a concept for each word in each of its senses.

    A concept is named by its sense key, such as "bank%1:14:00::". Windows does not allow the colons in a
    file's name. SemCor's proper names, and its words that are tagged with two senses, are not used.

    Args:
        corpus: SemCor's tag files, tar archives of them, tables with a row for each tagged word, or folders.
        out: the folder that gets NAME.json for each concept. It may hold concepts already.
        homographs: negatives hold the word in another sense, rather than lack it.
        only: the lemmas or sense keys to build; by default all.
        text_column, lemma_column, sense_column: the columns of a table.
        plan: how many sentences and concepts to sample. Each kind of concept has its own default.
        verbatim: keep tokenised text as it is, instead of detokenising it.
        replace: replace concepts of the same name that differ.

    Example:
        >>> built = build_senses("semcor3.0.tar.gz", "senses", only=["bank"])
    """
    chosen = plan or PLANS["homograph" if homographs else "sense"]

    def build(paths: list[Path], source: str) -> Built:
        with naming_options("text", "lemma", "sense"):
            tagged = read_tagged(paths, [text_column, lemma_column, sense_column], verbatim)
        lemmas = as_list(only, "lemmas", ordered=False)
        return (homograph_concepts if homographs else sense_concepts)(tagged, chosen, lemmas, source)

    return _build(build, corpus, out, chosen, replace)


def build_keywords(
    corpus: _Paths,
    out: PathLike,
    keywords: Sequence[str] | Path,
    *,
    wrapped: bool = False,
    text_column: str = "text",
    plan: Plan = PLANS["keyword"],
    verbatim: bool = False,
    replace: bool = False,
) -> Built:
    """Write a concept for each keyword, against sentences that hold no form of it.

    Keywords match whole words in any case, so the text needs spaces between its words. An irregular form that
    you do not list can end up among the negatives.

    Args:
        corpus: plain text files, tables, or folders of them.
        keywords: words, phrases, or forms such as "woman,women"; or the `Path` of a file of such lines.
        wrapped: sentences run on over line breaks.
        out, text_column, plan, verbatim, replace: as for `build_senses`.

    Example:
        >>> built = build_keywords("wiki.txt", "set", ["woman,women", "new york"])
    """
    wanted = (
        read_list(keywords) if isinstance(keywords, Path) else as_list(keywords, "keywords", ordered=False)
    )

    def build(paths: list[Path], source: str) -> Built:
        with naming_options("text"):
            sentences = read_sentences(paths, wrapped, verbatim, text_column)
        return keyword_concepts(sentences, wanted, plan, source)

    return _build(build, corpus, out, plan, replace)


def build_classes(
    corpus: _Paths,
    out: PathLike,
    *,
    only: Collection[str] = (),
    prefix: str = "",
    names: Sequence[str] = (),
    class_columns: Sequence[str] = (),
    text_column: str = "text",
    label_column: str = "label",
    plan: Plan = PLANS["abstract"],
    verbatim: bool = False,
    replace: bool = False,
) -> Built:
    """Write an abstract concept for each class of labelled sentences, against the other classes.

    Args:
        corpus: labelled tables, a text file for each class, or folders of either.
        only: the classes to build; by default all.
        prefix: a concept's name is this prefix and its class.
        names: the text files' classes, in order; by default they are named after the files.
        class_columns: for a table with a column of sentences for each class, those columns.
        text_column, label_column: the columns of a labelled table.
        out, plan, verbatim, replace: as for `build_senses`.

    Example:
        >>> built = build_classes("news.csv", "set", label_column="topic", only=["sport"])
    """

    def build(paths: list[Path], source: str) -> Built:
        rows = read_classes(paths, names, class_columns, text_column, label_column)
        return abstract_concepts(
            rows, plan, as_list(only, "classes", ordered=False), source, prefix, verbatim
        )

    return _build(build, corpus, out, plan, replace)


def build_samples(
    concepts: _Paths,
    out: PathLike,
    *,
    columns: Columns = DEFAULT_COLUMNS,
    plan: Plan = PLANS["sample"],
    replace: bool = False,
) -> Built:
    """Write a random sample of each concept, with negatives that match its positives in length.

    Args:
        concepts: files, folders of them, or bundled names. Sentences stay verbatim.
        columns: where a concept in a table keeps its sentences and labels.
        out, plan, replace: as for `build_senses`.

    Example:
        >>> built = build_samples("reviews.csv", "small", plan=Plan(positives=100, negatives=250))
    """

    def build(paths: list[Path], source: str) -> Built:
        built = Built()
        for concept in ConceptSet(paths, columns).read()[: plan.limit]:
            about = f"a sample of {concept.source or concept.name}, seed {plan.seed}"
            part = sample_concept(dataclasses.replace(concept, source=about), plan)
            built = Built(*(getattr(built, name) + value for name, value in vars(part).items()))
        return built

    return _build(build, concepts, out, plan, replace)


def _build(
    build: Callable[[list[Path], str], Built], corpus: _Paths, out: PathLike, plan: Plan, replace: bool
) -> Built:
    """Run `build` on the corpus, write its concepts, and warn of those that are small or confounded."""
    given = [corpus] if isinstance(corpus, str | os.PathLike) else corpus
    paths, out = [Path(path).expanduser() for path in given], Path(out).expanduser()
    check_folder(out, paths)
    names = [os.fsencode(path.resolve().name).decode(errors="replace") for path in paths]
    built = build(paths, f"{some(names)}, seed {plan.seed}")
    write_concepts(built.concepts, out, replace)
    built.already_there = sum(map(is_concept, folder_entries(out))) - len(built.concepts)
    checks = {concept.name: check_concept(concept) for concept in built.concepts}
    for which, problem in [
        (
            built.too_small,
            f"these concepts were left out, because a class has fewer than {plan.min_sentences:,} sentences",
        ),
        (
            [n for n, c in checks.items() if c.is_small],
            f"these concepts are small, with fewer than {SMALL_CLASS} sentences in a class",
        ),
        (
            [n for n, c in checks.items() if c.length_is_confound],
            "in these concepts, a sentence's length predicts its label",
        ),
        (
            [n for n, c in checks.items() if c.case_is_confound],
            "in these concepts, a sentence's capitals predict its label",
        ),
    ]:
        if which:
            warnings.warn(f"{problem}: {some(which)}", SelfcondWarning, stacklevel=3)
    return built
