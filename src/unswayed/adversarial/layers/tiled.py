"""The layer that runs Winograd's convolution, and the test of where it pays."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from unswayed.adversarial.layers.base import FixedConvolution, empty_images
from unswayed.adversarial.layers.winograd import POWERS, convolution, scratch_size
from unswayed.core.lanes import LANES, ROWS
from unswayed.core.threads import launch

# Multiplications in a call, below which a job may be too short to repay compiling.
_WORTH_COMPILING = 1 << 26
_MOST_TILES = 64


def tiling_pays(input: Tensor, weight: Tensor, dtype: torch.dtype, geometry: Any) -> bool:
    """Judged by size alone, so that a seed always gives the same run."""
    (stride, padding, dilation), (outputs, inputs, *taps) = geometry, weight.shape
    if taps != [3, 3] or max(*stride, *dilation) > 1 or max(padding) > 2:
        return False
    height, width = (max(side, 0) for side in _output_sides(input, padding))
    direct, tiles = 9 * len(input) * height * width, _tiles(len(input), height, width)
    if inputs % LANES or outputs % LANES or direct * inputs * outputs < _WORTH_COMPILING:
        return False
    if dtype == torch.bfloat16:
        if torch.cpu.get_capabilities().get("amx_bf16"):
            return False
        direct //= 2
    # Besides the products: transforms of the input, of the output and of the weights.
    return 36 * tiles * (1 + 12 / outputs + 12 / inputs + 12 / tiles) < direct


def _output_sides(input: Tensor, padding: Sequence[int]) -> tuple[int, int]:
    return input.shape[2] + 2 * padding[0] - 2, input.shape[3] + 2 * padding[1] - 2


def _tiles(count: int, height: int, width: int) -> int:
    return count * math.ceil(height / 4) * math.ceil(width / 4)


class TiledConvolution(FixedConvolution):
    """Reads and writes `dtype`, but always multiplies in float32."""

    gates = True
    packed: tuple[Tensor, Tensor] | None = None
    transposed: tuple[Tensor, Tensor] | None = None

    def forward(self, input: Tensor, added: Tensor | None, relu: bool) -> Tensor:
        self.packed = self.packed or _pack(self.weight, self.bias)
        return self._convolve(input, self.packed, self.padding, added=added, relu=relu)

    def backward(self, gradient: Tensor, shape: torch.Size, gate: Tensor | None) -> Tensor:
        self.transposed = self.transposed or _pack(self.weight.transpose(0, 1), None)
        return self._convolve(gradient, self.transposed, self.back_padding, gate=gate, flip=True)

    def _convolve(
        self,
        input: Tensor,
        packed: tuple[Tensor, Tensor],
        padding: Sequence[int],
        *,
        added: Tensor | None = None,
        gate: Tensor | None = None,
        relu: bool = False,
        flip: bool = False,
    ) -> Tensor:
        input = self.laid_out(input)
        count, inputs, *sides = input.shape
        outputs, (height, width) = len(packed[1]), _output_sides(input, padding)
        output = empty_images((count, outputs, height, width), input)
        extras = [None if t is None else self.laid_out(t.expand_as(output)) for t in (added, gate)]
        tiles, threads = _tiles(count, height, width), torch.get_num_threads()
        held, run = _task(tiles, outputs, threads)
        room, counter = scratch_size(held, inputs), POWERS.new_zeros(1, dtype=torch.int64)
        arrays = input, *extras, output, *packed, POWERS, POWERS.new_empty(threads, room), counter
        settings = room, flip, relu, held, run, tiles
        sizes = *sides, inputs, height, width, outputs, *padding
        launch(convolution(self.dtype), threads, *arrays, *settings, *sizes)
        return output


def _pack(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    packed = weight.float().unflatten(0, (-1, LANES)).movedim(1, -1).contiguous()
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return packed, bias.float().contiguous()


def _task(tiles: int, outputs: int, threads: int) -> tuple[int, int]:
    """How many tiles and output channels a thread takes at a time, so that all have as much."""
    blocks = math.ceil(tiles / _MOST_TILES)
    runs = max(threads // blocks, 1)
    blocks = math.ceil(blocks * runs / threads) * threads // runs
    return math.ceil(tiles / blocks / ROWS) * ROWS, math.ceil(outputs / runs / LANES) * LANES
