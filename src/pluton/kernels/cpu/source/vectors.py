"""SIMD vectors and pointers for Numba, whose vectorizer supports neither bf16 nor dot products.

A vector holds fp32 or int32 in one or more registers. Memory may hold bf16, which `load` widens
and `store` rounds. A function that needs a vector width takes it from the argument `like`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.datamodel import models
from numba.extending import intrinsic, overload, register_model

from pluton.kernels.cpu.target import get_cpu_target

Vec = Any
Ptr = Any

MIN_LANES = 16
PANEL_LANES = get_cpu_target().lanes
CACHE_LINE_WORDS = 16  # 32-bit words per cache line
BFLOAT16 = types.uint16

inline_jit = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
jit_function = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)

F32, I32, I16, I1 = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(1)
_ELEMENTS = {types.float32: F32, types.int32: I32, types.boolean: I1}


class Vector(types.Type):
    def __init__(self, element: Any, width: int) -> None:
        self.element, self.width = element, width
        super().__init__(f"{element}x{width}")


class Pointer(types.CPointer):
    """A pointer that supports addition, in units of elements."""


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()
register_model(Pointer)(models.PointerModel)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Vector) -> None:
        super().__init__(
            manager, value_type, ir.VectorType(_ELEMENTS[value_type.element], value_type.width)
        )


def build_intrinsic(result: Any, argument_types: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    """Returns an intrinsic's (signature, codegen). `emit` gets a builder and the cast arguments."""
    return result(*argument_types), lambda _, builder, __, arguments: emit(builder, *arguments)


def call_intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    value_type = ir.FunctionType(result, [value.type for value in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, value_type, name), arguments)


def _get_type_suffix(value_type: Any) -> str:
    return f"v{value_type.count}{value_type.element.intrinsic_name}"


def shuffle_lanes(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def broadcast_scalar(builder: Any, value: Any, width: int) -> Any:
    """Broadcasts a scalar to every lane. A vector is returned unchanged."""
    if isinstance(value.type, ir.VectorType):
        return value
    single_lane = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle_lanes(builder, single_lane, single_lane, [0] * width)


def bitcast_vector(builder: Any, value: Any, element: Any, count: int = 0) -> Any:
    return builder.bitcast(value, ir.VectorType(element, count or value.type.count))


def _make_binary_op(emit: Callable[..., Any], result: Any = None) -> Any:
    """Returns an elementwise binary intrinsic. One operand may be a scalar."""

    @intrinsic
    def operation(_: Any, left: Any, right: Any) -> Any:
        value_type = left if isinstance(left, Vector) else right
        kinds = tuple(x if isinstance(x, Vector) else value_type.element for x in (left, right))
        return build_intrinsic(
            Vector(result or value_type.element, value_type.width),
            kinds,
            lambda builder, *arguments: emit(
                builder, *(broadcast_scalar(builder, x, value_type.width) for x in arguments)
            ),
        )

    return operation


def _overload_operator(python_operator: Any, operation: Any, operand: type = Vector) -> None:
    @overload(python_operator, jit_options={"forceinline": True}, strict=False)
    def select_overload(left: Any, right: Any) -> Any:
        if isinstance(left, operand) or isinstance(right, operand):
            return lambda left, right: operation(left, right)
        return None


@intrinsic
def _offset_pointer(_: Any, pointer: Any, count: Any) -> Any:
    return build_intrinsic(
        pointer,
        (pointer, types.int64),
        lambda builder, address, offset: builder.gep(address, [offset]),
    )


_FUSABLE = ("contract",)
_overload_operator(operator.add, _offset_pointer, Pointer)
_overload_operator(
    operator.add, _make_binary_op(lambda builder, x, y: builder.fadd(x, y, flags=_FUSABLE))
)
_overload_operator(
    operator.sub, _make_binary_op(lambda builder, x, y: builder.fsub(x, y, flags=_FUSABLE))
)
_overload_operator(
    operator.mul, _make_binary_op(lambda builder, x, y: builder.fmul(x, y, flags=_FUSABLE))
)
_overload_operator(operator.truediv, _make_binary_op(lambda builder, x, y: builder.fdiv(x, y)))
_overload_operator(operator.and_, _make_binary_op(lambda builder, x, y: builder.and_(x, y)))
_overload_operator(
    operator.lt,
    _make_binary_op(lambda builder, x, y: builder.icmp_signed("<", x, y), types.boolean),
)

# If either operand is NaN, both return the first operand.
maximum = _make_binary_op(
    lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x)
)
minimum = _make_binary_op(
    lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), y, x)
)


