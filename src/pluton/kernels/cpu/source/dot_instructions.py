"""SIMD dot-product intrinsics. Each lane is a 32-bit word: one fp32, two bf16 or four int8."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from pluton.kernels.cpu.source.vectors import (
    BF16,
    BFLOAT16,
    F32,
    I16,
    I32,
    Pointer,
    Vector,
    bitcast_vector,
    broadcast_scalar,
    build_intrinsic,
    call_intrinsic,
    emit_load,
    emit_store,
    round_to_bf16,
    shuffle_lanes,
)
from pluton.kernels.cpu.target import get_cpu_target

I8 = ir.IntType(8)


def _call_per_register(builder: Any, name: str, width: int, element: Any, *operands: Any) -> Any:
    """Calls the intrinsic `name` per `width` lanes of an accumulator and two word vectors."""
    count, parts = width * (2 if element is BF16 else 4), []
    for start in range(0, operands[0].type.count, width):
        sums, *words = (
            shuffle_lanes(builder, x, x, [*range(start, start + width)]) for x in operands
        )
        parts.append(
            call_intrinsic(
                builder,
                name,
                sums.type,
                sums,
                *(bitcast_vector(builder, x, element, count) for x in words),
            )
        )
    return _concat_vectors(builder, parts)


def _concat_vectors(builder: Any, parts: list[Any]) -> Any:
    while parts[1:]:
        lane_indices = list(range(2 * parts[0].type.count))
        parts = [
            shuffle_lanes(builder, *pair, lane_indices)
            for pair in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]


def _load_operands(builder: Any, width: int, left: Any, row: Any) -> tuple[Any, Any]:
    word = builder.extract_element(emit_load(builder, left, I32, 1), I32(0))
    return broadcast_scalar(builder, word, width), emit_load(builder, row, I32, width)


def _unpack_bf16(builder: Any, words: Any) -> tuple[Any, Any]:
    """Returns the two bf16 values of each word, as fp32 bit patterns."""
    return builder.shl(words, words.type(16)), builder.and_(words, words.type(-(2**16)))


@intrinsic
def get_elements_per_word(_: Any, pointer: Any) -> Any:
    count = 2 if pointer.dtype == BFLOAT16 else 1
    return build_intrinsic(types.int64, (pointer,), lambda *_: ir.IntType(64)(count))


@intrinsic
def as_words(_: Any, pointer: Any) -> Any:
    return build_intrinsic(
        Pointer(types.int32), (pointer,), lambda b, address: b.bitcast(address, I32.as_pointer())
    )


@intrinsic
def dot(_: Any, sums: Any, left: Any, row: Any) -> Any:
    """Adds to `sums` the dot product of each word of `row` with as many elements at `left`."""

    def emit(builder: Any, accumulator: Any, *addresses: Any) -> Any:
        left_word, words = _load_operands(builder, sums.width, *addresses)
        pairs = [(left_word, words)]
        if row.dtype == BFLOAT16:
            if left.dtype != BFLOAT16:
                left_values = (
                    left_word,
                    _load_operands(
                        builder, sums.width, builder.gep(addresses[0], [I32(1)]), addresses[1]
                    )[0],
                )
            elif get_cpu_target().has_feature("avx512bf16"):
                name = "llvm.x86.avx512bf16.dpbf16ps.512"
                return _call_per_register(builder, name, 16, BF16, accumulator, words, left_word)
            else:
                left_values = _unpack_bf16(builder, left_word)
            pairs = list(zip(left_values, _unpack_bf16(builder, words), strict=True))
        for pair in pairs:
            product = builder.fmul(
                *(bitcast_vector(builder, x, F32) for x in pair), flags=("contract",)
            )
            accumulator = builder.fadd(accumulator, product, flags=("contract",))
        return accumulator

    return build_intrinsic(sums, (sums, left, row), emit)


@intrinsic
def store_pair(_: Any, rows: Any, size: Any, column: Any, even_row: Any, odd_row: Any) -> Any:
    """Stores two rows of `size` elements. In bf16 they are interleaved, as `dot` requires."""

    def emit(builder: Any, address: Any, size_: Any, column_: Any, *values: Any) -> None:
        address = builder.gep(address, [column_])
        if rows.dtype == BFLOAT16:
            concatenated = shuffle_lanes(
                builder, values[0], values[1], list(range(2 * even_row.width))
            )
            concatenated = round_to_bf16(builder, concatenated)
            interleaved = [
                lane + side * even_row.width for lane in range(even_row.width) for side in (0, 1)
            ]
            emit_store(
                builder,
                builder.gep(address, [column_]),
                shuffle_lanes(builder, concatenated, concatenated, interleaved),
            )
        else:
            emit_store(builder, address, values[0])
            emit_store(builder, builder.gep(address, [size_]), values[1])

    return build_intrinsic(types.void, (rows, types.int64, types.int64, even_row, odd_row), emit)


@intrinsic
def broadcast_int32(_: Any, value: Any, like: Any) -> Any:
    vector_type = Vector(types.int32, like.width)
    return build_intrinsic(
        vector_type, (types.int32, like), lambda b, value, _: broadcast_scalar(b, value, like.width)
    )


@intrinsic
def to_float32(_: Any, vector: Any) -> Any:
    vector_type = Vector(types.float32, vector.width)
    return build_intrinsic(
        vector_type,
        (vector,),
        lambda b, value: b.sitofp(value, ir.VectorType(F32, vector_type.width)),
    )


@intrinsic
def store_bytes(_: Any, pointer: Any, vector: Any) -> Any:
    """Stores the lowest byte of each lane."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        bits = bitcast_vector(builder, value, I32)
        emit_store(builder, address, builder.trunc(bits, ir.VectorType(I8, vector.width)))

    return build_intrinsic(types.void, (pointer, vector), emit)


