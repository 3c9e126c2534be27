"""The route from an entry and a `Recipe` to a `Condition`, which the commands and both servers share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from selfcond.catalog.control_vectors import ResidualStream, recorded_condition
from selfcond.catalog.tuned import TunedK
from selfcond.conditions.condition import Condition, combine, read_condition
from selfcond.conditions.recipe import Recipe, Setting
from selfcond.errors import SelfcondError
from selfcond.experts.files import load_experts
from selfcond.experts.table import Experts
from selfcond.io.gguf_files import ControlVector, is_gguf, read_control_vector
from selfcond.io.reading import PathLike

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


def load_condition(path: PathLike, model: nn.Module | None = None, *, any_model: bool = False) -> Condition:
    """Read a condition that `Condition.save` wrote, or a control vector in llama.cpp's format.

    Args:
        path: Its Parquet or .gguf file.
        model: The model that it is for. Only a control vector that another program wrote needs it.
        any_model: Accept a file that was made on another model with the same layers.

    Example:
        football = load_condition("conditions/football.parquet")
        selfcond.generate(model, tokenizer, "Once upon a time", football)
    """
    saved = _read_either(Path(path).expanduser())
    if isinstance(saved, ControlVector):
        if not isinstance(model, nn.Module):
            raise SelfcondError(
                f"{path} is a control vector from another program, so it needs a model to be read; call "
                "load_condition(path, model)"
            )
        saved = ResidualStream(model).to_condition(saved, any_model)
    return saved.any_model() if any_model else saved


def _read_either(path: Path) -> Condition | ControlVector:
    if not is_gguf(path):
        return read_condition(path)
    vector = read_control_vector(path)
    return vector if vector.facts is None else recorded_condition(vector)


def load_saved(path: Path, is_condition: bool, any_model: bool = False) -> Saved | ControlVector:
    """Read a table or a saved condition. A condition that has no name takes its file's name.

    Another program's control vector becomes a condition only in `on_model`.
    """
    if not is_condition and is_gguf(path):
        raise SelfcondError(f"{path} is not a table of experts; pass a control vector as --condition")
    saved = _read_either(path) if is_condition else load_experts(path)
    if isinstance(saved, ControlVector):
        return saved
    if isinstance(saved, Condition) and not saved.name:
        saved = replace(saved, name=path.stem)
    return saved.any_model() if any_model else saved


def on_model(saved: Saved | ControlVector, model: nn.Module, any_model: bool = False) -> Saved:
    """Turn a control vector into a condition on this model's sites. Anything else is returned as it is."""
    return ResidualStream(model).to_condition(saved, any_model) if isinstance(saved, ControlVector) else saved


def needs_model(vector: ControlVector) -> SelfcondError:
    """Return the error for another program's control vector, where no model can be run to place it."""
    return SelfcondError(
        f"the control vector {vector.name} does not name the layers that it shifts, and the model cannot be "
        "run here to find them; convert it with `selfcond export --model MODEL --condition "
        f"{vector.name}.gguf --out NEW.gguf`"
    )


def check_prompt_kind(saved: object, name: str, recipe: Recipe, chat: bool, fix: str) -> None:
    """Refuse a condition for chat on a plain prompt, unless the recipe names the positions to force."""
    if (
        isinstance(saved, Condition)
        and not recipe.positions
        and (problem := saved.prompt_problem(chat, name))
    ):
        raise SelfcondError(f"{problem}; {fix}")


def check_fits(saved: Saved, check: Callable[[Condition], object]) -> None:
    """Refuse a table or condition that was made for another model, by that model's `check`."""
    check(saved if isinstance(saved, Condition) else saved.top(1))
