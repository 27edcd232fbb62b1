"""A 3×3 convolution with a quarter of the multiplications (Lavin and Gray, CVPR 2016).

Each 6×6 tile of the input is transformed, its 36 positions go through 36 matrix products, and the
results are transformed back to a 4×4 tile. All of it stays in one core's cache. The interpolation
points are 0, ±1/√2, ±√2 and ∞, which round to about one part in a million.
"""

from typing import Any

import numpy as np

from unswayed.core.lanes import (
    LANES,
    ROWS,
    if_above,
    inlined,
    kernel,
    load,
    load_sized,
    multiply,
    prefetch,
    store,
    store_sized,
    take_number,
    unpack,
    zeros,
)

_A, _B = 0.5**0.5, 2**0.5
_POWERS = np.array([*([1, p, p * p] for p in (0, _A, -_A, _B, -_B)), [0, 0, 1]], np.float32)
# Input channels whose transformed weights are held at once.
_DEPTH = 64
# The stretches of scratch memory: one tile, the weights of six positions, and then the rest.
# Each has spare lanes, so that they do not compete for the same places in the cache.
_WEIGHTS, _WEIGHTS_STEP = 36 * LANES, (_DEPTH + 1) * LANES
_SUMS = _WEIGHTS + 6 * _WEIGHTS_STEP


def scratch_size(tiles: int, channels: int) -> int:
    return _SUMS + 36 * ((tiles + ROWS) * (LANES + channels) + 2 * LANES)


@inlined
def _load6(array: int, at: int, step: int) -> Any:
    a, b, c = load(array, at), load(array, at + step), load(array, at + 2 * step)
    return (
        a,
        b,
        c,
        load(array, at + 3 * step),
        load(array, at + 4 * step),
        load(array, at + 5 * step),
    )


@inlined
def _store6(array: int, at: int, step: int, values: Any) -> None:
    for i in range(6):
        store(array, at + i * step, values[i])


@inlined
def _from_pixels(pixels: Any) -> Any:
    a, b, c, d, e, f = pixels
    p, q, r, s = e - 2.0 * c, d - 2.0 * b, e - 0.5 * c, d - 0.5 * b
    return a - 2.5 * c + e, p + _A * q, p - _A * q, r + _B * s, r - _B * s, b - 2.5 * d + f


@inlined
def _from_taps(a: Any, b: Any, c: Any) -> Any:
    p, q = a + 0.5 * c, a + 2.0 * c
    return a, p + _A * b, p - _A * b, q + _B * b, q - _B * b, c


@inlined
def _to_pixels(sums: Any) -> Any:
    a, b, c, d, e, f = sums
    p, q, r, s = b + c, b - c, d + e, d - e
    first, last = a - 2 / 3 * p + 1 / 6 * r, f + _B / 3 * s - _A / 3 * q
    return first, _B / 6 * s - 2 * _A / 3 * q, 1 / 3 * (r - p), last


@inlined
def _spread_tile(image: int, shape: Any, corner: Any, scratch: int, to: int, step: int) -> None:
    """Transform the tile at `corner`, and write its 36 positions `step` apart."""
    (height, width, channels, size), (number, top, left) = shape, corner
    for channel in range(0, channels, LANES):
        for i in range(6):
            at = ((number * height + top + i) * width + left) * channels + channel
            row = image, at, channels, size, -left, width - left if 0 <= top + i < height else 0
            a, b, c = _pixel(row, 0), _pixel(row, 1), _pixel(row, 2)
            line = _from_pixels((a, b, c, _pixel(row, 3), _pixel(row, 4), _pixel(row, 5)))
            _store6(scratch, 6 * i * LANES, LANES, line)
        for j in range(6):
            column = _from_pixels(_load6(scratch, j * LANES, 6 * LANES))
            _store6(scratch, to + channel * ROWS + j * step, 6 * step, column)


@inlined
def _pixel(row: Any, j: int) -> Any:
    image, at, step, size, first, end = row
    return load_sized(image, at + j * step, size) if first <= j < end else zeros()


@inlined
def _spread_weights(weight: int, start: int, flip: int, depth: int, i: int, scratch: int) -> None:
    """Row i of the transformed weights. Made afresh, they cost less than read from memory."""
    p, q, r = _POWERS[i, 0], _POWERS[i, 1], _POWERS[i, 2]
    start, step = (start + 8 * LANES, -LANES) if flip else (start, LANES)
    for channel in range(depth):
        at = start + 9 * channel * LANES
        a, b, c, d, e, f = _load6(weight, at, step)
        taps = _from_taps(
            p * a + q * d + r * load(weight, at + 6 * step),
            p * b + q * e + r * load(weight, at + 7 * step),
            p * c + q * f + r * load(weight, at + 8 * step),
        )
        _store6(scratch, _WEIGHTS + channel * LANES, _WEIGHTS_STEP, taps)