_HAS_VNNI = get_cpu_target().has_feature("avx512vnni")
INPUT_WORDS = 1 if _HAS_VNNI else 2  # words per four inputs of `dot_bytes`


@intrinsic
def store_inputs(_: Any, pointer: Any, vector: Any) -> Any:
    """Stores int8 inputs for `dot_bytes`. Without VNNI they are int16, in the order 0, 2, 1, 3."""

    def emit(builder: Any, address: Any, value: Any) -> None:
        codes = builder.trunc(bitcast_vector(builder, value, I32), ir.VectorType(I8, vector.width))
        if not _HAS_VNNI:
            order = [
                group_start + n for group_start in range(0, vector.width, 4) for n in (0, 2, 1, 3)
            ]
            codes = shuffle_lanes(builder, codes, codes, order)
            codes = builder.sext(codes, ir.VectorType(I16, vector.width))
        emit_store(builder, address, codes)

    return build_intrinsic(types.void, (pointer, vector), emit)


@intrinsic
def dot_bytes(_: Any, sums: Any, left: Any, row: Any) -> Any:
    """Like `dot`, for four signed int8 inputs and a row of unsigned bytes."""
    width = sums.width

    def emit(builder: Any, accumulator: Any, inputs: Any, address: Any) -> Any:
        signed, unsigned = _load_operands(builder, width, inputs, address)
        if _HAS_VNNI:
            name = "llvm.x86.avx512.vpdpbusd.512"
            return _call_per_register(builder, name, 16, I8, accumulator, unsigned, signed)
        odd = _load_operands(builder, width, builder.gep(inputs, [I32(1)]), address)[0]
        signed, odd, unsigned = (
            bitcast_vector(builder, x, I16, 2 * width) for x in (signed, odd, unsigned)
        )
        splat = signed.type
        for pair in (
            (signed, builder.and_(unsigned, splat(255))),
            (odd, builder.lshr(unsigned, splat(8))),
        ):
            accumulator = builder.add(accumulator, _multiply_add_pairs(builder, *pair))
        return accumulator

    return build_intrinsic(sums, (sums, left, row), emit)


def _multiply_add_pairs(builder: Any, left: Any, right: Any) -> Any:
    """Multiplies int16 lanes and adds adjacent pairs, like `pmaddwd`."""
    count = left.type.count
    if get_cpu_target().has_feature("avx2"):
        parts = []
        for start in range(0, count, 16):
            operands = (
                shuffle_lanes(builder, x, x, [*range(start, start + 16)]) for x in (left, right)
            )
            parts.append(
                call_intrinsic(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(I32, 8), *operands)
            )
        return _concat_vectors(builder, parts)
    products = builder.mul(*(builder.sext(x, ir.VectorType(I32, count)) for x in (left, right)))
    return builder.add(
        *(shuffle_lanes(builder, products, products, [*range(n, count, 2)]) for n in (0, 1))
    )


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Prefetches into the L2 cache. Any address is safe."""

    def emit(builder: Any, address: Any) -> None:
        address = builder.bitcast(address, I8.as_pointer())
        call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    return build_intrinsic(types.void, (pointer,), emit)
