"""The concepts that a command was given. Among several, a bad one is reported and the rest go on."""

import sys
from argparse import ArgumentParser
from collections.abc import Callable, Sequence

from selfcond.concepts import Concept, concept_sources
from selfcond.concepts.sources import read_concept, warn_if_small
from selfcond.errors import SelfcondError


def add_concepts_argument(parser: ArgumentParser) -> None:
    parser.add_argument(
        "concepts", nargs="+", metavar="CONCEPT", help="a file, a folder of them or a bundled name"
    )


class ConceptSet:
    def __init__(self, given: Sequence[str]) -> None:
        self.sources = list(dict.fromkeys(source for text in given for source in concept_sources(text)))
        self._failures = 0

    def load(self, check: Callable[[Concept, str], None] | None = None) -> list[Concept]:
        """`check` sees each concept with its source, and may refuse it."""
        concepts: dict[str, Concept] = {}  # by name, in one case: some file systems see no other difference
        for source in self.sources:
            try:
                concept = read_concept(source)
                if concept.name.casefold() in concepts:
                    raise SelfcondError(f"another concept is also named {concept.name}; rename one")
                if check:
                    check(concept, source)
                concepts[concept.name.casefold()] = concept
            except SelfcondError as error:
                self._fail(source, error)
        if not concepts:
            raise SelfcondError("none of the concepts could be read; mend the faults above")
        warn_if_small(list(concepts.values()))
        return list(concepts.values())

    def skip(self, concept: Concept, error: SelfcondError) -> None:
        self._fail(concept.name, error)

    def finish(self, the_rest: str) -> None:
        """End with an error if any concept failed."""
        if self._failures:
            raise SelfcondError(
                f"{self._failures} of {len(self.sources)} concepts failed, as said above; {the_rest}"
            )

    def _fail(self, what: str, error: SelfcondError) -> None:
        if len(self.sources) == 1:
            raise error
        self._failures += 1
        print(f"selfcond: error: skipping {what}: {error}", file=sys.stderr)
