"""Parsing the `condition` field of a request's JSON, and the errors that refuse a condition."""

from dataclasses import fields

from selfcond.conditions.recipe import Recipe
from selfcond.errors import SelfcondError

MAX_CONDITIONS = 16
FIELDS = tuple(field.name for field in fields(Recipe))


class ConditionError(SelfcondError):
    """A request's condition is refused. `where` names the field that is wrong, such as "condition.0.k"."""

    def __init__(self, message: str, where: str = "condition") -> None:
        super().__init__(message)
        self.where = where


class UnknownConcept(ConditionError):
    """The folder has no file of that name."""


class UnusableConcept(ConditionError):
    """The file is damaged, or was made on another model."""


class UnreadableFolder(ConditionError):
    """The folder or a file in it cannot be read now. This is a server error, not a bad request."""


def parse_condition(given: object) -> tuple[Recipe, ...]:
    """Return the recipes that the request wants forced together.

    Args:
        given: None, a name, an object with a `Recipe`'s fields, or a list of names and objects. A field
            that is null has its default.

    Example:
        catalog.condition(parse_condition(["football", {"concept": "rain", "k": 20}]), chat=False)
    """
    parts = [] if given is None else given if isinstance(given, list) else [given]
    if len(parts) > MAX_CONDITIONS:
        raise ConditionError(f"condition: give a list of at most {MAX_CONDITIONS} items")
    return tuple(_recipe(part, f"condition.{i}") for i, part in enumerate(parts))


def _recipe(part: object, where: str) -> Recipe:
    if isinstance(part, str):
        return Recipe(part)
    if not isinstance(part, dict):
        raise ConditionError(f"{where}: give a name or a JSON object", where)
    given = {name: value for name, value in part.items() if value is not None}
    if unknown := [name for name in given if name not in FIELDS]:
        raise ConditionError(f"{where}: {unknown[0]!r} is not a field; use {', '.join(FIELDS)}", where)
    if "concept" not in given:
        raise ConditionError(f"{where}.concept: give the name of a table or condition", f"{where}.concept")
    accepted = {}
    for name in filter(given.__contains__, FIELDS):  # Adding one field at a time shows which is wrong.
        accepted[name] = given[name]
        try:
            recipe = Recipe(**accepted)
        except SelfcondError as error:
            raise ConditionError(f"{where}.{name}: {error}", f"{where}.{name}") from None
    return recipe
