"""Abstract concepts: one class of labelled sentences against the rest."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np

from selfcond.concepts.building.inputs import check_size, files_in, normalise_texts, read_cells
from selfcond.concepts.building.sampling import (
    Built,
    Candidates,
    Plan,
    SentencePool,
    check_concept_count,
    sample_concepts,
)
from selfcond.concepts.folders import warn_skipped
from selfcond.concepts.formats import MAX_LABEL, check_not_missing, plain_label
from selfcond.concepts.tables import naming_options
from selfcond.errors import SelfcondError
from selfcond.io.delimited import has_header
from selfcond.io.reading import TABLE_SUFFIXES, PathLike, excerpt, read_lines, suffix_of, unpacked_name

_LabelledText = tuple[str, str]  # text, class


def read_classes(
    paths: Sequence[PathLike], names: Sequence[str], class_columns: Sequence[str], text: str, label: str
) -> list[_LabelledText]:
    """Read labelled sentences with whichever reader suits the files and the arguments."""
    if class_columns:
        return read_class_columns(paths, class_columns)
    files = [path for path, _ in files_in(paths)]
    columns_named = (text, label) != ("text", "label")
    if names or not (len(files) == 1 or columns_named or all(map(_is_table, files))):
        return read_class_files(paths, names)
    with naming_options("text", "label"):
        return read_labels(paths if columns_named and len(files) > 1 else files, text, label)


def read_labels(paths: Sequence[PathLike], text: str = "text", label: str = "label") -> list[_LabelledText]:
    """Read tables that have a column of sentences and a column of their classes."""
    return [(cells[0], cells[1]) for cells in _table_rows(paths, [text, label])]


def read_class_columns(paths: Sequence[PathLike], columns: Sequence[str]) -> list[_LabelledText]:
    """Read tables that have a column of sentences for each class."""
    rows = _table_rows(paths, columns, blanks=True)
    return [(cell, name) for cells in rows for cell, name in zip(cells, columns, strict=True) if cell.strip()]


def _is_table(path: Path) -> bool:
    """Judge by the suffix or by the header, since spreadsheets save tab-delimited text as .txt."""
    return suffix_of(path) in TABLE_SUFFIXES or has_header(path, ["text", "label"])


def read_class_files(paths: Sequence[PathLike], names: Sequence[str] = ()) -> list[_LabelledText]:
    """Read a text file for each class, with a sentence per line. By default, files name their classes."""
    files = [path for path, _ in files_in(paths)]
    for path in files:
        if _is_table(path):
            raise SelfcondError(f"{path} is a table; give either tables, or a text file for each class")
    if names and len(names) != len(files):
        raise SelfcondError(
            f"there are {len(names)} names for {len(files)} files; give one name for each file, in order"
        )
    rows: list[_LabelledText] = []
    for path, name in zip(files, names or _class_names(files), strict=True):
        rows += ((line, name) for line in read_lines(path))
        check_size(len(rows))
    return rows


def abstract_concepts(
    rows: Sequence[_LabelledText],
    plan: Plan,
    only: Collection[str] = (),
    source: str = "",
    prefix: str = "",
    verbatim: bool = False,
) -> Built:
    """Build a concept for each class, or for those in `only`. Its name is `prefix` and the class."""
    texts = normalise_texts([text for text, _ in rows], verbatim)
    pool = SentencePool(texts, plan)
    classes: dict[str, set[int]] = defaultdict(set)
    for text, (_, label) in zip(texts, rows, strict=True):
        if len(label) > MAX_LABEL:
            raise SelfcondError(f"the label {excerpt(label)} is too long for a class; check --label-column")
        classes[plain_label(label)].update(pool.numbers([text]))
    if "" in classes:
        raise SelfcondError("a class has a blank name; give it a name")
    check_not_missing(classes.keys())
    if len(classes) < 2:
        raise SelfcondError(
            f"the corpus has {'one' if classes else 'no'} class; give sentences of two or more classes"
        )
    wanted = set(map(plain_label, only))
    if unknown := wanted - classes.keys():
        raise SelfcondError(
            f"there is no class {excerpt(min(unknown))}; use one of {excerpt(sorted(classes), 200)}"
        )
    chosen = sorted(wanted or classes, key=lambda name: (-len(classes[name]), name))
    check_concept_count(sum(len(classes[name]) >= plan.min_sentences for name in chosen), plan)
    memberships = np.bincount([i for own in classes.values() for i in own], minlength=len(pool.texts))

    def candidates() -> Iterator[Candidates]:
        for name in chosen:
            positive = pool.mask(classes[name])
            yield prefix + name, positive, memberships > positive

    return sample_concepts(pool, candidates(), plan, "abstract", source)


def _table_rows(paths: Sequence[PathLike], columns: Sequence[str], blanks: bool = False) -> list[list[str]]:
    rows: list[list[str]] = []
    skipped = []
    for path, named in files_in(paths):
        if named or suffix_of(path) in TABLE_SUFFIXES:
            rows += read_cells(path, columns, blanks)
            check_size(len(rows))
        else:
            skipped.append(path)
    warn_skipped("the corpus", skipped, "is not a table")
    return rows


def _class_names(files: Sequence[Path]) -> list[str]:
    """Name classes by whatever tells the files apart: names (en.txt), suffixes (all.pos) or folders."""
    for part in (lambda p: p.stem, lambda p: p.suffix[1:], lambda p: p.resolve().parent.name):
        names = [part(unpacked_name(path)) for path in files]
        if all(names) and len({name.lower() for name in names}) == len(files):
            return names
    raise SelfcondError("the files' names do not tell their classes apart; give --names")
