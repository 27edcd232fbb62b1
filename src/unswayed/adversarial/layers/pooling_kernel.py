"""The maximum of each 2×2 window, and its gradient, with no table of indices between them."""

from typing import Any

from unswayed.core.lanes import (
    LANES,
    if_above,
    kernel,
    load_sized,
    store_sized,
    unpack,
    zeros,
)


@kernel
def pool(begin: int, end: int, job: Any) -> None:
    """Over a range of the pooled rows. Given a gradient in them, it writes that in the image.

    The arrays are channels-last, with `size` bytes to a value. As in PyTorch, the first of equal
    values takes the gradient. With `gated`, a value of zero takes none.
    """
    image, gradient, out, size, gated, height, width, channels = unpack(job, 8)
    none, below = zeros(), width * channels
    for row in range(begin, end):
        top = (row // (height // 2) * height + row % (height // 2) * 2) * below
        for column in range(width // 2):
            for channel in range(0, channels, LANES):
                at = top + 2 * column * channels + channel
                pooled = (row * (width // 2) + column) * channels + channel
                a, b = load_sized(image, at, size), load_sized(image, at + channels, size)
                c = load_sized(image, at + below, size)
                d = load_sized(image, at + below + channels, size)
                upper, lower = if_above(b, a, b, a), if_above(d, c, d, c)
                most = if_above(lower, upper, lower, upper)
                if not gradient:
                    store_sized(out, pooled, size, most)
                    continue
                pull = load_sized(gradient, pooled, size)
                pull = if_above(most, none, pull, none) if gated else pull
                up, down = if_above(lower, upper, none, pull), if_above(lower, upper, pull, none)
                store_sized(out, at, size, if_above(b, a, none, up))
                store_sized(out, at + channels, size, if_above(b, a, up, none))
                store_sized(out, at + below, size, if_above(d, c, none, down))
                store_sized(out, at + below + channels, size, if_above(d, c, down, none))
