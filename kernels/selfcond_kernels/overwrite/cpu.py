"""The sparse in-place overwrite in Numba."""

from typing import Any

from torch import Tensor

from selfcond_kernels.dispatch import FLOATS
from selfcond_kernels.numba_support import Kernel, claim_task, floats, ints, read, refuse, write

ROWS = 16  # per task


@Kernel
def _overwrite(frame: Any) -> None:
    z, stride, tokens, width, dtype = frame[0], frame[1], frame[2], frame[3], frame[4]
    slots, spans, slot_count = ints(frame[5]), ints(frame[6]), frame[7]
    units, scale, shift, entries = ints(frame[8]), floats(frame[9]), floats(frame[10]), frame[11]
    while True:
        first = claim_task(frame) * ROWS
        if first >= tokens:
            return
        for token in range(first, min(first + ROWS, tokens)):
            slot = slots[token]
            if slot < 0:
                continue
            if slot >= slot_count or spans[2 * slot] < 0 or spans[2 * slot + 1] > entries:
                refuse(frame)
                return
            for entry in range(spans[2 * slot], spans[2 * slot + 1]):
                if not 0 <= units[entry] < width:
                    refuse(frame)
                    return
                index, value = token * stride + units[entry], shift[entry]
                if scale[entry] != 0:
                    value += scale[entry] * read(z, index, dtype)
                write(z, index, dtype, value)


class Writer:
    """`overwrite_` for one site, with all that does not change worked out once.

    Between matmuls, which empty the caches, each line of Python costs microseconds.
    """

    def __init__(self, spans: Tensor, units: Tensor, scale: Tensor, shift: Tensor) -> None:
        self._tables = spans, units, scale, shift  # keeps the addresses valid
        self._arguments = spans.data_ptr(), len(spans), *(t.data_ptr() for t in self._tables[1:]), len(units)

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
            work=tokens * 128,  # span lengths are unknown here; this keeps a decode step on one thread
        ):
            raise ValueError(
                f"a condition is out of range: there are {self._arguments[1]} slots, "
                f"{self._arguments[-1]} entries and {width} units"
            )


def overwrite_(z: Tensor, slots: Tensor, spans: Tensor, units: Tensor, scale: Tensor, shift: Tensor) -> None:
    Writer(spans, units, scale, shift)(z, slots, z.stride(0))