@intrinsic(prefer_literal=True)
def zeros(_: Any, width: Any) -> Any:
    value_type = Vector(types.float32, width.literal_value)
    return build_intrinsic(
        value_type, (width,), lambda *_: ir.VectorType(F32, value_type.width)(None)
    )


@intrinsic
def get_lane_count(_: Any, like: Any) -> Any:
    return build_intrinsic(types.int64, (like,), lambda *_: ir.IntType(64)(like.width))


@intrinsic
def get_lane_indices(_: Any, like: Any) -> Any:
    """Returns each lane's index."""
    numbers = ir.VectorType(I32, like.width)(list(range(like.width)))
    return build_intrinsic(Vector(types.int32, like.width), (like,), lambda *_: numbers)


@intrinsic
def where(_: Any, condition: Any, value: Any, otherwise: Any) -> Any:
    def emit(builder: Any, condition_: Any, value_: Any, otherwise_: Any) -> Any:
        return builder.select(
            condition_, value_, broadcast_scalar(builder, otherwise_, value.width)
        )

    return build_intrinsic(value, (condition, value, value.element), emit)


def _make_reduction(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(_: Any, vector: Any) -> Any:
        def emit_reduction(builder: Any, value: Any) -> Any:
            while (half := value.type.count // 2) > 0:
                halves = ([*range(start, start + half)] for start in (0, half))
                value = emit(
                    builder, *(shuffle_lanes(builder, value, value, indices) for indices in halves)
                )
            return builder.extract_element(value, I32(0))

        return build_intrinsic(types.float32, (vector,), emit_reduction)

    return reduce


reduce_sum = _make_reduction(lambda builder, x, y: builder.fadd(x, y))
reduce_max = _make_reduction(
    lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), y, x)
)


def round_to_bf16(builder: Any, value: Any) -> Any:
    """Returns the bits of the nearest bf16, with ties to even."""
    width = value.type.count
    if get_cpu_target().has_feature("avx512bf16"):
        return bitcast_vector(builder, builder.fptrunc(value, ir.VectorType(BF16, width)), I16)
    bits, splat = bitcast_vector(builder, value, I32), ir.VectorType(I32, width)
    odd = builder.and_(builder.lshr(bits, splat(16)), splat(1))
    upper = builder.lshr(builder.add(builder.add(bits, odd), splat(0x7FFF)), splat(16))
    upper = builder.select(builder.fcmp_unordered("uno", value, value), splat(0x7FC0), upper)
    return builder.trunc(upper, ir.VectorType(I16, width))


def _build_lane_mask(builder: Any, count: Any, width: int) -> Any:
    count = broadcast_scalar(builder, builder.trunc(count, I32), width)
    return builder.icmp_signed("<", count.type(list(range(width))), count)


def emit_load(builder: Any, address: Any, element: Any, width: int) -> Any:
    return builder.load(
        builder.bitcast(address, ir.VectorType(element, width).as_pointer()), align=1
    )


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


