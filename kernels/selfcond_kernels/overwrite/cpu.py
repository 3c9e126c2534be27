"""The sparse in-place overwrite in Numba."""

from typing import Any

from torch import Tensor

from selfcond_kernels.dispatch import FLOATS, address
from selfcond_kernels.numba_support import FP32, Kernel, claim_task, floats, ints, read, refuse, write
from selfcond_kernels.vectors import LANES, if_below, inlined, load, magnitude, store

ROWS = 4  # per task


@inlined
def _first_from(units: Any, begin: int, end: int, unit: int) -> int:
    """The first entry of a span whose unit is at least `unit`."""
    while begin < end:
        middle = (begin + end) // 2
        begin, end = (middle + 1, end) if units[middle] < unit else (begin, middle)
    return begin


@Kernel
def _overwrite(frame: Any) -> None:
    z, stride, tokens, width, dtype, slots = frame[0], frame[1], frame[2], frame[3], frame[4], ints(frame[5])
    spans, sites, slot_count, merged, part_count = ints(frame[6]), frame[7], frame[8], frame[9], frame[10]
    units, scale, shift, entries, parts = ints(frame[11]), frame[12], frame[13], frame[14], ints(merged)
    while True:
        top = claim_task(frame) * ROWS
        if top >= tokens:
            return
        for token in range(top, min(top + ROWS, tokens)):
            slot = slots[token]
            for part in range(0, 4 * part_count if slot >= 0 else 0, 4):
                site, first, count, column = 0, 0, width, 0
                if merged:
                    site, first, count, column = (
                        parts[part],
                        parts[part + 1],
                        parts[part + 2],
                        parts[part + 3],
                    )
                if slot >= slot_count or not 0 <= site < sites or not 0 <= column <= column + count <= width:
                    refuse(frame)
                    return
                entry, end = spans[2 * (site * slot_count + slot)], spans[2 * (site * slot_count + slot) + 1]
                if entry < 0 or end > entries:
                    refuse(frame)
                    return
                if first:
                    entry = _first_from(units, entry, end, first)
                while entry < end:
                    unit = units[entry] - first
                    if merged and unit >= count:
                        break
                    if not 0 <= unit < count:
                        refuse(frame)
                        return
                    index, last = token * stride + column + unit, entry + LANES - 1
                    if dtype == FP32 and last < end and units[last] - first == unit + LANES - 1 < count:
                        a, b = load(scale + 4 * entry), load(shift + 4 * entry)  # a run of adjacent units
                        store(z + 4 * index, a * if_below(0.0, magnitude(a), load(z + 4 * index), 0.0) + b)
                        entry += LANES
                        continue
                    value = floats(shift)[entry]
                    if floats(scale)[entry] != 0:
                        value += floats(scale)[entry] * read(z, index, dtype)
                    write(z, index, dtype, value)
                    entry += 1


class PreparedOverwrite:
    """`overwrite_` for one output, with all that does not change worked out once.

    Between matmuls, which empty the caches, each line of Python costs microseconds.
    """

    def __init__(
        self, spans: Tensor, units: Tensor, scale: Tensor, shift: Tensor, parts: Tensor | None = None
    ) -> None:
        self._tables = spans, units, scale, shift, parts  # keeps the addresses valid
        sites, part_count = (1, 1) if parts is None else (len(spans), len(parts))
        self._arguments = (
            *(spans.data_ptr(), sites, spans.shape[-2], address(parts), part_count),
            *(units.data_ptr(), scale.data_ptr(), shift.data_ptr(), len(units)),
        )
        # Span lengths are unknown here, so a row counts as the mean that the list has room for, or as enough
        # to keep a sparse decode step on one thread.
        self._row_work = max(128, part_count * len(units) // max(1, spans.numel() // 2))

    def __call__(self, z: Tensor, slots: Tensor, stride: int | None = None) -> None:
        """z is [..., width], contiguous unless its rows' `stride` is given; slots is contiguous int32."""
        tokens, width = slots.numel(), z.size(-1)
        if z.numel() != tokens * width:
            raise ValueError(f"there are {tokens} slots for z of shape {list(z.shape)}")
        if not _overwrite(
            z.data_ptr(),
            width if stride is None else stride,
            tokens,
            width,
            FLOATS[z.dtype],
            slots.data_ptr(),
            *self._arguments,
            work=tokens * self._row_work,
        ):
            raise ValueError(
                f"a condition is out of range: there are {self._arguments[2]} slots, "
                f"{self._arguments[-1]} entries and {width} units"
                + (
                    f", and parts must lie within those and the {self._arguments[1]} sites"
                    if self._arguments[3]
                    else ""
                )
            )


def overwrite_(
    z: Tensor,
    slots: Tensor,
    spans: Tensor,
    units: Tensor,
    scale: Tensor,
    shift: Tensor,
    parts: Tensor | None = None,
) -> None:
    PreparedOverwrite(spans, units, scale, shift, parts)(z, slots, z.stride(0))
