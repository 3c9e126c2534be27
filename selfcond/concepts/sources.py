"""Loading one concept or a set of them from what the user names: files, folders or bundled names."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from selfcond.concepts.bundled import bundled_names, load_bundled
from selfcond.concepts.concept import Concept
from selfcond.concepts.folders import (
    CONCEPT_LIST,
    folder_entries,
    folder_sources,
    listed_sources,
    may_hold_concepts,
    pair_in,
    warn_skipped,
)
from selfcond.concepts.formats import READERS, read_pair, read_table, warn_if_label_unused
from selfcond.concepts.tables import DEFAULT_COLUMNS, Columns, naming_options
from selfcond.errors import SelfcondError, SelfcondWarning
from selfcond.io.gguf_files import is_gguf
from selfcond.io.outputs import CONDITION, EXPERTS
from selfcond.io.reading import PathLike, excerpt, suffix_of

SMALL_CLASS = 50

PAIR_HINT = "two text files go together, as POSITIVES.txt,NEGATIVES.txt"
# This is called with a failed concept's source or name, and its error.
OnSkip = Callable[[str, SelfcondError], None]


def load_concept(
    source: PathLike,
    negatives: PathLike | None = None,
    *,
    text_column: str = Columns.text,
    label_column: str = Columns.label,
    positive_label: str | float | None = None,
) -> Concept:
    """Load a concept, and warn if it is small.

    Every sentence is kept as it is, with its surrounding spaces and any duplicates. A file may hold up to 250
    MB and 1,000,000 sentences. A blank sentence, a missing label, or the same sentence in both classes is
    refused.

    A text table may be delimited by commas, tabs, semicolons or `|`, or by what a first line `sep=X`
    declares. Its header may follow up to 50 lines of title. Blank rows, repeated headers and other columns
    are ignored. A space after a delimiter belongs to the sentence, unless the header has one too. So does a
    quote in a TSV file, unless the whole file is quoted as a spreadsheet would quote it. In a workbook, the
    one visible sheet that has the columns is read.

    chardet guesses an encoding that is not Unicode, and it can guess wrong if the file has few accents. Mac
    Roman needs chardet 7.1 or later, but installing lm-eval holds chardet at version 6.

    The labels of a Parquet file from Hugging Face datasets are the names of its `ClassLabel`, and
    `positive_label` takes a class's name or its number. If a table has more than two classes, the concept's
    name ends in the positive label, as in "news-sport".

    Args:
        source: a concept file, a folder with positive.txt and negative.txt, the one string
            "POSITIVES,NEGATIVES" for two text files, or a bundled name.
        negatives: a text file with a negative sentence on each line; `source` then holds the positives.
        text_column: a table's column of sentences.
        label_column: a table's column of labels.
        positive_label: the label of a table's positives; every other label is negative. By default, labels
            are 1 and 0, true and false, or the like.

    Example:
        >>> football = load_concept("football")
        >>> sport = load_concept("news.xlsx", label_column="topic", positive_label="sport")
    """
    columns = Columns(text_column, label_column, positive_label)
    if negatives is None:
        concept = read_concept(source, columns)
    else:
        concept = _read_pair((_path(source), _path(negatives)), columns)
    warn_if_small([concept])
    return concept


class ConceptSet:
    """The concepts that some files, folders and bundled names stand for. None is read before `load`.

    Args:
        given: one source or several, each as for `load_concept`, or a folder of concepts.
        columns: where the tables among them keep their sentences and labels.
        on_error: called for each concept that fails, while the rest go on. Without it, or if there is only
            one concept, the error is raised.

    Example:
        >>> given = ConceptSet(["football", "senses/"], on_error=print)
        >>> concepts = given.load()
        >>> given.finish("the rest are loaded")
    """

    def __init__(
        self,
        given: PathLike | Iterable[PathLike],
        columns: Columns = DEFAULT_COLUMNS,
        on_error: OnSkip | None = None,
    ) -> None:
        self.given = [given] if isinstance(given, str | os.PathLike) else list(given)
        self.sources = list(dict.fromkeys(source for one in self.given for source in concept_sources(one)))
        self.columns, self.on_error = columns, on_error
        self.failures = 0

    @classmethod
    def of(cls, given: "ConceptSet | PathLike | Iterable[PathLike]") -> "ConceptSet":
        return given if isinstance(given, ConceptSet) else cls(given)

    def load(self, check: Callable[[Concept, str], None] | None = None) -> list[Concept]:
        """Read the concepts, and refuse duplicate names. `check(concept, source)` may refuse others."""
        names: set[str] = set()  # Names are casefolded, since some file systems ignore case.

        def admit(concept: Concept, source: str) -> None:
            if concept.name.casefold() in names:
                raise SelfcondError(f"another concept is also named {concept.name}; rename one")
            if check:
                check(concept, source)
            names.add(concept.name.casefold())

        concepts = self.read(admit)
        if not concepts:
            raise SelfcondError("none of the concepts could be read; fix the errors above")
        warn_if_small(concepts)
        return concepts

    def read(self, check: Callable[[Concept, str], None] | None = None) -> list[Concept]:
        """Do what `load` does, without checking the concepts' names, sizes or number."""
        concepts = []
        for source in self.sources:
            try:
                concept = read_concept(source, self.columns)
                if check:
                    check(concept, source)
                concepts.append(concept)
            except SelfcondError as error:
                self._fail(source, error)
        return concepts

    def skip(self, concept: Concept, error: SelfcondError) -> None:
        """Report a concept that failed in later work. Pass this as `on_error` to `find_all_experts`."""
        self._fail(concept.name, error)

    def finish(self, the_rest: str) -> None:
        """Raise an error if any concept failed. `the_rest` says what happened to the others."""
        if self.failures:
            raise SelfcondError(
                f"{self.failures} of {len(self.sources)} concepts failed, with the errors shown above; "
                f"{the_rest}"
            )

    def _fail(self, what: str, error: SelfcondError) -> None:
        if self.on_error is None or len(self.sources) == 1:
            raise error
        self.failures += 1
        self.on_error(what, error)


