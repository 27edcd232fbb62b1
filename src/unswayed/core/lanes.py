"""Vector registers as a Numba type, for kernels that its compiler cannot vectorise by itself.

A value is LANES float32 numbers, with `+`, `-` and `*`. An array is its address, and nothing checks
an index.
"""

import operator
from functools import partial
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, registry

# Two registers, and as many rows of them as leave registers for a product's operands.
# Numba's cache is keyed by these features, so a cached kernel has the same sizes.
_FEATURES = registry.cpu_target.target_context.codegen().magic_tuple()[-1]
LANES, ROWS = (32, 8) if "+avx512f" in _FEATURES else (16, 6)

# With no reference counts, exceptions or spare wrappers, a kernel compiles sooner.
_LEAN: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
kernel: Any = numba.cfunc("void(int64, int64, CPointer(int64))", cache=True, **_LEAN)
_UNWRAPPED: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inlined: Any = numba.njit(forceinline=True, **_LEAN, **_UNWRAPPED)
_intrinsic: Any = extending.intrinsic

_INT16, _INT32, _INT64 = map(ir.IntType, (16, 32, 64))
_FLOATS, _WORDS, _HALVES = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), _INT32, _INT16))
_FUSING = ("contract",)
_INDEX = types.int64


class _Lanes(types.Type):
    pass


_LANES = _Lanes("Lanes")
extending.register_model(_Lanes)(partial(extending.models.PrimitiveModel, be_type=_FLOATS))


def _lowered(emit: Any) -> Any:
    """`emit(builder, *arguments)`, given each real number as lanes."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def plain(kind: Any, value: Any) -> Any:
            if isinstance(kind, types.Float):
                return _in_all_lanes(builder, context.cast(builder, value, kind, types.float32))
            return value

        return emit(builder, *map(plain, signature.args, arguments))

    return lower


def _in_all_lanes(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), value, _INT32(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _place(builder: Any, array: Any, at: Any, kind: Any = _FLOATS) -> Any:
    first = builder.inttoptr(array, kind.element.as_pointer())
    return builder.bitcast(builder.gep(first, [at]), kind.as_pointer())


def _read(builder: Any, array: Any, at: Any, kind: Any = _FLOATS) -> Any:
    return builder.load(_place(builder, array, at, kind), align=2)


def _write(builder: Any, array: Any, at: Any, value: Any) -> None:
    builder.store(value, _place(builder, array, at, value.type), align=2)


def _prefetch(builder: Any, address: Any) -> None:
    arguments = builder.inttoptr(address, cgutils.voidptr_t), *map(_INT32, (0, 3, 1))
    kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), arguments)


def _define(symbol: Any, emit: Any) -> None:
    extending.type_callable(symbol)(lambda _: lambda a, b: _LANES if b == _LANES else None)
    for left in (_Lanes, types.Float):
        lower = _lowered(lambda builder, a, b: emit(builder, a, b, flags=_FUSING))
        extending.lower_builtin(symbol, left, _Lanes)(lower)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)


@_intrinsic
def zeros(_: Any) -> Any:
    return _LANES(), _lowered(lambda builder: _FLOATS(None))


@_intrinsic(prefer_literal=True)
def unpack(_: Any, words: Any, count: Any) -> Any:
    """The first words of a kernel's job, as a tuple."""
    kind = ir.ArrayType(_INT64, count.literal_value).as_pointer()
    emit = _lowered(lambda builder, words, _: builder.load(builder.bitcast(words, kind)))
    return types.UniTuple(_INDEX, count.literal_value)(words, count), emit


@_intrinsic
def take_number(_: Any, counter: Any) -> Any:
    """Count up, giving each thread that asks another number."""
    emit = _lowered(lambda builder, at: builder.atomic_rmw("add", at, _INT64(1), "monotonic"))
    return _INDEX(counter), emit


@_intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    return _LANES(_INDEX, _INDEX), _lowered(_read)


