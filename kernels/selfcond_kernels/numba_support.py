"""What the Numba kernels share: frames as threads.py launches them, raw addresses, and 16-bit floats.

Numba's cache notices edits to a kernel's own file only: after changing this one, delete the `*.nbi` files.
"""

from typing import Any, cast

import numba
import numpy as np
from numba import types
from numba.extending import intrinsic

from selfcond_kernels.threads import NEXT_SCRATCH, NEXT_TASK, REFUSED, SCRATCH_BYTES, Launcher

FP32, FP16, BF16 = range(3)  # the codes in dispatch.FLOATS

# Helpers are compiled into the kernels that call them and cached there, so they need no entry from Python.
_INTERNAL: dict[str, Any] = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
helper = numba.njit(fastmath=False, **_INTERNAL)
# May reorder sums, which lets them vectorise. NaN and inf keep their meaning.
summing_helper = numba.njit(fastmath={"reassoc", "contract"}, **_INTERNAL)


class Kernel(Launcher):
    """Decorates `body(frame)`; calling the result runs it without the GIL."""

    def __init__(self, body: Any) -> None:
        signature = types.void(types.CPointer(types.int64))
        self._compiled: Any = numba.cfunc(signature, cache=True, error_model="numpy")(body)
        super().__init__(cast(int, self._compiled.address))


def _pointer_to(element: Any) -> Any:
    def typer(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return intrinsic(typer)


def _reinterpret(source: Any, target: Any) -> Any:
    def typer(typing: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typer)


# Each takes an address and gives a pointer to index.
floats, halves = _pointer_to(types.float32), _pointer_to(types.uint16)
ints, longs = _pointer_to(types.int32), _pointer_to(types.int64)

bits_of, from_bits = _reinterpret(types.float32, types.int32), _reinterpret(types.int32, types.float32)


def _fetch_add_typer(typing: Any, frame: Any, index: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.gep(arguments[0], [arguments[1]]), arguments[2], "monotonic")

    return types.int64(frame, types.int64, types.int64), generate


_fetch_add: Any = intrinsic(_fetch_add_typer)


@helper
def claim_task(frame: Any) -> int:
    return _fetch_add(frame, NEXT_TASK, 1)


@helper
def claim_scratch(frame: Any) -> int:
    """The address of this thread's scratch. Call it once."""
    return _fetch_add(frame, NEXT_SCRATCH, frame[SCRATCH_BYTES])


@helper
def refuse(frame: Any) -> None:
    """Report an index that is out of range."""
    frame[REFUSED] = 1


@helper
def _from_fp16(half: Any) -> Any:
    magnitude = np.int32(half & 0x7FFF)
    normal = from_bits((magnitude << 13) + ((224 if magnitude >= 0x7C00 else 112) << 23))
    value = normal if magnitude >= 0x400 else np.float32(magnitude) * np.float32(2.0**-24)
    return -value if half & 0x8000 else value


@helper
def _to_fp16(value: Any) -> int:
    sign, magnitude = (bits_of(value) >> 16) & 0x8000, bits_of(value) & 0x7FFFFFFF
    if magnitude >= 143 << 23:  # 65,536 and up
        return sign | (0x7E00 if value != value else 0x7C00)
    if magnitude < 113 << 23:  # subnormal: adding 0.5 rounds to a multiple of 2**-24
        return sign | (bits_of(from_bits(magnitude) + np.float32(0.5)) - (126 << 23))
    return sign | ((magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13)


@helper
def _to_bf16(value: Any) -> int:
    bits = bits_of(value)
    return 0x7FC0 if value != value else (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@helper
def read(address: int, index: int, dtype: int) -> Any:
    """One element as fp32."""
    if dtype == FP32:
        return floats(address)[index]
    half = halves(address)[index]
    return from_bits(half << 16) if dtype == BF16 else _from_fp16(half)


@helper
def write(address: int, index: int, dtype: int, value: Any) -> None:
    """Store an fp32 value, rounded to nearest even."""
    if dtype == FP32:
        floats(address)[index] = value
    else:
        halves(address)[index] = _to_bf16(value) if dtype == BF16 else _to_fp16(value)


@helper
def widen(address: int, first: int, count: int, dtype: int, scratch: int) -> int:
    """The address of `count` elements from index `first` as fp32: where they lie, or converted in scratch."""
    if dtype == FP32:
        return address + 4 * first
    source, target = halves(address + 2 * first), floats(scratch)
    if dtype == BF16:
        for i in range(count):
            target[i] = from_bits(source[i] << 16)
    else:
        for i in range(count):
            target[i] = _from_fp16(source[i])
    return scratch


@helper
def narrow(values: Any, divisor: float, count: int, address: int, first: int, dtype: int) -> None:
    """`write` of values[:count] / divisor from index `first`, in loops that vectorise."""
    if dtype == FP32:
        for i in range(count):
            floats(address)[first + i] = values[i] / divisor
    elif dtype == BF16:
        for i in range(count):
            halves(address)[first + i] = _to_bf16(values[i] / divisor)
    else:
        for i in range(count):
            halves(address)[first + i] = _to_fp16(values[i] / divisor)


@summing_helper
def exp(x: Any) -> Any:
    """e**x in fp32 for x <= 0, and 0 below -87. Unlike a call to libm, it vectorises."""
    power = x * np.float32(1.4426950408889634)
    whole = np.rint(power)
    r = (power - whole) * np.float32(0.6931471805599453)
    series = np.float32(1 / 120) + r * np.float32(1 / 720)
    series = np.float32(1 / 6) + r * (np.float32(1 / 24) + r * series)
    series = np.float32(1) + r * (np.float32(1) + r * (np.float32(1 / 2) + r * series))
    # Adding 2**23 leaves the biased exponent in the low bits.
    scale = from_bits(bits_of(whole + np.float32(2**23 + 127)) << 23)
    return np.float32(0) if x < np.float32(-87) else series * scale
