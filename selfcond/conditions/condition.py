"""A condition, z <- scale * z + shift on some units, which covers overwriting, blending and suppression."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from selfcond.conditions.extent import Extent
from selfcond.conditions.recipe import check_positions
from selfcond.errors import SelfcondError, check_number
from selfcond.io.outputs import read_parquet, write_parquet
from selfcond.model.identity import Identity

VERSION = 5  # A file states the oldest version that can hold it.
# These fields were added after version 1. Each has its default and the version that added it.
ADDED_FACTS: dict[str, tuple[Any, int]] = {
    "forced_tokens": (None, 2),
    "skip_first": (False, 2),
    "measures": (None, 2),
    "is_additive": (False, 3),
    "parts": ([], 3),
    "from_chat": (False, 5),
}
PART_FACTS = ("positions", "forced_tokens", "is_additive")  # The parts of a condition may differ in these.
ENDLESS = 2**31 - 1  # A range of positions that never ends stops here.


def number_layers(layers: Any) -> tuple[list[str], np.ndarray]:
    """Return the distinct layer names in the order of first use, and each item's index among them."""
    # Given a chunked array, `chunked_array` would make a Python object of each item.
    column = layers if isinstance(layers, pa.ChunkedArray) else pa.chunked_array([layers])
    encoded = pc.dictionary_encode(column.cast(pa.string()).combine_chunks())
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


class Stage(NamedTuple):
    """A range of positions, and the entries that are forced throughout it."""

    span: range
    condition: "Condition"


