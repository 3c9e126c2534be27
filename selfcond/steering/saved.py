"""A table of experts and a saved condition, wherever either will do."""

from dataclasses import replace
from pathlib import Path

from selfcond.conditions.condition import Condition, combine, load_condition
from selfcond.conditions.recipe import Recipe
from selfcond.experts.files import load_experts
from selfcond.experts.table import Experts

Saved = Experts | Condition


def load_saved(path: Path, is_condition: bool, any_model: bool = False) -> Saved:
    saved = load_condition(path) if is_condition else load_experts(path)
    if isinstance(saved, Condition) and not saved.name:
        saved = replace(saved, name=path.stem)
    return saved.any_model() if any_model else saved


def follow(recipe: Recipe, saved: Saved) -> Condition:
    """What the recipe makes of a table, or of a condition: its strength multiplies the saved one."""
    if isinstance(saved, Experts):
        return saved.make(recipe)
    recipe.check_for_saved(saved.name)
    if not (recipe.positions or recipe.skip_first) and recipe.forced_tokens is None:
        return saved.with_strength(recipe.strength)
    if saved.parts:  # each part keeps whatever the recipe does not replace
        return replace(
            combine(*(follow(recipe, part) for part in saved.parts)), name=saved.name, identity=saved.identity
        )
    own = recipe if recipe.positions else saved  # positions that are given replace the saved limits too
    placed = saved.with_positions(
        own.positions,
        forced_tokens=own.forced_tokens if recipe.forced_tokens is None else recipe.forced_tokens,
        skip_first=own.skip_first or recipe.skip_first,
    )
    return placed.with_strength(recipe.strength)
