"""Concepts, and the files they come in."""

from selfcond.concepts.bundled import bundled_names
from selfcond.concepts.concept import Concept
from selfcond.concepts.sources import ConceptSet, concept_sources, list_concepts, load_concept, read_concept
from selfcond.concepts.tables import DEFAULT_COLUMNS, Columns

__all__ = [
    "DEFAULT_COLUMNS",
    "Columns",
    "Concept",
    "ConceptSet",
    "bundled_names",
    "concept_sources",
    "list_concepts",
    "load_concept",
    "read_concept",
]
