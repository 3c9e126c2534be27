"""Frames for the C++ matmul, in the order of the structs in csrc/linear.h."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from selfcond_kernels.threads import Launcher, threads_for

FORMATS = {"fp32": (1, 4), "bf16": (2, 2), "fp16": (3, 2), "int8": (4, 1)}  # its code, and bytes per weight


class Packed(NamedTuple):
    format: str
    memory: np.ndarray  # uint8: the panels, then their scales
    words: tuple[int, int, int]  # the format's code, and the addresses of both


class Build(NamedTuple):
    multiply: Launcher
    pack: Launcher
    panel: int  # units
    scratch_words: int


@functools.cache
def build(isa: str | None = None) -> Build:
    """By default the fastest that this processor runs."""
    from selfcond_kernels._linear import builds

    multiply, pack, *sizes = builds()[isa] if isa else next(iter(builds().values()))
    return Build(Launcher(multiply), Launcher(pack), *sizes)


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
    kernel.multiply(*frame, work=work, scratch_words=kernel.scratch_words)


def _layer(weight: Tensor, bias: Tensor | None, packed: Packed | None) -> tuple[int, ...]:
    own = weight.data_ptr(), *weight.stride(), weight.shape[0], 0 if bias is None else bias.data_ptr()
    return own + (packed.words if packed else (0, 0, 0))


def pack(weights: Sequence[Tensor], room: int, int8: bool) -> list[Packed | None]:
    from selfcond_kernels._linear import GROUP

    kernel = build()

    def sizes(weight: Tensor, name: str) -> tuple[int, int]:
        """Bytes of the panels, and of them and their scales, in whole cache lines."""
        units, inputs = -(-len(weight) // kernel.panel) * kernel.panel, weight.shape[1]
        panels = (units * inputs * FORMATS[name][1] + 63) & -64
        return panels, panels + ((4 * units * -(-inputs // GROUP) + 63) & -64 if int8 else 0)

    formats = ["int8"] if int8 else ["bf16", "fp16", "fp32"]
    # One block, for which NumPy asks for huge pages. What narrow formats leave untouched takes no memory.
    free = np.empty(min(room, sum(sizes(weight, formats[-1])[1] for weight in weights)) + 64, np.uint8)
    free = free[-free.ctypes.data % 64 :][: len(free) - 64]

    def take(weight: Tensor) -> Packed | None:
        nonlocal free
        for name in formats:
            (panels, size), start = sizes(weight, name), free.ctypes.data
            copy = Packed(name, free[:size], (FORMATS[name][0], start, start + panels))
            frame = 0, 0, 0, weight.shape[1], 0, 0, 0, 1, *_layer(weight, None, copy)
            if size <= len(free) and kernel.pack(
                *frame, work=weight.numel(), scratch_words=kernel.scratch_words
            ):
                free = free[size:]
                return copy
        return None

    return [take(weight) for weight in weights]