def list_concepts(
    given: PathLike | Iterable[PathLike] = (),
    columns: Columns = DEFAULT_COLUMNS,
    on_error: OnSkip | None = None,
) -> list[Concept]:
    """Return the concepts in some files and folders, or the bundled ones. The arguments are `ConceptSet`'s.

    Example:
        >>> [concept.name for concept in list_concepts()]
        ['football', 'man', 'woman']
    """
    return ConceptSet(given or bundled_names(), columns, on_error).read()


def read_concept(source: PathLike, columns: Columns = DEFAULT_COLUMNS) -> Concept:
    """Do what `load_concept` does, without its warning about size."""
    with naming_options("text", "label"):
        return _load(_text(source), columns)


def warn_if_small(concepts: Sequence[Concept]) -> None:
    """Give one warning if any of the concepts are small."""
    small = [c for c in concepts if min(len(c.positives), len(c.negatives)) < SMALL_CLASS]
    if small:
        others = f", as are {len(small) - 1:,} more" if small[1:] else ""
        warnings.warn(
            f"the concept {small[0].name} is small ({len(small[0].positives):,} positive and "
            f"{len(small[0].negatives):,} negative sentences){others}, so some units will rank high by "
            "chance; aim for 100 positives and 250 negatives",
            SelfcondWarning,
            stacklevel=3,
        )


def concept_sources(source: PathLike) -> list[str]:
    """Return what to pass to `load_concept` for each concept in `source`, without reading any.

    The source may also be ml-selfcond's concept_list.csv, whose rows of `group,concept` refer to the files
    GROUP/CONCEPT.json.

    Args:
        source: a concept file, a folder of concepts, or a bundled name.

    Example:
        >>> concepts = [load_concept(source) for source in concept_sources("senses/")]
    """
    text = _text(source)
    path = _path(text)
    if _is_bundled(text):
        return [text]
    if not os.path.isdir(path):
        return listed_sources(path) if path.name.lower() == CONCEPT_LIST else [text]
    return [text] if pair_in(path) else folder_sources(path)


def _load(source: str, columns: Columns) -> Concept:
    if _is_bundled(source):
        warn_if_label_unused(f"the bundled {source}", columns)
        return load_bundled(source)
    path = _path(source)
    if os.path.isdir(path) and (pair := pair_in(path)):
        beside = (entry for entry in folder_entries(path) if entry not in pair)
        warn_skipped(path, beside, f"lies beside {pair[0].name} and {pair[1].name}")
        return _read_pair(pair, columns)
    if not os.path.exists(path):
        return _read_pair(_comma_pair(source), columns)
    if os.path.isdir(path) or path.name.lower() == CONCEPT_LIST:
        first, *others = concept_sources(source)
        if others:
            raise SelfcondError(
                f"{path} holds {len(others) + 1:,} concepts; name one of them, such as {first}"
            )
        return _load(first, columns)
    suffix = suffix_of(path)
    if is_gguf(path) or (suffix == ".parquet" and CONDITION.holds(path)):
        raise SelfcondError(
            f"{path} is a saved condition, not a concept; pass it as --condition (in Python, read it with "
            "load_condition)"
        )
    if suffix == ".parquet" and EXPERTS.holds(path):
        raise SelfcondError(
            f"{path} is a table of experts, not a concept; give the concept's sentences, or pass this file "
            "to generate, score or tune as --experts (in Python, read it with load_experts)"
        )
    if suffix in READERS:
        return READERS[suffix](path, columns)
    if suffix != ".txt":
        raise SelfcondError(
            f"{path} is not a kind of concept file; save it as one of {', '.join(READERS)} ({PAIR_HINT})"
        )
    try:
        return read_table(path, columns)  # Spreadsheets save tab-delimited tables as .txt.
    except SelfcondError as error:
        raise type(error)(f"{error} ({PAIR_HINT})") from None


def _read_pair(pair: tuple[Path, Path], columns: Columns) -> Concept:
    warn_if_label_unused(pair[0], columns)
    return read_pair(*pair)


def _is_bundled(source: str) -> bool:
    """Return whether `source` is a bundled name. The user's own file or folder of concepts comes first."""
    if source not in bundled_names():
        return False
    return not (may_hold_concepts(Path(source)) if os.path.isdir(source) else os.path.lexists(source))


def _comma_pair(source: str) -> tuple[Path, Path]:
    """Split "POSITIVES,NEGATIVES" into its two paths, which may contain commas themselves."""
    splits = [(source[:i], source[i + 1 :].lstrip()) for i, char in enumerate(source) if char == ","]
    pairs = [(_path(left), _path(right)) for left, right in splits if left.strip() and right]
    for wanted in (all, any):  # If only one file exists, reading reports the other as missing.
        for pair in pairs:
            if wanted(os.path.exists(path) for path in pair):
                return pair
    raise SelfcondError(
        f"no concept {source!r}: there is no such file or folder; "
        f"check the path, or use a bundled concept ({', '.join(bundled_names())})"
    )


def _text(source: PathLike) -> str:
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise SelfcondError(
            f"{excerpt(source)} does not name a concept; give a path, or one of {', '.join(bundled_names())}"
        )
    return text


def _path(source: PathLike) -> Path:
    return Path(os.path.expanduser(_text(source)))  # A shell does not expand a ~ after a comma.