@intrinsic
def load(_: Any, pointer: Any, like: Any, count: Any) -> Any:
    """Loads `count` lanes. The others are zero, and their memory is not accessed."""
    width, element = like.width, _ELEMENTS.get(pointer.dtype, I16)

    def emit(builder: Any, address: Any, _: Any, count_: Any) -> Any:
        value_type = ir.VectorType(element, width)
        slot = cgutils.alloca_once(builder, value_type)
        with builder.if_else(
            builder.icmp_signed(">=", count_, count_.type(width)), True
        ) as branches:
            with branches[0]:
                builder.store(emit_load(builder, address, element, width), slot)
            with branches[1]:
                arguments = (
                    address,
                    I32(1),
                    _build_lane_mask(builder, count_, width),
                    value_type(None),
                )
                builder.store(
                    call_intrinsic(
                        builder,
                        f"llvm.masked.load.{_get_type_suffix(value_type)}.p0",
                        value_type,
                        *arguments,
                    ),
                    slot,
                )
        if element is not I16:
            return builder.load(slot)
        bits = builder.zext(builder.load(slot), ir.VectorType(I32, width))
        return bitcast_vector(builder, builder.shl(bits, bits.type(16)), F32)

    result = Vector(types.int32 if element is I32 else types.float32, width)
    return build_intrinsic(result, (pointer, like, types.int64), emit)


@intrinsic
def store(_: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """Stores the first `count` lanes."""
    width = vector.width

    def emit(builder: Any, address: Any, value: Any, count_: Any) -> None:
        value = round_to_bf16(builder, value) if pointer.dtype == BFLOAT16 else value
        with builder.if_else(
            builder.icmp_signed(">=", count_, count_.type(width)), True
        ) as branches:
            with branches[0]:
                emit_store(builder, address, value)
            with branches[1]:
                arguments = value, address, I32(1), _build_lane_mask(builder, count_, width)
                call_intrinsic(
                    builder,
                    f"llvm.masked.store.{_get_type_suffix(value.type)}.p0",
                    ir.VoidType(),
                    *arguments,
                )

    return build_intrinsic(types.void, (pointer, vector, types.int64), emit)


@inline_jit
def load_scalar(pointer: Ptr) -> float:
    return reduce_sum(load(pointer, zeros(1), 1))


@intrinsic
def allocate_scratch(_: Any, element: Any, count: Any) -> Any:
    """Allocates stack memory until the function returns. `element` is a type or a pointer."""
    value_type = Pointer(element.dtype)

    def emit(builder: Any, _: Any, count_: Any) -> Any:
        buffer = builder.alloca(_ELEMENTS.get(value_type.dtype, I16), count_)
        buffer.align = 64
        return buffer

    return build_intrinsic(value_type, (element, types.int64), emit)


@intrinsic
def to_pointer(_: Any, address: Any, like: Any) -> Any:
    return build_intrinsic(
        like,
        (types.int64, like),
        lambda builder, address, like_value: builder.inttoptr(address, like_value.type),
    )


@intrinsic
def _build_power_of_two(_: Any, shifted: Any) -> Any:
    """Returns 2 ** (n - 127), where n, from 0 to 254, is in the lowest bits of each lane."""

    def emit(builder: Any, value: Any) -> Any:
        bits = bitcast_vector(builder, value, I32)
        return bitcast_vector(builder, builder.shl(bits, bits.type(23)), F32)

    return build_intrinsic(shifted, (shifted,), emit)


LOG2_E = 1.4426950408889634
ROUNDING_BIAS = 1.5 * 2**23  # adding it leaves the nearest integer in the lowest bits
_LN2 = 1 / LOG2_E


@inline_jit
def exp2(x: Vec) -> Vec:
    """Returns 2 ** x within 2 ULP. It is 0 for x <= -127, and propagates NaN."""
    x = minimum(maximum(x, -127.0), 127.0)
    shifted = x + (ROUNDING_BIAS + 127)
    fraction = x - (shifted - (ROUNDING_BIAS + 127))
    series = fraction * (_LN2**6 / 720) + _LN2**5 / 120
    series = (series * fraction + _LN2**4 / 24) * fraction + _LN2**3 / 6
    series = ((series * fraction + _LN2**2 / 2) * fraction + _LN2) * fraction + 1.0
    return series * _build_power_of_two(shifted)
