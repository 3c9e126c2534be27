"""The options that make a Condition, and their rules. It needs no torch, so a mistake is refused at once."""

from dataclasses import dataclass

from selfcond.errors import SelfcondError, check_choice, check_number, check_whole

KINDS = ("top", "bottom", "random", "det0", "aura")
VALUES = ("on_mean", "on_p50", "on_p90", "off_mean")
POSITIONS = ("all", "reply", "prompt")
MAX_FORCED_TOKENS = 2**24


def check_positions(positions: str | None, forced_tokens: int | None, skip_first: bool) -> None:
    if positions is not None:
        check_choice("positions", positions, POSITIONS)
    if forced_tokens is not None:
        check_whole("forced_tokens", forced_tokens, 0, MAX_FORCED_TOKENS)
        if positions == "prompt":
            raise SelfcondError("positions `prompt` forces no new token; leave forced_tokens out")
    if not isinstance(skip_first, bool):
        raise SelfcondError(f"skip_first is {skip_first!r}; give true or false")


@dataclass(frozen=True)
class Recipe:
    """How to make a condition from a table of experts, or to adjust a saved one.

    Args:
        concept: the name of the table or saved condition, where it has to be looked up in a folder.
        kind: "top" steers to the concept; "det0" and "aura" suppress it; "bottom" and "random" are controls.
        k: how many units to force. None stands for the tuned k, and "aura" takes none.
        value: the column to force; by default "on_mean".
        strength: 0 is the plain model, and 1 is the full overwrite.
        positions: "all", "reply" or "prompt"; by default "reply" for a chat prompt and "all" for any other.
        seed: chooses the units of "random".
        forced_tokens: the number of new tokens to force; by default all.
        skip_first: leave a text's first token alone.

    Example:
        condition = experts.make(Recipe(k=30, strength=0.5))
    """

    concept: str = ""
    kind: str = "top"
    k: int | None = None
    value: str | None = None
    strength: float = 1.0
    positions: str | None = None
    seed: int = 0
    forced_tokens: int | None = None
    skip_first: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.concept, str):
            raise SelfcondError(f"concept is of type {type(self.concept).__name__}; give its name")
        check_choice("kind of condition", self.kind, KINDS)
        if self.k is not None:
            if self.kind == "aura":
                raise SelfcondError(
                    "aura takes no k, since it damps every unit that detects the concept better than "
                    "chance; leave k out"
                )
            check_whole("k", self.k, 0)
        if self.value is not None:
            check_choice("value", self.value, VALUES)
            if not self.forces_value:
                raise SelfcondError(f"{self.kind} suppresses units and forces no value; leave the value out")
        check_number("strength", self.strength)
        check_positions(self.positions, self.forced_tokens, self.skip_first)
        check_whole("seed", self.seed, 0 if self.kind == "random" else -(2**63))

    @property
    def lacks_k(self) -> bool:
        return self.k is None and self.kind != "aura"

    @property
    def forces_value(self) -> bool:
        return self.kind not in ("det0", "aura")

    @property
    def suppresses(self) -> bool:
        return not self.forces_value or self.value == "off_mean" or self.strength < 0

    @property
    def is_control(self) -> bool:
        return self.kind in ("bottom", "random")

    def check_for_saved(self, name: str) -> None:
        """Refuse the options that choose units and values, which a saved condition has fixed."""
        for option in ("k", "kind", "value"):
            if getattr(self, option) != getattr(Recipe, option):
                raise SelfcondError(
                    f"{name} is a saved condition, whose units and values are fixed; leave {option} out, "
                    "and give a strength to soften it"
                )


@dataclass(frozen=True)
class Setting:
    """The options for which a k was tuned: a recipe's kind, value, strength and positions, and chat mode."""

    recipe: Recipe = Recipe()
    chat: bool = False

    @property
    def key(self) -> str:
        """The key in `Experts.tuned`. It names the mode, and then each option that is not at its default."""
        changes = (f"{name}={value}" for name, value in self._changes.items())
        return ",".join(["chat" if self.chat else "completion", *changes])

    def untuned(self, concept: str, has_one_for_chat: bool = False) -> SelfcondError:
        """Return the error for a concept that has no tuned k for this setting."""
        if self.recipe.is_control:
            return SelfcondError(f"{self.recipe.kind} is a control and has no tuned k; give k (-k)")
        flags = [
            f"--{n.replace('_', '-')} {value}".removesuffix(" True") for n, value in self._changes.items()
        ]
        command = " ".join(["selfcond tune", *["--chat"] * self.chat, *flags])
        setting = " ".join(
            ["chat prompts" if self.chat else "plain prompts", *["with"] * bool(flags), *flags]
        )
        hint = ", only one for chat prompts (--chat)" * has_one_for_chat
        return SelfcondError(
            f"{concept} has no tuned k for {setting}{hint}; give k (-k), or first run `{command}` with the "
            "same model and experts"
        )

    @property
    def _changes(self) -> dict[str, object]:
        given = {
            "kind": (self.recipe.kind, "top"),
            "value": (self.recipe.value, "on_mean"),
            "strength": (float(self.recipe.strength), 1.0),
            "positions": (self.recipe.positions, "reply" if self.chat else "all"),
            "forced_tokens": (self.recipe.forced_tokens, None),
            "skip_first": (self.recipe.skip_first, False),
        }
        return {name: value for name, (value, default) in given.items() if value not in (None, default)}
