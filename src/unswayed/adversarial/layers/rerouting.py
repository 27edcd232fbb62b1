"""Swap a model's calls for fixed layers while it runs, and skip the calls that those took over."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from unswayed.adversarial.layers.base import FixedLayer
from unswayed.adversarial.layers.cudnn import RectifiedConvolution, can_fuse
from unswayed.adversarial.layers.fusion import DESCRIPTIONS, NORMS, RELUS, SUMS, Functions, Fusion
from unswayed.adversarial.layers.onednn import FixedLinear, PackedConvolution, is_usual
from unswayed.adversarial.layers.pooling import Halve, halves
from unswayed.adversarial.layers.tiled import TiledConvolution, tiling_pays
from unswayed.core.fastpath import FastLayers, is_small
from unswayed.core.products import has_onednn, is_large_product

_is_batched = torch._C._functorch.is_functorch_wrapped_tensor


class FrozenLayers(FastLayers):
    """Prepares each weight once for all the steps of a search.

    Attributes:
        misled: Whether a pass left the path on which the fusions were found, and so was wrong.
    """

    def __init__(self, low_precision: bool, fusions: dict[int, Fusion]) -> None:
        super().__init__(low_precision)
        self.fusions, self.added = fusions, {fusion.adds for fusion in fusions.values()}
        self.weights: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self.fixed: dict[Any, tuple[FixedLayer, Tensor, Tensor | None]] = {}
        # Within a pass: the outputs that have had steps done ahead, and those yet to be added.
        self.ahead: dict[int, tuple[Tensor, list[Functions], Tensor | None]] = {}
        self.outputs: dict[int | None, Tensor] = {}
        self.position, self.misled = 0, False
        self.routes |= {F.linear: self.linear, F.max_pool2d: self.max_pool}

    def __exit__(self, *error: Any) -> None:
        self.position, self.misled = 0, self.misled or bool(self.ahead)
        self.ahead.clear()
        self.outputs.clear()
        super().__exit__(*error)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not self.ahead:
            return super().__torch_function__(func, types, args, kwargs)
        for argument in args[:2]:
            output, done, added = self.ahead.get(id(argument), (None, [], None))
            if done and func in done[0]:
                self.misled |= done.pop(0) is SUMS and all(term is not added for term in args)
                if not done:
                    del self.ahead[id(output)]
                return output
        early = any(id(leaf) in self.ahead for leaf in tree_leaves((args, kwargs)))
        result = super().__torch_function__(func, types, args, kwargs)
        self.misled |= early and not isinstance(result, DESCRIPTIONS)
        return result

    def prepared(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        if not isinstance(weight, nn.Parameter):  # Computed in this pass, perhaps from the input.
            return super().prepared(weight, dtype)
        key = id(weight), dtype
        if key not in self.weights:
            self.weights[key] = weight, super().prepared(weight.detach(), dtype)
        return self.weights[key][1]

    def convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any, **named: Any
    ) -> Tensor:
        position, self.position = self.position, self.position + 1
        fusion = self.fusions.get(position)
        if fusion is None or fusion.weight is not weight:
            fusion = Fusion(weight, bias)
        (weight, bias), done = fusion.folded, [NORMS] * (fusion.norm is not None)
        added = self.outputs.get(fusion.adds)
        relu = fusion.relu and (fusion.adds is None or added is not None)
        layer = self._convolution(input, weight, bias, rest, relu)
        if layer:
            output = layer(input, added, relu)
            done += [SUMS] * (added is not None) + [RELUS] * relu
        else:
            output = super().convolve(input, weight, bias, *rest, **named)
        if position in self.added and (RELUS in done or fusion.adds is None):
            if fusion.relu and not layer:  # A later convolution adds the finished output.
                output, done = output.relu_(), [*done, RELUS]
            self.outputs[position] = output
        if done:
            self.ahead[id(output)] = output, done, added
        return output

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        large = input.ndim >= 2 and weight.ndim == 2 and is_large_product(input, weight)
        if large and self._packable(input, weight, bias):
            dtype = weight.dtype if is_small(weight) else self.dtype_for(weight)
            layer = self._fixed(FixedLinear, weight, bias, dtype)
            if input.ndim == 2:
                return layer(input)
            return layer(input.flatten(0, -2)).unflatten(0, input.shape[:-1])
        return super().linear(input, weight, bias)

    def max_pool(self, input: Tensor, *rest: Any, **named: Any) -> Any:
        if _suits_kernels(input, input.dtype) and halves(*rest, **named, input=input):
            return Halve.apply(input)
        return F.max_pool2d(input, *rest, **named)

    def _convolution(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, rest: Sequence[Any], relu: bool
    ) -> FixedLayer | None:
        if not is_usual(input, rest) or input.shape[1] != weight.shape[1]:
            return None
        geometry, dtype = rest[:3], self.dtype_for(weight)
        if self._packable(input, weight, bias):
            tiled = tiling_pays(input, weight, dtype, geometry)
            kind = TiledConvolution if tiled else PackedConvolution
            return self._fixed(kind, weight, bias, dtype, geometry)
        if relu and can_fuse(input, weight) and not _is_batched(input):
            return self._fixed(RectifiedConvolution, weight, bias, dtype, geometry)
        return None

    def _packable(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        own = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
        return own and _suits_kernels(input, self.dtype_for(weight))

    def _fixed(self, kind: Any, weight: Tensor, bias: Tensor | None, *settings: Any) -> FixedLayer:
        key = kind, id(weight), id(bias), settings
        if key not in self.fixed:
            layer = kind(weight, bias, *settings)
            self.fixed[key] = layer, weight, bias  # While they live, their ids are not reused.
        return self.fixed[key][0]


def _suits_kernels(input: Tensor, dtype: torch.dtype) -> bool:
    return type(input) is Tensor and input.is_cpu and has_onednn(dtype) and not _is_batched(input)
