"""A condition: z <- scale * z + shift on some units. Overwriting, blending and suppression are all one."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from selfcond.conditions.extent import Extent
from selfcond.conditions.recipe import check_positions
from selfcond.errors import SelfcondError, check_number
from selfcond.io.parquet import read_parquet, write_parquet
from selfcond.model.identity import Identity

VERSION = 2  # a file says 1 unless it holds positions `prompt` or one of ADDED_FACTS
ADDED_FACTS = {"forced_tokens": None, "skip_first": False, "measures": None}  # with what their absence means
ENDLESS = 2**31 - 1  # the end of a range of positions that has none


def number_layers(layers: Any) -> tuple[list[str], np.ndarray]:
    """The distinct names in the order of first use, and each item's index among them."""
    encoded = pc.dictionary_encode(pa.chunked_array([layers]).cast(pa.string()).combine_chunks())
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


@dataclass(frozen=True, eq=False, repr=False)
class Condition:
    """z <- scale * z + shift on some units of a model. A scale of 0 is a true overwrite.

    Make one from a table, as with `experts.top(k)`, or with `from_entries` or `load_condition`. Its entries
    are grouped by layer, with units ascending and unique in each.

    Example:
        condition = experts.top(50).with_strength(0.5).with_positions("reply")
        condition.save("football-50.parquet")
    """

    layers: tuple[str, ...]
    offsets: np.ndarray  # [layers + 1]: layer i owns entries offsets[i]:offsets[i + 1]
    units: np.ndarray  # int32 [entries]
    scale: np.ndarray  # float32 [entries]
    shift: np.ndarray  # float32 [entries]
    name: str = ""
    identity: Identity | None = None
    positions: str | None = None  # None: "reply" for a chat prompt, "all" for any other
    extents: tuple[Extent, ...] = ()  # of the tables that it comes from, where they name no model
    forced_tokens: int | None = None  # how many of the new tokens; None is all
    skip_first: bool = False  # whether a text's first token is left alone
    measures: Mapping[str, Any] | None = None  # what `steer` measured; any change to the condition drops them

    @classmethod
    def from_entries(cls, layers: Any, units: Any, scale: Any, shift: Any, **facts: Any) -> "Condition":
        """Build one from four sequences with an item per unit, in any order.

        Args:
            layers: Each unit's site, by its module path.
            units: Its index in that site's output.
            scale: What its output is multiplied by.
            shift: What is then added.
            facts: `name`, `positions`, `forced_tokens` and `skip_first`, if any.

        Example:
            condition = Condition.from_entries(["transformer.h.3.mlp.c_fc"], [17], [0.0], [2.5])
        """
        try:
            names, site = number_layers(layers)
            units = pa.array(np.asarray(units)).cast(pa.int32()).to_numpy()
            with np.errstate(over="ignore"):
                scale, shift = (np.asarray(values, np.float32) for values in (scale, shift))
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise SelfcondError(f"a condition needs layer names, whole units and numbers: {error}") from error
        if not site.shape == units.shape == scale.shape == shift.shape:
            raise SelfcondError(
                "a condition needs as many layers, units, scales and shifts; give one of each"
            )
        return cls.from_numbered(names, site, units, scale, shift, **facts)

    @classmethod
    def from_numbered(
        cls,
        names: Sequence[str],
        site: np.ndarray,
        units: np.ndarray,
        scale: np.ndarray,
        shift: np.ndarray,
        **facts: Any,
    ) -> "Condition":
        """`from_entries` for arrays of the fields' types, where entry i lies in the layer names[site[i]]."""
        if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
            raise SelfcondError("a condition's scales and shifts must be finite; lower its strength")
        keys = site.astype(np.int64) << 32 | units
        order = np.argsort(keys)
        if (units < 0).any() or (np.diff(keys[order]) == 0).any():
            raise SelfcondError("a condition lists a unit twice, or a negative one; list each once")
        counts = np.bincount(site)
        used = np.flatnonzero(counts)
        layers, offsets = tuple(names[i] for i in used.tolist()), np.append(0, counts[used].cumsum())
        return cls(layers, offsets, units[order], scale[order], shift[order], **facts)

    def __post_init__(self) -> None:
        check_positions(self.positions, self.forced_tokens, self.skip_first)

    def __len__(self) -> int:
        return len(self.units)

    def __bool__(self) -> bool:
        return True  # with no units it is still a condition, not None

    def __add__(self, other: "Condition") -> "Condition":
        """Both at once. A shared unit gets the sum of their changes, where `combine` takes the mean."""
        return _join([self, other], "sum") if isinstance(other, Condition) else NotImplemented

    def __repr__(self) -> str:
        return f"Condition({self.name!r}, {len(self):,} units in {len(self.layers)} sites)"

    @property
    def table(self) -> pa.Table:
        """layer, unit, scale, shift."""
        site = np.repeat(np.arange(len(self.layers)), np.diff(self.offsets))
        layer = pa.array(self.layers, pa.string()).take(site)
        return pa.table({"layer": layer, "unit": self.units, "scale": self.scale, "shift": self.shift})

    def by_site(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield (layer, units, scale, shift)."""
        for layer, begin, end in zip(self.layers, self.offsets, self.offsets[1:], strict=False):
            yield layer, self.units[begin:end], self.scale[begin:end], self.shift[begin:end]

    def forced(self, prompt_length: int, chat: bool = False) -> range:
        """The positions that are forced in a text whose first `prompt_length` tokens are the prompt.

        Position 0 is the first token that is not padding. A range with no end stops at `ENDLESS`.
        """
        positions = self.positions or ("reply" if chat else "all")
        new = 0 if positions == "prompt" else self.forced_tokens
        start = max(prompt_length - 1 if positions == "reply" else 0, int(self.skip_first))
        return range(start, ENDLESS if new is None else prompt_length + new)

    @property
    def is_everywhere(self) -> bool:
        """Whether it forces every position of a text that is no chat, as folded weights do."""
        return self.forced(2) == range(ENDLESS)

    def with_strength(self, strength: float) -> "Condition":
        """Go this share of the way from the plain output to the forced one: 0 is the plain model."""
        check_number("strength", strength)
        if strength == 1:
            return self
        table = self.table if strength else self.table.slice(0, 0)
        scale, shift = (table[name].to_numpy().astype(np.float64) for name in ("scale", "shift"))
        scale, shift = 1 + strength * (scale - 1), strength * shift
        return Condition.from_entries(table["layer"], table["unit"], scale, shift, **self._facts)

    def with_positions(
        self, positions: str | None, *, forced_tokens: int | None = None, skip_first: bool = False
    ) -> "Condition":
        """The same units and values at other positions. All three arguments replace the condition's own.

        Args:
            positions: "all" tokens, the "reply" (the last prompt token onward), or the "prompt" alone.
            forced_tokens: force only so many of the new tokens.
            skip_first: leave a text's first token alone.

        Example:
            condition = experts.top(50).with_positions("all", forced_tokens=8)
        """
        if (positions, forced_tokens, skip_first) == (self.positions, self.forced_tokens, self.skip_first):
            return self
        return replace(
            self, positions=positions, forced_tokens=forced_tokens, skip_first=skip_first, measures=None
        )

    def any_model(self) -> "Condition":
        """The same condition for any model with the same layers, such as a fine-tune."""
        return replace(self, identity=self.identity and replace(self.identity, signs=""))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Parquet file."""
        facts = self._facts | {"identity": self.identity and asdict(self.identity)}
        if facts.pop("extents"):
            facts["extents"] = [asdict(extent) for extent in self.extents]
        facts["measures"] = self.measures
        facts = {name: fact for name, fact in facts.items() if (name, fact) not in ADDED_FACTS.items()}
        version = VERSION if self.positions == "prompt" or facts.keys() & ADDED_FACTS else 1
        write_parquet(Path(path).expanduser(), self.table, "condition", version, facts)

    @property
    def _facts(self) -> dict[str, Any]:
        names = "name", "identity", "positions", "extents", "forced_tokens", "skip_first"
        return {name: getattr(self, name) for name in names}


Conditions = Condition | Sequence[Condition | None] | None  # for every row, or one for each


def load_condition(path: str | os.PathLike[str]) -> Condition:
    """Read a condition that `Condition.save` wrote.

    Args:
        path: Its Parquet file.

    Example:
        selfcond.generate(model, tokenizer, "Once upon a time", load_condition("football-50.parquet"))
    """
    table, facts = read_parquet(Path(path).expanduser(), "condition", VERSION)
    try:
        assert facts is not None
        facts["identity"] = facts["identity"] and Identity(**facts["identity"])
        facts["extents"] = tuple(
            Extent(tuple((str(n), int(rows), int(end)) for n, rows, end in e["layers"]), bool(e["needs_all"]))
            for e in facts.get("extents", ())
        )
        return Condition.from_entries(*(table[name] for name in ("layer", "unit", "scale", "shift")), **facts)
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        raise SelfcondError(f"{path} is not a condition; give a file written by Condition.save") from error


def combine(*conditions: Condition) -> Condition:
    """Force several conditions at once. A unit that they share gets the mean of what each would make it.

    Args:
        conditions: For one model, with the same `positions` where they name any, and the same
            `forced_tokens`. If one leaves the first token alone, the result does.

    Example:
        selfcond.generate(model, tokenizer, "Once upon a time", combine(football.top(30), woman.top(30)))
    """
    if not conditions or not all(isinstance(condition, Condition) for condition in conditions):
        raise SelfcondError("combine takes one or more conditions, each as an argument of its own")
    return _join(conditions, "mean")


def _join(conditions: Sequence[Condition], way: str) -> Condition:
    positions = {condition.positions for condition in conditions} - {None}
    if len(positions) > 1:
        one, other, *_ = sorted(map(str, positions))
        raise SelfcondError(
            f"conditions for `{one}` and for `{other}` cannot be combined; give them the same"
        )
    if len({condition.forced_tokens for condition in conditions}) > 1:
        raise SelfcondError("conditions with different forced_tokens cannot be combined; give them the same")
    known = [condition for condition in conditions if condition.identity is not None]
    strictest = max((c.identity for c in known if c.identity), key=lambda i: len(i.signs), default=None)
    for condition in known:
        assert condition.identity and strictest
        condition.identity.check(strictest, f"the condition {condition.name}")
    entries = pa.concat_tables([condition.table for condition in conditions])
    joined = entries.group_by(["layer", "unit"], use_threads=False).aggregate(
        [("scale", way), ("shift", way), ("scale", "count")]
    )
    names = [condition.name for condition in conditions]
    scale = joined[f"scale_{way}"].to_numpy()
    if way == "sum":
        scale, names = scale - (joined["scale_count"].to_numpy() - 1), list(dict.fromkeys(names))
    return Condition.from_entries(
        *(joined["layer"], joined["unit"], scale, joined[f"shift_{way}"]),
        name="+".join(names),
        identity=strictest,
        positions=positions.pop() if positions else None,
        forced_tokens=conditions[0].forced_tokens,
        skip_first=any(condition.skip_first for condition in conditions),
        extents=tuple(dict.fromkeys(extent for condition in conditions for extent in condition.extents)),
    )


def per_row(conditions: Conditions) -> list[Condition | None] | None:
    """The conditions as a list, or None where a single one serves every row."""
    single = conditions is None or isinstance(conditions, Condition)
    if single:
        return None
    rows = list(conditions) if isinstance(conditions, list | tuple) else [conditions]
    for row in rows:
        if row is not None and not isinstance(row, Condition):
            raise SelfcondError(
                f"expected a Condition, not {type(row).__name__}; make one with experts.top(k)"
            )
    return rows  # type: ignore[return-value]
