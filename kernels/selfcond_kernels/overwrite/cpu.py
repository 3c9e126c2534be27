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


def overwrite_(z: Tensor, slots: Tensor, spans: Tensor, units: Tensor, scale: Tensor, shift: Tensor) -> None:
    tokens, width = z.shape
    if not _overwrite(
        *(z.data_ptr(), z.stride(0), tokens, width, FLOATS[z.dtype]),
        *(slots.data_ptr(), spans.data_ptr(), spans.shape[0]),
        *(units.data_ptr(), scale.data_ptr(), shift.data_ptr(), units.shape[0]),
        work=tokens * 128,  # span lengths are unknown here; this keeps a decode step on one thread
    ):
        raise ValueError(
            f"a condition is out of range: there are {spans.shape[0]} slots, "
            f"{units.shape[0]} entries and {width} units"
        )
