"""Builds the arguments of the C++ matmul, in the order of the structs in csrc/linear.h."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from selfcond_kernels.threads import Launcher, threads_for

# Each format has a code and a number of bytes per weight.
FORMATS = {"fp32": (1, 4), "bf16": (2, 2), "fp16": (3, 2), "int8": (4, 1)}
# For int8 weights, a thread quantises this many bytes of x at a time, which leaves room for the weights in
# its L2 cache.
ROUNDED_BYTES = 1 << 19


class Packed(NamedTuple):
    format: str
    memory: np.ndarray  # uint8: the panels, and in int8 then the mean and deviation of each input's weights
    words: tuple[int, int, int]  # the format's code, and the addresses of both


class Build(NamedTuple):
    multiply: Launcher
    multiply_int8: Launcher
    measure: Launcher
    pack: Launcher
    panel: int  # The number of units in a panel.
    scratch_words: int


@functools.cache
def build(isa: str | None = None) -> Build:
    """Return a build of the kernel, by default the fastest that this processor can run."""
    from selfcond_kernels._linear import builds

    (multiply, multiply_int8, measure, pack), *sizes = builds()[isa] if isa else next(iter(builds().values()))
    return Build(Launcher(multiply), Launcher(multiply_int8), Launcher(measure), Launcher(pack), *sizes)


def multiply(x: Tensor, layers: Sequence[tuple[Tensor, Tensor | None, Packed | None]], out: Tensor) -> None:
    (rows, inputs), kernel = x.shape, build()
    work = out.numel() * inputs // 4
    frame = [
        x.data_ptr(),
        x.stride(0),
        rows,
        inputs,
        out.data_ptr(),
        out.stride(0),
        threads_for(work),
        len(layers),
    ]
    for layer in layers:
        frame += _layer(*layer)
    rounded = [packed is not None and packed.format == "int8" for _, _, packed in layers]
    if not any(rounded):
        kernel.multiply(*frame, work=work, scratch_words=kernel.scratch_words)
    elif all(rounded):  # However long the rows are, a few dozen of them must fit.
        kernel.multiply_int8(*frame, work=work, scratch_words=max(ROUNDED_BYTES // 4, 32 * inputs))
    else:
        raise ValueError("layers in int8 cannot be merged with other layers")


def _layer(weight: Tensor, bias: Tensor | None, packed: Packed | None) -> tuple[int, ...]:
    own = weight.data_ptr(), *weight.stride(), weight.shape[0], 0 if bias is None else bias.data_ptr()
    return own + (packed.words if packed else (0, 0, 0))


def pack(weights: Sequence[Tensor], room: int, int8: bool) -> list[Packed | None]:
    from selfcond_kernels._linear import GROUP, PADDING

    kernel = build()

    def sizes(weight: Tensor, name: str) -> tuple[int, int]:
        """Return the bytes of the panels and of the whole copy, rounded up to cache lines."""
        units, inputs = -(-len(weight) // kernel.panel) * kernel.panel, weight.shape[1]
        padded, scale_bytes = (inputs + -inputs % PADDING, 4 * -(-inputs // GROUP)) if int8 else (inputs, 0)
        panels = (units * (padded * FORMATS[name][1] + scale_bytes) + 63) & -64
        return panels, panels + (8 * padded if int8 else 0)

    formats = ["int8"] if int8 else ["bf16", "fp16", "fp32"]
    # This is one allocation, so that NumPy asks for huge pages. Pages that a narrow format never touches take
    # no memory.
    free = np.empty(min(room, sum(sizes(weight, formats[-1])[1] for weight in weights)) + 64, np.uint8)
    free = free[-free.ctypes.data % 64 :][: len(free) - 64]

    def take(weight: Tensor) -> Packed | None:
        nonlocal free
        for name in formats:
            (panels, size), start = sizes(weight, name), free.ctypes.data
            copy = Packed(name, free[:size], (FORMATS[name][0], start, start + panels))
            frame = 0, 0, 0, weight.shape[1], 0, 0, 0, 1, *_layer(weight, None, copy)
            settings = {"work": weight.numel(), "scratch_words": kernel.scratch_words}
            if size > len(free):
                continue
            if int8:
                kernel.measure(*frame, **settings)
            if kernel.pack(*frame, **settings):
                free = free[size:]
                return copy
        return None

    return [take(weight) for weight in weights]
