"""Concepts, and the files they come in."""

from selfcond.concepts.bundled import bundled_names
from selfcond.concepts.columns import DEFAULT_COLUMNS, Columns
from selfcond.concepts.concept import Concept
from selfcond.concepts.sets import ConceptSet, list_concepts
from selfcond.concepts.sources import concept_sources, load_concept, read_concept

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
