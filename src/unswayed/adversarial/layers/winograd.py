"""A 3×3 convolution with a quarter of the multiplications (Lavin and Gray, CVPR 2016).

Each 6×6 tile of the input is transformed, its 36 positions go through 36 matrix products, and the
results are transformed back to a 4×4 tile. All of it stays in one core's cache. The interpolation
points are 0, ±1/√2, ±√2 and ∞, which round to about one part in a million.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from unswayed.core.lanes import (
    CACHE_LINE,
    LANES,
    ROWS,
    Array,
    Int,
    Kernel,
    Lanes,
    Sum,
    least,
    span,
    take_number,
    when,
    where,
    zeros,
)

_A, _B = 0.5**0.5, 2**0.5
# Row i weighs a filter's three taps for the i-th interpolation point.
POWERS = torch.tensor(
    [*([1, p, p * p] for p in (0, _A, -_A, _B, -_B)), [0, 0, 1]], dtype=torch.float32, device="cpu"
)
# Input channels whose transformed weights are held at once.
_DEPTH = 64
# Scratch memory holds one tile, six positions' weights, the sums, and the transformed tiles.
# Each position has spare lanes, so that they do not compete for the same places in the cache.
_WEIGHTS, _WEIGHTS_STEP = 36 * LANES, (_DEPTH + 1) * LANES
_SUMS = _WEIGHTS + 6 * _WEIGHTS_STEP


def scratch_size(tiles: int, channels: int) -> int:
    return _SUMS + 36 * (tiles * (LANES + channels) + 2 * LANES)


def _from_pixels(a: Lanes, b: Lanes, c: Lanes, d: Lanes, e: Lanes, f: Lanes) -> list[Lanes]:
    p, q, r, s = e - 2.0 * c, d - 2.0 * b, e - 0.5 * c, d - 0.5 * b
    return [a - 2.5 * c + e, p + _A * q, p - _A * q, r + _B * s, r - _B * s, b - 2.5 * d + f]


def _from_taps(a: Lanes, b: Lanes, c: Lanes) -> list[Lanes]:
    p, q = a + 0.5 * c, a + 2.0 * c
    return [a, p + _A * b, p - _A * b, q + _B * b, q - _B * b, c]


def _to_pixels(a: Lanes, b: Lanes, c: Lanes, d: Lanes, e: Lanes, f: Lanes) -> list[Lanes]:
    p, q, r, s = b + c, b - c, d + e, d - e
    first, last = a - 2 / 3 * p + 1 / 6 * r, f + _B / 3 * s - _A / 3 * q
    return [first, _B / 6 * s - 2 * _A / 3 * q, 1 / 3 * (r - p), last]


def _six(array: Array, at: Any, step: Any) -> list[Lanes]:
    return [array[at + i * step] for i in range(6)]


def _put(array: Array, at: Any, step: Any, values: list[Lanes]) -> None:
    for i, value in enumerate(values):
        array[at + i * step] = value


class _Shape(NamedTuple):
    height: Int
    width: Int
    channels: Int

    def at(self, number: Int, row: Int, column: Int) -> Int:
        return ((number * self.height + row) * self.width + column) * self.channels

    def corner(self, tile: Int) -> tuple[Int, Int, Int]:
        """The example, and the row and column at which a tile starts."""
        down, across = (self.height + 3) // 4, (self.width + 3) // 4
        return tile // (down * across), tile // across % down * 4, tile % across * 4


def _spread_tile(
    image: Array, shape: _Shape, corner: Any, spare: Array, to: Array, step: Int
) -> None:
    """Transform the tile at `corner`, and write its 36 positions `step` apart."""
    number, top, left = corner
    across = [(left + j >= 0) & (left + j < shape.width) for j in range(6)]
    for channel in span(0, shape.channels, LANES):
        for i in span(0, 6):
            at = shape.at(number, top + i, left) + channel
            inside = (top + i >= 0) & (top + i < shape.height)
            line = (image.get(at + j * shape.channels, inside & across[j]) for j in range(6))
            _put(spare, 6 * i * LANES, LANES, _from_pixels(*line))
        for j in span(0, 6):
            column = _from_pixels(*_six(spare, j * LANES, 6 * LANES))
            _put(to, channel * ROWS + j * step, 6 * step, column)


def _spread_weights(weight: Array, flip: Int, depth: Int, powers: Array, to: Array) -> None:
    """One row of the transformed weights. Made afresh, they cost less than read from memory."""
    p, q, r = map(powers.one, range(3))
    taps = [weight + where(flip > 0, 8 - tap, tap) * LANES for tap in range(9)]
    for channel in span(0, depth):
        a = [tap[9 * channel * LANES] for tap in taps]
        row = _from_taps(*(p * a[j] + q * a[3 + j] + r * a[6 + j] for j in range(3)))
        _put(to, channel * LANES, _WEIGHTS_STEP, row)


def _multiply(out: Array, left: Array, right: Array, depth: Int, adding: Int, later: Array) -> None:
    """Write or add the product of [depth / LANES, ROWS, LANES] and [depth, LANES]."""
    sums = [Sum(zeros()) for _ in range(ROWS)]
    for first in span(0, depth, LANES):
        for k in span(0, LANES):
            line = right[(first + k) * LANES]
            later.prefetch((first + k) * ROWS)
            for row, running in enumerate(sums):
                running.add((left + (first * ROWS + k)).one(row * LANES) * line)
    with when(adding):
        for row, running in enumerate(sums):
            running.add(out[row * LANES])
    _put(out, 0, LANES, [running.total for running in sums])


class _Output(NamedTuple):
    """`added` and `gate` may be null. The output is zero wherever the gate is."""

    values: Array
    shape: _Shape
    bias: Array
    added: Array
    relu: Int
    gate: Array

    def prefetch(self, tile: Int, i: Int, channel: Int) -> None:
        number, top, left = self.shape.corner(tile)
        extra = self.added.address | self.gate.address
        extra = Array(where(extra > 0, extra, self.values.address), self.values.dtype)
        for j in span(0, 4):
            at = self.shape.at(number, top + i, left + j) + channel
            for array in (self.values, extra):
                for offset in range(0, LANES, CACHE_LINE // array.dtype.itemsize):
                    array.prefetch(at + offset)

    def write(self, tile: Int, channel: Int, sums: Array, step: Int, spare: Array) -> None:
        """Transform a tile's 36 sums back to pixels, and finish those."""
        number, top, left = self.shape.corner(tile)
        adds, gated = self.added.address > 0, self.gate.address > 0
        for column in span(0, 6):
            _put(spare, column * LANES, 6 * LANES, _to_pixels(*_six(sums, column * step, 6 * step)))
        for i in span(0, least(self.shape.height - top, 4)):
            for j, pixel in enumerate(_to_pixels(*_six(spare, 6 * i * LANES, LANES))):
                with when(left + j < self.shape.width):
                    at = self.shape.at(number, top + i, left + j) + channel
                    value = pixel + self.bias[channel] + self.added.get(at, adds)
                    sign = where(gated, self.gate.get(at, gated), where(self.relu > 0, value, 1.0))
                    self.values[at] = where(sign > 0.0, value, 0.0)


