"""A GPU kernel that sorts each column of a few rows in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VALUES_AT_ONCE = 4096


@triton.jit(do_not_specialize=["count", "length", "stride"])
def _sort(source, ordered, count, length, stride, ROWS: tl.constexpr, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    column = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[:, None]
    row = tl.arange(0, ROWS)[None, :].to(tl.int64)
    inside = (column < length) & (row < count)
    values = tl.load(source + row * stride + column, inside, float("inf"))
    tl.store(ordered + row * length + column, tl.sort(values, 1), inside)


def sort_columns(block: Tensor) -> Tensor:
    """The values must be finite, and adjacent in memory along each row."""
    (count, length), ordered = block.shape, block.new_empty(block.shape)
    rows = triton.next_power_of_2(count)
    width = _VALUES_AT_ONCE // rows
    with torch.cuda.device(block.device):
        _sort[(triton.cdiv(length, width),)](
            block, ordered, count, length, block.stride(0), rows, width
        )
    return ordered