@_intrinsic
def store(_: Any, array: Any, at: Any, value: Any) -> Any:
    return types.void(_INDEX, _INDEX, _LANES), _lowered(_write)


@_intrinsic
def load_sized(_: Any, array: Any, at: Any, size: Any) -> Any:
    """Load float32 if the size in bytes is 4, and bfloat16 if it is 2."""

    def emit(builder: Any, array: Any, at: Any, size: Any) -> Any:
        value = cgutils.alloca_once(builder, _FLOATS)
        with builder.if_else(builder.icmp_signed("==", size, _INT64(4))) as (wide, narrow):
            with wide:
                builder.store(_read(builder, array, at), value)
            with narrow:
                words = builder.zext(_read(builder, array, at, _HALVES), _WORDS)
                builder.store(builder.bitcast(builder.shl(words, _WORDS(16)), _FLOATS), value)
        return builder.load(value)

    return _LANES(_INDEX, _INDEX, _INDEX), _lowered(emit)


@_intrinsic
def store_sized(_: Any, array: Any, at: Any, size: Any, value: Any) -> Any:
    def emit(builder: Any, array: Any, at: Any, size: Any, value: Any) -> None:
        with builder.if_else(builder.icmp_signed("==", size, _INT64(4))) as (wide, narrow):
            with wide:
                _write(builder, array, at, value)
            with narrow:
                words = builder.add(builder.bitcast(value, _WORDS), _WORDS(0x8000))
                _write(builder, array, at, builder.trunc(builder.lshr(words, _WORDS(16)), _HALVES))

    return types.void(_INDEX, _INDEX, _INDEX, _LANES), _lowered(emit)


@_intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start to bring a line of memory into the second-level cache."""
    return types.void(_INDEX), _lowered(_prefetch)


@_intrinsic
def if_above(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a exceeds b or either is NaN."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_unordered(">", a, b), then, otherwise)

    return _LANES(a, b, then, otherwise), _lowered(emit)


@_intrinsic
def multiply(_: Any, array: Any, places: Any, squares: Any, adding: Any) -> Any:
    """Write or add a [ROWS, LANES] matrix product, whose sums stay in registers throughout.

    `places` are the indices of the result, of `squares` left factors that are [ROWS, LANES], and
    of as many right factors that are [LANES, LANES].
    """

    def emit(builder: Any, array: Any, places: Any, squares: Any, adding: Any) -> None:
        out, left, right, later = cgutils.unpack_tuple(builder, places)
        sums = {
            _INT64(row * LANES): cgutils.alloca_once_value(builder, _FLOATS(None))
            for row in range(ROWS)
        }

        def add(total: Any, term: Any) -> None:
            builder.store(builder.fadd(builder.load(total), term, flags=_FUSING), total)

        def entry(matrices: Any, height: int, stride: int) -> Any:
            first = builder.mul(square.index, _INT64(height * LANES))
            return builder.add(matrices, builder.add(first, builder.mul(k.index, _INT64(stride))))

        with (
            cgutils.for_range(builder, squares) as square,
            cgutils.for_range(builder, _INT64(LANES)) as k,
        ):
            column = builder.bitcast(
                _place(builder, array, entry(left, ROWS, 1)), _FLOATS.element.as_pointer()
            )
            line = _read(builder, array, entry(right, LANES, LANES))
            _prefetch(builder, builder.add(array, builder.mul(entry(later, ROWS, ROWS), _INT64(4))))
            for row, total in sums.items():
                factor = _in_all_lanes(builder, builder.load(builder.gep(column, [row])))
                add(total, builder.fmul(factor, line, flags=_FUSING))
        with builder.if_then(adding):
            for row, total in sums.items():
                add(total, _read(builder, array, builder.add(out, row)))
        for row, total in sums.items():
            _write(builder, array, builder.add(out, row), builder.load(total))

    return types.void(_INDEX, types.UniTuple(_INDEX, 4), _INDEX, types.boolean), _lowered(emit)