@inlined
def _corner(tile: int, height: int, width: int) -> Any:
    """The example, and the row and column at which a tile of the output starts."""
    down, across = (height + 3) // 4, (width + 3) // 4
    return tile // (down * across), tile // across % down * 4, tile % across * 4


@inlined
def _fetch_row(array: int, shape: Any, tile: int, i: int, output: int) -> None:
    height, width, outputs, size = shape
    number, top, left = _corner(tile, height, width)
    for j in range(4):
        at = ((number * height + top + i) * width + left + j) * outputs + output
        prefetch(array + size * at)
        prefetch(array + size * (at + LANES - 1))


@inlined
def _write_tile(arrays: Any, shape: Any, tile: int, output: int, sums: Any) -> None:
    """Transform 36 sums back to pixels, and finish those."""
    (out, bias, added, relu, gate), (height, width, outputs, size) = arrays, shape
    (scratch, start, step), (number, top, left) = sums, _corner(tile, height, width)
    for j in range(6):
        column = _to_pixels(_load6(scratch, start + j * step, 6 * step))
        for i in range(4):
            store(scratch, (6 * i + j) * LANES, column[i])
    for i in range(min(4, height - top)):
        line = _to_pixels(_load6(scratch, 6 * i * LANES, LANES))
        for j in range(4):
            if left + j < width:
                at = ((number * height + top + i) * width + left + j) * outputs + output
                value = line[j] + load(bias, output)
                if added:
                    value = value + load_sized(added, at, size)
                if relu or gate:
                    sign = value if relu else load_sized(gate, at, size)
                    value = if_above(sign, zeros(), value, zeros())
                store_sized(out, at, size, value)


@kernel
def convolve(thread: int, _: int, job: Any) -> None:
    """Each thread takes tasks of `held` tiles and `run` output channels, until none is left.

    The weight is [outputs / LANES, inputs, 9, LANES], and `flip` reverses its taps. The images are
    channels-last, with `size` bytes to a value. `added` and `gate` may be null, and the output is
    zero wherever the gate is.
    """
    (
        _, image, weight, bias, flip, added, gate, out, scratch, room, size, relu, held, run, tiles,
        image_height, image_width, inputs, pad_top, pad_left, height, width, outputs,
    ) = unpack(job, 23)  # fmt: skip
    image_shape, shape = (image_height, image_width, inputs, size), (height, width, outputs, size)
    scratch, runs = scratch + 4 * room * thread, (outputs + run - 1) // run
    while True:
        task = take_number(job)
        first, least = task // runs * held, task % runs * run
        if first >= tiles:
            return
        count = min(held, tiles - first)
        rows = (count + ROWS - 1) // ROWS * ROWS
        sums_step, tiles_step = (rows + 1) * LANES, rows * inputs + LANES
        spread = _SUMS + 36 * sums_step
        for row in range(rows):  # Spare rows repeat a tile, since stale bits can be slow numbers.
            number, top, left = _corner(first + min(row, count - 1), height, width)
            to = spread + row // ROWS * ROWS * inputs + row % ROWS * LANES
            corner = number, top - pad_top, left - pad_left
            _spread_tile(image, image_shape, corner, scratch, to, tiles_step)
        for output in range(least, min(least + run, outputs), LANES):
            for channel in range(0, inputs, _DEPTH):
                depth = min(_DEPTH, inputs - channel)
                start = 9 * (output * inputs + channel * LANES)
                later = weight + 4 * (start + 9 * depth * LANES)
                lines = depth * ROWS * LANES // (64 * rows)
                for position in range(36):
                    if position % 6 == 0:
                        _spread_weights(weight, start, flip, depth, position // 6, scratch)
                    for row in range(0, rows, ROWS):
                        # Memory idles during the products, so ask it for what comes after them.
                        for _ in range(lines):
                            prefetch(later)
                            later += 64
                        if channel + depth == inputs and position < 4 * ROWS:
                            tile, i = first + row + position // 4, position % 4
                            _fetch_row(out, shape, tile, i, output)
                            _fetch_row(added or gate or out, shape, tile, i, output)
                        left = spread + position * tiles_step + row * inputs + channel * ROWS
                        right = _WEIGHTS + position % 6 * _WEIGHTS_STEP
                        to = _SUMS + position * sums_step + row * LANES
                        places = to, left, right, left + tiles_step
                        multiply(scratch, places, depth // LANES, channel > 0)
            for row in range(count):
                sums = scratch, _SUMS + row * LANES, sums_step
                _write_tile((out, bias, added, relu, gate), shape, first + row, output, sums)
