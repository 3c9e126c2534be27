"""Many concepts at once. A bad one is reported, and the rest go on."""

import os
from collections.abc import Callable, Iterable

from selfcond.concepts.bundled import bundled_names
from selfcond.concepts.columns import DEFAULT_COLUMNS, Columns
from selfcond.concepts.concept import Concept
from selfcond.concepts.sources import concept_sources, read_concept, warn_if_small
from selfcond.errors import SelfcondError
from selfcond.io.reading import PathLike

OnSkip = Callable[[str, SelfcondError], None]  # the concept's source or name, and what is wrong with it


class ConceptSet:
    """The concepts that some files, folders and bundled names stand for. None is read before `load`.

    Args:
        given: one source or several, each as for `load_concept`, or a folder of concepts.
        columns: where the tables among them keep their sentences and labels.
        on_error: hears of each concept that fails while the rest go on. Without it, or if there is only one
            concept, the error is raised.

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
        """Those that can be read, under distinct names. `check` may refuse each, given it and its source."""
        names: set[str] = set()  # in one case: some file systems see no other difference

        def admit(concept: Concept, source: str) -> None:
            if concept.name.casefold() in names:
                raise SelfcondError(f"another concept is also named {concept.name}; rename one")
            if check:
                check(concept, source)
            names.add(concept.name.casefold())

        concepts = self.read(admit)
        if not concepts:
            raise SelfcondError("none of the concepts could be read; mend the faults above")
        warn_if_small(concepts)
        return concepts

    def read(self, check: Callable[[Concept, str], None] | None = None) -> list[Concept]:
        """`load`, whatever their names, sizes and number."""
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
        """Count a concept that failed in later work. This suits `on_error` of `find_all_experts`."""
        self._fail(concept.name, error)

    def finish(self, the_rest: str) -> None:
        """End with an error if any concept failed. `the_rest` says what became of the others."""
        if self.failures:
            raise SelfcondError(
                f"{self.failures} of {len(self.sources)} concepts failed, as said above; {the_rest}"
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
    """The concepts in some files and folders, or by default the bundled ones. Arguments are `ConceptSet`'s.

    Example:
        >>> [concept.name for concept in list_concepts()]
        ['football', 'man', 'woman']
    """
    return ConceptSet(given or bundled_names(), columns, on_error).read()
