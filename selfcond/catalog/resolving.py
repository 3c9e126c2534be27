"""The route from an entry and a `Recipe` to a `Condition`, which the commands and both servers share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from selfcond.catalog.tuned import TunedK
from selfcond.conditions.condition import Condition, combine, load_condition
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.experts.files import load_experts
from selfcond.experts.table import Experts

Saved = Experts | Condition


@dataclass(frozen=True, eq=False)
class Entry:
    """A table, a saved condition or a concept, with what is known about it before it is loaded."""

    name: str
    load: Callable[[], Saved]  # This may be slow: it reads a file or finds a concept's experts.
    tuned: TunedK | None = None  # A saved condition has none.
    units: int | None = None  # For a concept, this is the number of units that will be ranked.

    def check_k(self, k: int) -> None:
        """Refuse a k that is too large, before the work of finding a concept's experts."""
        if self.units is not None and k > self.units:
            raise SelfcondError(f"k is {k:,}, but the model has {self.units:,} units; give a smaller k")

    def with_k(self, recipe: Recipe, settings: Sequence[Setting]) -> Recipe:
        """Check the recipe, and fill in a missing k from the first of the settings that was tuned."""
        if self.tuned is None:
            recipe.check_for_saved(self.name)
        elif recipe.lacks_k:
            recipe = replace(recipe, k=self.tuned.get(*settings))
        self.check_k(recipe.k or 0)
        return recipe


Part = tuple[Entry, Recipe]


def build(parts: tuple[Part, ...]) -> Condition:
    """Load each entry, apply its recipe, and combine the results."""
    made = [apply_recipe(recipe, entry.load()) for entry, recipe in parts]
    return made[0] if len(made) == 1 else combine(*made)


def resolve(
    groups: Iterable[Iterable[Part]],
    chat: bool,
    preferred: Sequence[Setting] = (),
    build: Callable[[tuple[Part, ...]], Condition] = build,
) -> list[Condition]:
    """Return a condition for each group of parts. Every k is looked up before any entry is loaded.

    Args:
        groups: The parts of one group are forced together.
        chat: Whether a missing k is the one that was tuned for chat.
        preferred: Settings whose tuned k comes before that of the recipe's own setting.
        build: A server passes a cached version of `build`.
    """
    complete = [
        tuple((entry, entry.with_k(recipe, [*preferred, Setting(recipe, chat)])) for entry, recipe in parts)
        for parts in groups
    ]
    return [build(parts) for parts in complete]


def apply_recipe(recipe: Recipe, saved: Saved) -> Condition:
    """Make a condition from a table, or adjust a saved one, whose strength is then multiplied."""
    if isinstance(saved, Experts):
        return saved.make(recipe)
    recipe.check_for_saved(saved.name)
    if not (recipe.positions or recipe.skip_first) and recipe.forced_tokens is None:
        return saved.with_strength(recipe.strength)
    if saved.parts:  # Each part keeps whatever the recipe does not replace.
        combined = combine(*(apply_recipe(recipe, part) for part in saved.parts))
        return replace(combined, name=saved.name, identity=saved.identity)
    own = recipe if recipe.positions else saved  # New positions replace the saved token limits too.
    placed = saved.with_positions(
        own.positions,
        forced_tokens=own.forced_tokens if recipe.forced_tokens is None else recipe.forced_tokens,
        skip_first=own.skip_first or recipe.skip_first,
    )
    return placed.with_strength(recipe.strength)


def load_saved(path: Path, is_condition: bool, any_model: bool = False) -> Saved:
    """Read a table or a saved condition. A condition that has no name takes its file's name."""
    saved = load_condition(path) if is_condition else load_experts(path)
    if isinstance(saved, Condition) and not saved.name:
        saved = replace(saved, name=path.stem)
    return saved.any_model() if any_model else saved


def check_fits(saved: Saved, check: Callable[[Condition], object]) -> None:
    """Refuse a table or condition that was made for another model, by that model's `check`."""
    check(saved if isinstance(saved, Condition) else saved.top(1))