class _Input(NamedTuple):
    """The weight is [outputs / LANES, inputs, 9, LANES], and `flip` reverses its taps."""

    values: Array
    shape: _Shape
    padding: Sequence[Int]
    weight: Array
    flip: Int
    powers: Array


class _Task:
    """Some tiles, transformed, from which any output channels can be made."""

    def __init__(
        self, input: _Input, output: _Output, scratch: Array, first: Int, count: Int
    ) -> None:
        self.input, self.output, self.first, self.count = input, output, first, count
        self.rows, inputs = (count + ROWS - 1) // ROWS * ROWS, input.shape.channels
        self.spare, self.weights, self.sums = scratch, scratch + _WEIGHTS, scratch + _SUMS
        self.sums_step, self.tiles_step = (self.rows + 1) * LANES, self.rows * inputs + LANES
        self.tiles = self.sums + 36 * self.sums_step
        # Spare rows repeat a tile, since stale bits can be slow numbers.
        for row in span(0, self.rows):
            number, top, left = output.shape.corner(first + least(row, count - 1))
            corner = number, top - input.padding[0], left - input.padding[1]
            to = self.tiles + (row // ROWS * ROWS * inputs + row % ROWS * LANES)
            _spread_tile(input.values, input.shape, corner, self.spare, to, self.tiles_step)

    def make(self, channel: Int) -> None:
        """Write LANES output channels."""
        for start in span(0, self.input.shape.channels, _DEPTH):
            self._sum_over(start, channel)
        for row in span(0, self.count):
            sums = self.sums + row * LANES
            self.output.write(self.first + row, channel, sums, self.sums_step, self.spare)

    def _sum_over(self, start: Int, channel: Int) -> None:
        input, inputs = self.input, self.input.shape.channels
        depth = least(inputs - start, _DEPTH)
        weight = input.weight + 9 * (channel * inputs + start * LANES)
        share = depth * LANES * ROWS // (4 * self.rows)
        for position in span(0, 36):
            with when(position % 6 < 1):
                powers = input.powers + position // 6 * 3
                _spread_weights(weight, input.flip, depth, powers, self.weights)
            for row in span(0, self.rows, ROWS):
                # Memory idles during the products, so ask it for the next weights and the output.
                later = 9 * depth * LANES + (position * self.rows + row) // ROWS * share
                for at in span(later, later + share, CACHE_LINE // 4):
                    weight.prefetch(at)
                with when((start + depth >= inputs) & (position < 4 * ROWS)):
                    self.output.prefetch(self.first + row + position // 4, position % 4, channel)
                left = self.tiles + (position * self.tiles_step + row * inputs + start * ROWS)
                right = self.weights + position % 6 * _WEIGHTS_STEP
                out = self.sums + (position * self.sums_step + row * LANES)
                _multiply(out, left, right, depth, start > 0, left + self.tiles_step)


@functools.cache
def convolution(dtype: torch.dtype) -> Kernel:
    """Each thread takes `held` tiles and `run` output channels at a time, until none is left.

    The images are channels-last, and of this type.
    """

    def convolve(thread: Int, _: Int, *job: Int) -> None:
        image, added, gate, out = (Array(address, dtype) for address in job[:4])
        weight, bias, powers, scratch = map(Array, job[4:8])
        counter, room, flip, relu, held, run, tiles, *sizes = job[8:]
        input = _Input(image, _Shape(*sizes[:3]), sizes[6:], weight, flip, powers)
        output = _Output(out, _Shape(*sizes[3:6]), bias, added, relu, gate)
        runs = (output.shape.channels + run - 1) // run
        for _ in span(0, tasks := (tiles + held - 1) // held * runs):
            number = take_number(counter)
            first, lowest = number // runs * held, number % runs * run
            with when(number < tasks):
                task = _Task(
                    input, output, scratch + room * thread, first, least(held, tiles - first)
                )
                for channel in span(lowest, least(lowest + run, output.shape.channels), LANES):
                    task.make(channel)

    return Kernel(convolve, words=23)