@dataclass(frozen=True, eq=False, repr=False)
class Condition:
    """z <- scale * z + shift on some units of a model. A scale of 0 is a true overwrite.

    Make one from a table, as with `experts.top(k)`, or with `from_entries` or `load_condition`. Its entries
    are grouped by layer, with units ascending and unique in each.

    Example:
        condition = experts.top(50).with_strength(0.5).with_positions("reply")
        condition.save("conditions/football.parquet")
    """

    layers: tuple[str, ...]
    offsets: np.ndarray  # [layers + 1]: layer i owns entries offsets[i]:offsets[i + 1]
    units: np.ndarray  # int32 [entries]
    scale: np.ndarray  # float32 [entries]
    shift: np.ndarray  # float32 [entries]
    name: str = ""
    identity: Identity | None = None
    positions: str | None = None  # None means "reply" for a chat prompt and "all" for any other.
    extents: tuple[Extent, ...] = ()  # They describe its source tables, if those name no model.
    forced_tokens: int | None = None  # The number of new tokens that are forced. None means all.
    skip_first: bool = False  # Whether a text's first token is left alone.
    measures: Mapping[str, Any] | None = None  # What `steer` measured. Any change to the condition drops it.
    is_additive: bool = False  # It is set for transport, which `combine` adds although its scales are not 1.
    from_chat: bool = False  # It was made from a condition that `steer` measured on chat replies.
    # A combination keeps the conditions that it was made of, unless the entries above say all that they do.
    # Its entries are those of all members together, and its positions cover those of every member.
    members: tuple["Condition", ...] = ()

    @classmethod
    def from_entries(cls, layers: Any, units: Any, scale: Any, shift: Any, **facts: Any) -> "Condition":
        """Build one from four sequences with an item per unit, in any order.

        Args:
            layers: Each unit's site, by its module path.
            units: Each unit's index in that site's output.
            scale: The factor by which each unit's output is multiplied.
            shift: The value that is then added to each unit's output.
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
            raise SelfcondError(
                "a condition needs layer names, whole numbers as units, and numbers as scales and shifts: "
                f"{error}"
            ) from error
        if not site.shape == units.shape == scale.shape == shift.shape:
            raise SelfcondError(
                "a condition needs as many layers as units, scales and shifts; give four lists of one length"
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
        """Like `from_entries`, for arrays of the right dtypes. Entry i lies in the layer names[site[i]]."""
        _check_finite(scale, shift)
        keys = site.astype(np.int64) << 32 | units
        order = np.argsort(keys)
        if (units < 0).any() or (np.diff(keys[order]) == 0).any():
            raise SelfcondError("a condition lists a unit twice, or a negative unit; list each unit once")
        counts = np.bincount(site)
        used = np.flatnonzero(counts)
        layers, offsets = tuple(names[i] for i in used.tolist()), np.append(0, counts[used].cumsum())
        return cls(layers, offsets, units[order], scale[order], shift[order], **facts)

    def __post_init__(self) -> None:
        check_positions(self.positions, self.forced_tokens, self.skip_first)

    def __len__(self) -> int:
        return len(self.units)

    def __bool__(self) -> bool:
        return True  # A condition with no units must not be mistaken for None.

    def __add__(self, other: "Condition") -> "Condition":
        """Apply both conditions. A shared unit gets the sum of their changes, even if both overwrite it."""
        if not isinstance(other, Condition):
            return NotImplemented
        members = _placed_members([self, other])
        if _differ_in_positions(members):
            raise SelfcondError("conditions for different positions cannot be added; use selfcond.combine")
        facts = _shared_facts([self, other]) | {"name": "+".join(dict.fromkeys([self.name, other.name]))}
        # The added shifts stay apart from the overwrites, so that a later `combine` does not average them.
        rest = [replace(member, shift=np.where(member._adds, 0, member.shift)) for member in members]
        shifts = [
            replace(
                member, scale=np.ones_like(member.scale), shift=member.shift - own.shift, is_additive=False
            )
            for member, own in zip(members, rest, strict=True)
            if member._adds.any()
        ]
        count = len(self.members) or 1
        summed = _join([_join(rest[:count], facts), _join(rest[count:], facts)], facts, average=False)
        return _join([summed, *shifts], facts)

    def __repr__(self) -> str:
        return f"Condition({self.name!r}, {len(self):,} units in {len(self.layers)} sites)"

    @property
    def table(self) -> pa.Table:
        """The entries, as a table with the columns layer, unit, scale and shift."""
        site = np.repeat(np.arange(len(self.layers)), np.diff(self.offsets))
        layer = pa.array(self.layers, pa.string()).take(site)
        return pa.table({"layer": layer, "unit": self.units, "scale": self.scale, "shift": self.shift})

    @cached_property
    def parts(self) -> tuple["Condition", ...]:
        """A combination's members, if they force different positions. `stages` says what acts where."""
        return self.members if _differ_in_positions(self.members) else ()

    @property
    def _adds(self) -> np.ndarray:
        """For each entry, whether `combine` adds it in full. The other entries are overwrites."""
        return (self.scale == 1) | self.is_additive

    def by_site(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """Yield (layer, units, scale, shift)."""
        for layer, begin, end in zip(self.layers, self.offsets, self.offsets[1:], strict=False):
            yield layer, self.units[begin:end], self.scale[begin:end], self.shift[begin:end]

    def forced(self, prompt_length: int, chat: bool = False) -> range:
        """Return the positions that are forced in a text whose first `prompt_length` tokens are the prompt.

        Position 0 is the first token that is not padding. A range with no end stops at `ENDLESS`.
        """
        positions = self.positions or ("reply" if chat else "all")
        new = 0 if positions == "prompt" else self.forced_tokens
        start = max(prompt_length - 1 if positions == "reply" else 0, int(self.skip_first))
        return range(start, ENDLESS if new is None else prompt_length + new)

    def stages(self, prompt_length: int, chat: bool = False) -> list[Stage]:
        """Split the forced positions into stages wherever a part starts or ends. The stages leave no gap."""
        if not self.parts:
            return [Stage(span, self)] if (span := self.forced(prompt_length, chat)) else []
        spans = [part.forced(prompt_length, chat) for part in self.parts]
        stages = []
        for start, stop in pairwise(
            sorted({end for span in spans if span for end in (span.start, span.stop)})
        ):
            active = tuple(number for number, span in enumerate(spans) if start in span)
            if active not in self._stages:
                joined = _join([self.parts[number] for number in active], _shared_facts([self]))
                self._stages.setdefault(active, joined.with_positions("all"))
            stages.append(Stage(range(start, stop), self._stages[active]))
        return stages

    @cached_property
    def _stages(self) -> dict[tuple[int, ...], "Condition"]:
        """The stages' conditions, by the numbers of their parts. Rows with the same object share a slot."""
        return {}

    @property
    def is_for_chat(self) -> bool:
        """Whether `steer` measured it, or a condition that it came from, on a chat model's replies."""
        return self.from_chat or bool(self.measures and self.measures.get("chat"))

    def prompt_problem(self, chat: bool, name: str = "") -> str | None:
        """Say why it does not suit this kind of prompt, or return None. `name` replaces its own name."""
        if chat or not self.is_for_chat:
            return None
        return (
            f"the condition {name or self.name} was measured on chat replies, and a chat model often writes "
            "nothing after a plain prompt"
        )

    @property
    def has_detector(self) -> bool:
        """Whether it carries the probe or the experts that judged its texts, which `score` can use."""
        return bool(self.measures and (self.measures.get("probe") or self.measures.get("readers")))

    @property
    def is_everywhere(self) -> bool:
        """Whether it forces every position of a text that is not a chat, as folded weights do."""
        return all(part.forced(2) == range(ENDLESS) for part in self.parts or [self])

    def with_strength(self, strength: float) -> "Condition":
        """Interpolate between the plain output, at strength 0, and the forced output, at strength 1.

        In a combination, the strength applies to each of the conditions that were combined.
        """
        check_number("strength", strength)
        if strength == 1:
            return self
        if not strength:
            return Condition.from_entries([], [], [], [], **self._facts)
        if self.members:
            return _join([member.with_strength(strength) for member in self.members], _shared_facts([self]))
        with np.errstate(over="ignore"):
            scale = (1 + strength * (self.scale.astype(np.float64) - 1)).astype(np.float32)
            shift = (strength * self.shift.astype(np.float64)).astype(np.float32)
        _check_finite(scale, shift)
        return replace(self, scale=scale, shift=shift, measures=None, from_chat=self.is_for_chat)

    def with_positions(
        self, positions: str | None, *, forced_tokens: int | None = None, skip_first: bool = False
    ) -> "Condition":
        """Return the condition for other positions. All three arguments replace the condition's own.

        Args:
            positions: "all" tokens, the "reply" (the last prompt token onward), or the "prompt" alone.
            forced_tokens: the number of new tokens to force; by default all.
            skip_first: leave a text's first token alone.

        Example:
            condition = experts.top(50).with_positions("all", forced_tokens=8)
        """
        own = self.positions, self.forced_tokens, self.skip_first
        if (positions, forced_tokens, skip_first) == own and not self.parts:
            return self
        limits: dict[str, Any] = {"forced_tokens": forced_tokens, "skip_first": skip_first}
        placed = {"positions": positions, **limits, "measures": None}
        # A caller who names "all" or "prompt" has chosen to force the prompt, and needs no hint about chat.
        placed["from_chat"] = self.is_for_chat and positions in (None, "reply")
        if self.members:
            return _join(
                [replace(member, **placed) for member in self.members], _shared_facts([self]) | placed
            )
        return replace(self, **placed)

    def any_model(self) -> "Condition":
        """Return the same condition for any model with the same layers, such as a fine-tune."""
        return replace(self, identity=self.identity and replace(self.identity, signs=""))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Parquet file."""
        if Path(path).suffix.lower() == ".gguf":
            raise SelfcondError(f"save writes Parquet; write {path} with selfcond.export_control_vector")
        facts = self._facts | {"identity": self.identity and asdict(self.identity)}
        if facts.pop("extents"):
            facts["extents"] = [asdict(extent) for extent in self.extents]
        facts["measures"], facts["from_chat"] = self.measures, self.from_chat
        facts["parts"] = [
            {"rows": len(part)} | {name: getattr(part, name) for name in PART_FACTS} for part in self.members
        ]
        version = 4 if "probe" in (self.measures or {}) else 2 if self.positions == "prompt" else 1
        for name, (absent, since) in ADDED_FACTS.items():
            if facts[name] == absent:
                del facts[name]
            else:
                version = max(version, since)
        table = pa.concat_tables([member.table for member in self.members or [self]])
        write_parquet(Path(path).expanduser(), table, "condition", version, facts)

    @property
    def _facts(self) -> dict[str, Any]:
        names = "name", "identity", "extents", "skip_first", *PART_FACTS
        return {name: getattr(self, name) for name in names}


Conditions = Condition | Sequence[Condition | None] | None  # One for all rows, or one for each row.


def read_condition(path: str | os.PathLike[str]) -> Condition:
    """Read the Parquet file that `Condition.save` wrote. `load_condition` reads control vectors too."""
    table, facts = read_parquet(Path(path).expanduser(), "condition", VERSION)
    try:
        assert facts is not None
        facts["identity"] = facts["identity"] and Identity(**facts["identity"])
        facts["extents"] = tuple(
            Extent(tuple((str(n), int(rows), int(end)) for n, rows, end in e["layers"]), bool(e["needs_all"]))
            for e in facts.get("extents", ())
        )
        table = table.select(["layer", "unit", "scale", "shift"])
        parts, first = [], 0
        for own in facts.pop("parts", ()):
            rows = table.slice(first, own.pop("rows"))
            parts.append(Condition.from_entries(*rows.columns, **facts | own))
            first += len(rows)
        condition = _join(parts, facts) if parts else Condition.from_entries(*table.columns, **facts)
        # In version 2, `steer` recorded these two facts in the measures alone.
        if condition.measures and condition.is_for_chat and condition.positions is None:
            condition = replace(condition, positions="reply")
        if str((condition.measures or {}).get("way")).startswith("transport"):
            condition = replace(condition, is_additive=True)
        return condition
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise SelfcondError(f"{path} is not a condition; give a file written by Condition.save") from error


def combine(*conditions: Condition) -> Condition:
    """Force several conditions at once, each at its own positions.

    Where several overwrite one unit, fully or in part, it gets the mean of what each would make it. Shifts
    and transport are then added to that in full. A result can be combined again, even after it was saved:
    `combine(combine(a, b), c)` equals `combine(a, b, c)`.

    Args:
        conditions: They must be for one model. If all that name `positions` agree, the others follow them.
            If one leaves the first token alone, the result does.

    Example:
        selfcond.generate(model, tokenizer, "Once upon a time", combine(football.top(30), woman.top(30)))
    """
    if not conditions or not all(isinstance(condition, Condition) for condition in conditions):
        raise SelfcondError("combine takes one or more conditions, each as an argument of its own")
    return _join(_placed_members(conditions), _shared_facts(conditions))


def _shared_facts(conditions: Sequence[Condition]) -> dict[str, Any]:
    """Return these conditions' joint fields, except `PART_FACTS`. They must all be for one model."""
    known = [condition for condition in conditions if condition.identity is not None]
    strictest = max((c.identity for c in known if c.identity), key=lambda i: len(i.signs), default=None)
    for condition in known:
        assert condition.identity and strictest
        condition.identity.check(strictest, f"the condition {condition.name}")
    return {
        "name": "+".join(condition.name for condition in conditions),
        "identity": strictest,
        "skip_first": any(condition.skip_first for condition in conditions),
        "from_chat": any(condition.is_for_chat for condition in conditions),
        "extents": tuple(dict.fromkeys(extent for condition in conditions for extent in condition.extents)),
    }


def _placed_members(conditions: Sequence[Condition]) -> list[Condition]:
    """Return the conditions' members. One that names no positions takes the others', if those agree."""
    parts = [part for condition in conditions for part in condition.members or [condition]]
    named = {part.positions for part in parts} - {None}
    shared = named.pop() if len(named) == 1 else None
    return [
        part
        if part.positions or (shared == "prompt" and part.forced_tokens is not None)
        else replace(part, positions=shared)
        for part in parts
    ]


def _differ_in_positions(parts: Sequence[Condition]) -> bool:
    return len({(part.positions, part.forced_tokens) for part in parts}) > 1


def _join(parts: Sequence[Condition], facts: dict[str, Any], average: bool = True) -> Condition:
    """Join the entries of conditions. Without `average`, every change is added, and no member is kept."""
    names = list(dict.fromkeys(layer for part in parts for layer in part.layers))
    numbers = {name: number for number, name in enumerate(names)}
    sites = [np.repeat(np.array([numbers[n] for n in p.layers], np.int64), np.diff(p.offsets)) for p in parts]
    keys = np.concatenate(sites) << 32 | np.concatenate([part.units for part in parts])
    keys, place = np.unique(keys, return_inverse=True)
    scale = np.concatenate([part.scale for part in parts], dtype=np.float64)
    shift = np.concatenate([part.shift for part in parts], dtype=np.float64)
    adds = np.concatenate([part._adds for part in parts])
    averaged = ~adds & average

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(place, values, len(keys))

    count = total(averaged)
    mean_scale = np.where(count > 0, total(scale * averaged) / count.clip(1), 1)
    mean_shift = total(shift * averaged) / count.clip(1)
    added_scale = total(scale * ~averaged) + (1 - total(~averaged))
    with np.errstate(over="ignore"):
        joined = added_scale * mean_scale, added_scale * mean_shift + total(shift * ~averaged)
        scale, shift = (values.astype(np.float32) for values in joined)
    facts = facts | {"positions": parts[0].positions, "forced_tokens": parts[0].forced_tokens}
    facts["is_additive"] = any(part.is_additive for part in parts) and bool(adds.all())
    if is_staged := _differ_in_positions(parts):
        named = {"all" if part.positions == "prompt" else part.positions for part in parts}
        facts["positions"] = next(positions for positions in ("all", None, "reply") if positions in named)
        ends = [0 if part.positions == "prompt" else part.forced_tokens for part in parts]
        facts["forced_tokens"] = None if None in ends else max(end or 0 for end in ends)
    # The joined entries do not say what an overwritten value is made of, or which scales are transport.
    shares_overwrite = ((count > 0) & (total(np.ones(len(place))) > 1)).any()
    hides_transport = count.any() and any(part.is_additive for part in parts)
    if is_staged or (average and (shares_overwrite or hides_transport)):
        facts["members"] = tuple(replace(part, skip_first=facts.get("skip_first", False)) for part in parts)
    return Condition.from_numbered(names, keys >> 32, keys.astype(np.int32), scale, shift, **facts)


def _check_finite(scale: np.ndarray, shift: np.ndarray) -> None:
    if not (np.isfinite(scale).all() and np.isfinite(shift).all()):
        raise SelfcondError("a condition's scales and shifts must be finite; lower its strength")


def per_row(conditions: Conditions) -> list[Condition | None] | None:
    """Return the conditions as a list, or None if a single condition serves every row."""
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
