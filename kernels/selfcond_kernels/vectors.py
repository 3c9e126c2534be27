"""Vectors of 16 fp32 lanes for the Numba kernels, which LLVM maps to the registers that the CPU has.

Loops that LLVM must vectorise itself turn scalar when they work in place, and keep no block of sums in
registers. Vectors take + - * / with each other and with numbers. Addresses are in bytes.

As with numba_support.py, delete the `*.nbi` files after changing this one.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from selfcond_kernels.numba_support import FP32, floats, helper, narrow

LANES = 16
_FEATURES = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
# With AVX-512 a vector is one of 32 registers, and masks cost nothing. Numba caches by these features.
WIDE = "+avx512f" in (codegen.get_host_cpu_features() if _FEATURES is None else _FEATURES)

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)

# A `helper` whose vectors stay in registers.
_INLINED: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined = numba.njit(error_model="numpy", **_INLINED)


class Vector(types.Type):
    pass


VECTOR = Vector("Vector")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def emit_splat(builder: Any, value: Any) -> Any:
    empty = ir.VectorType(value.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, value, _INT(0)), empty, _INTS(None))


def _converted(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted == VECTOR and given != VECTOR:
        return emit_splat(builder, context.cast(builder, value, given, types.float32))
    return context.cast(builder, value, given, wanted)


def instruction(result: Any, *parameters: Any) -> Callable[[Any], Any]:
    """Makes `emit(builder, *values)` callable in kernels. A number may stand for a vector of it."""

    def register(emit: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = zip(
                cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], parameters, strict=True
            )
            value = emit(builder, *(_converted(context, builder, *each) for each in given))
            return context.get_dummy_value() if result == types.void else value

        def typer(typing: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        return intrinsic(typer)

    return register


def _define_operator(function: Any, name: str) -> None:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b = (
            _converted(context, builder, *each, VECTOR)
            for each in zip(arguments, signature.args, strict=True)
        )
        return getattr(builder, name)(a, b, flags=("contract",))

    type_callable(function)(lambda context: lambda a, b: VECTOR if VECTOR in (a, b) else None)
    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *pair)(generate)


for _name, _llvm in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
    _define_operator(getattr(operator, _name), _llvm)
    _define_operator(getattr(operator, f"i{_name}"), _llvm)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def emit_load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _FLOATS.as_pointer()), align=4)


def emit_store(builder: Any, address: Any, value: Any) -> Any:
    return builder.store(value, builder.inttoptr(address, _FLOATS.as_pointer()), align=4)


def _first(builder: Any, count: Any, whole: Callable[[], Any], masked: Callable[[Any], Any]) -> None:
    """An access to the first `count` lanes. Where masks are slow, only a partial vector takes one."""
    mask = builder.icmp_signed("<", _INTS(list(range(LANES))), emit_splat(builder, count))
    if WIDE:
        masked(mask)
        return
    with builder.if_else(builder.icmp_signed(">=", count, _INT(LANES)), likely=True) as (full, partial):
        with full:
            whole()
        with partial:
            masked(mask)


@instruction(VECTOR, types.int64, types.int32)
def load_first(builder: Any, address: Any, count: Any) -> Any:
    """The first `count` lanes, which may be none or more than all. The others are 0, and not read."""
    value, pointer = cgutils.alloca_once(builder, _FLOATS), builder.inttoptr(address, _FLOATS.as_pointer())

    def masked(mask: Any) -> None:
        name = "llvm.masked.load.v16f32.p0"
        builder.store(_call(builder, name, _FLOATS, pointer, _INT(4), mask, _FLOATS(None)), value)

    _first(builder, count, lambda: builder.store(emit_load(builder, address), value), masked)
    return builder.load(value)


@instruction(types.void, types.int64, types.int32, VECTOR)
def store_first(builder: Any, address: Any, count: Any, value: Any) -> None:
    pointer = builder.inttoptr(address, _FLOATS.as_pointer())

    def masked(mask: Any) -> None:
        _call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, pointer, _INT(4), mask)

    _first(builder, count, lambda: emit_store(builder, address, value), masked)


@instruction(types.void, types.int64)
def prefetch(builder: Any, address: Any) -> None:
    """Start to read a cache line. Any address is safe."""
    pointer = builder.inttoptr(address, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, _INT(0), _INT(3), _INT(1))


load = instruction(VECTOR, types.int64)(emit_load)
store = instruction(types.void, types.int64, VECTOR)(emit_store)
splat = instruction(VECTOR, VECTOR)(lambda builder, value: value)
lane_numbers = instruction(VECTOR, types.int32)(
    lambda builder, first: builder.sitofp(
        builder.add(emit_splat(builder, first), _INTS(list(range(LANES)))), _FLOATS
    )
)
magnitude = instruction(VECTOR, VECTOR)(lambda builder, x: _call(builder, "llvm.fabs.v16f32", _FLOATS, x))


@instruction(VECTOR, VECTOR, VECTOR, VECTOR, VECTOR)
def if_below(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a < b, and `otherwise` in the other lanes, those with NaN among them."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _emit_larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


larger = instruction(VECTOR, VECTOR, VECTOR)(_emit_larger)


def _shuffle(lanes: Iterable[int]) -> Callable[[Any, Any, Any], Any]:
    order = _INTS(list(lanes))
    return lambda builder, a, b: builder.shuffle_vector(a, b, order)


# Of two vectors end to end: their even and odd lanes, and the two halves of their lanes taken in turns.
emit_zips = [_shuffle(half + i // 2 + i % 2 * LANES for i in range(LANES)) for half in (0, LANES // 2)]
evens, odds, zip_low, zip_high = map(
    instruction(VECTOR, VECTOR, VECTOR),
    (_shuffle(range(0, 2 * LANES, 2)), _shuffle(range(1, 2 * LANES, 2)), *emit_zips),
)


def _reduction(combine: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        for step in (8, 4, 2, 1):
            value = combine(builder, value, _shuffle(i ^ step for i in range(LANES))(builder, value, value))
        return builder.extract_element(value, _INT(0))

    return instruction(types.float32, VECTOR)(emit)


sum_of, largest_of = _reduction(ir.IRBuilder.fadd), _reduction(_emit_larger)


@instruction(VECTOR, VECTOR)
def _as_exponent(builder: Any, value: Any) -> Any:
    """The float whose biased exponent is in the low bits of `value`."""
    return builder.bitcast(builder.shl(builder.bitcast(value, _INTS), _INTS([23] * LANES)), _FLOATS)


@inlined
def exp(x: Any) -> Any:
    """e**x for x <= 0, and 0 below -87."""
    biased = x * 1.4426950408889634 + (1.5 * 2**23 + 127)  # rounds to a whole power of 2, in the low bits
    whole = biased - (1.5 * 2**23 + 127)
    r = x - whole * 0.693145751953125 - whole * 1.4286068203094173e-06  # log(2), in two parts
    series = 1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040))))
    series = 1.0 + r * (1.0 + r * (0.5 + r * series))
    return if_below(x, -87.0, 0.0, series * _as_exponent(biased))


@inlined
def staged(address: int, first: int, dtype: int, scratch: int) -> int:
    """Where to write fp32 results that belong at index `first`: right there, or in scratch until `commit`."""
    return address + 4 * first if dtype == FP32 else scratch


@helper
def commit(results: int, count: int, address: int, first: int, dtype: int) -> None:
    if dtype != FP32:
        narrow(floats(results), numba.float32(1), count, address, first, dtype)
