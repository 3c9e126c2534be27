"""Concepts that ship with selfcond: model-written, model-labelled, and sharing one pool of negatives."""

from importlib.resources import files

from selfcond.concepts.concept import Concept

SOURCE = "selfcond: model-written and model-labelled"


def bundled_names() -> list[str]:
    """The names that `load_concept` takes in place of a path."""
    return ["football", "man", "woman"]


def load_bundled(name: str) -> Concept:
    return Concept(name, _sentences(name), _sentences("negatives"), group="sense", source=SOURCE)


def _sentences(stem: str) -> tuple[str, ...]:
    lines = files(__name__).joinpath(f"{stem}.txt").read_text(encoding="utf-8").splitlines()
    return tuple(line for line in lines if not line.startswith("#"))
