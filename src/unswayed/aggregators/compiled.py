"""Numba kernels for large CPU inputs. Compiled once, then cached on disk."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

# Columns at a time, so that a few rows of them stay in the first-level cache.
_WIDTH = 256
_CACHE_LINE = 64
# Triples of rows that stay in the first-level cache while all others pass by.
_PANEL = 4
_intrinsic: Any = numba.extending.intrinsic


def _compiled(**options: Any) -> Any:
    def compile(function: Any) -> Any:
        try:
            return numba.njit(function, nogil=True, cache=True, **options)
        except RuntimeError:  # No folder can be written, as in a read-only container.
            return numba.njit(function, nogil=True, **options)

    return compile


@_intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        arguments = pointer, *map(ir.IntType(32), (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), arguments)

    return numba.void(numba.int64), emit


@_compiled()
def _aligned_zeros(size: int) -> Any:
    """A load that straddles two cache lines costs two."""
    values = np.zeros(size + _CACHE_LINE // 8)
    skip = (_CACHE_LINE - np.int64(values.ctypes.data) % _CACHE_LINE) // 8
    return values[skip : skip + size]


@_compiled(fastmath={"reassoc", "contract"})
def gram(rows: Any, last: Any, other: Any, begin: int, end: int) -> Any:
    """The float64 Gram matrix of the rows and `last`, and their products with `other`.

    BLAS is several times slower on so few rows. Nine sums at once keep the loads few.
    """
    count = len(rows) + 1
    triples = (count + 2) // 3
    block = _aligned_zeros(3 * triples * _WIDTH).reshape(3 * triples, _WIDTH)
    sums, along = np.zeros((3 * triples, 3 * triples + 1)), np.zeros(count)
    lines = _WIDTH * rows.itemsize // _CACHE_LINE
    share = len(rows) * lines // (triples * (triples + 1) // 2) + 1
    for start in range(begin, end, _WIDTH):
        stop = min(start + _WIDTH, end)
        if stop - start < _WIDTH:
            block[:] = 0
        for i in range(count if len(last) else count - 1):
            source = rows[i, start:stop] if i < count - 1 else last[start:stop]
            for k in range(len(source)):
                block[i, k] = source[k]
        beside = other[start:stop]
        for i in range(count):
            total = 0.0
            for k in range(len(beside)):
                total += block[i, k] * beside[k]
            along[i] += total
        later, row, line = np.int64(rows.ctypes.data) + stop * rows.itemsize, 0, 0
        for panel in range(0, triples, _PANEL):
            for right in range(min(panel + _PANEL, triples)):
                for left in range(max(panel, right), min(panel + _PANEL, triples)):
                    # Memory idles during the products, so ask it for the next columns.
                    for _ in range(share if row < len(rows) else 0):
                        _prefetch(later + row * rows.strides[0] + line * _CACHE_LINE)
                        row, line = (row + 1, 0) if line + 1 == lines else (row, line + 1)
                    i, j = 3 * max(left, 0), 3 * max(right, 0)  # So no index is tested for sign.
                    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = s8 = 0.0
                    for k in range(_WIDTH):
                        a0, a1, a2 = block[i, k], block[i + 1, k], block[i + 2, k]
                        b0, b1, b2 = block[j, k], block[j + 1, k], block[j + 2, k]
                        s0, s1, s2 = s0 + a0 * b0, s1 + a0 * b1, s2 + a0 * b2
                        s3, s4, s5 = s3 + a1 * b0, s4 + a1 * b1, s5 + a1 * b2
                        s6, s7, s8 = s6 + a2 * b0, s7 + a2 * b1, s8 + a2 * b2
                    for position, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7, s8)):
                        sums[i + position // 3, j + position % 3] += total
    for i in range(count):
        for j in range(i):
            sums[j, i] = sums[i, j]
        sums[i, count] = along[i]
    return sums[:count, : count + 1]


@_compiled(fastmath={"reassoc", "contract"})
def squared_distances(rows: Any, point: Any, begin: int, end: int) -> Any:
    """Each row's float64 squared distance from `point`, or from zero, over a range of columns."""
    sums = np.zeros(len(rows))
    other = point[begin:end] if len(point) else np.zeros(end - begin, point.dtype)
    for i in range(len(rows)):
        row, total = rows[i, begin:end], 0.0
        for k in range(len(row)):
            total += (np.float64(row[k]) - np.float64(other[k])) ** 2
        sums[i] = total
    return sums


@_compiled(fastmath={"contract"})
def weighted_sum(rows: Any, used: Any, weights: Any, out: Any, begin: int, end: int) -> None:
    """Sum the `used` rows, four at a time and a multiple of four in all, into zeros."""
    for start in range(begin, end, 16 * _WIDTH):
        stop = min(start + 16 * _WIDTH, end)
        total = out[start:stop]
        for i in range(0, len(used), 4):
            a, b = rows[used[i], start:stop], rows[used[i + 1], start:stop]
            c, d = rows[used[i + 2], start:stop], rows[used[i + 3], start:stop]
            p, q, r, s = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
            for k in range(len(total)):
                total[k] += p * a[k] + q * b[k] + r * c[k] + s * d[k]


@_compiled(fastmath=True)
def sort_columns(rows: Any, network: Any) -> None:
    """Sort every column of finite values in place, comparing whole runs of columns at once."""
    for start in range(0, rows.shape[1], _WIDTH):
        for step in range(len(network)):
            low = rows[network[step, 0], start : start + _WIDTH]
            high = rows[network[step, 1], start : start + _WIDTH]
            for k in range(len(low)):
                a, b = low[k], high[k]
                low[k], high[k] = min(a, b), max(a, b)
