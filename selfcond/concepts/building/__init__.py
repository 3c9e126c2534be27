"""Building sets of concepts from corpora."""

from selfcond.concepts.building.classes import (
    abstract_concepts,
    read_class_columns,
    read_class_files,
    read_labels,
)
from selfcond.concepts.building.folder import write_concepts
from selfcond.concepts.building.keywords import keyword_concepts, read_sentences
from selfcond.concepts.building.running import build_classes, build_keywords, build_samples, build_senses
from selfcond.concepts.building.sampling import PLANS, Built, Plan
from selfcond.concepts.building.senses import homograph_concepts, read_tagged, sense_concepts

__all__ = [
    "PLANS",
    "Built",
    "Plan",
    "abstract_concepts",
    "build_classes",
    "build_keywords",
    "build_samples",
    "build_senses",
    "homograph_concepts",
    "keyword_concepts",
    "read_class_columns",
    "read_class_files",
    "read_labels",
    "read_sentences",
    "read_tagged",
    "sense_concepts",
    "write_concepts",
]
