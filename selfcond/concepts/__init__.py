"""Concepts, and the files they come in."""

from selfcond.concepts.bundled import bundled_names
from selfcond.concepts.concept import Concept
from selfcond.concepts.sources import concept_sources, load_concept

__all__ = ["Concept", "bundled_names", "concept_sources", "load_concept"]
