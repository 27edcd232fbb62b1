"""What the fixed layers share: a fused sum and ReLU, and their place in autograd."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class FixedLayer(ABC):
    """Computes in `dtype`. It lays its weight out on first use, once for each direction."""

    # Whether `backward` heeds its gate.
    gates = False

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight, self.dtype = weight.detach(), dtype
        self.bias = None if bias is None else bias.detach()

    def __call__(self, input: Tensor, added: Tensor | None = None, relu: bool = False) -> Tensor:
        """The layer's output, then plus `added`, then through a ReLU."""
        if torch.is_grad_enabled():
            return _Through.apply(input, added, self, relu)
        return self.forward(input, added, relu)

    def laid_out(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype)

    def lay_out_weights(self) -> None:
        """Only the first call copies."""
        self.weight = self.laid_out(self.weight)
        self.bias = None if self.bias is None else self.bias.to(self.dtype)

    @abstractmethod
    def forward(self, input: Tensor, added: Tensor | None, relu: bool) -> Tensor: ...

    @abstractmethod
    def plain_backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        """The gradient in an input of this shape, by calls that autograd can follow."""

    def backward(self, gradient: Tensor, shape: torch.Size, gate: Tensor | None) -> Tensor:
        """As `plain_backward`. A layer that `gates` gives zero wherever `gate` is zero."""
        return self.plain_backward(gradient, shape)


class FixedConvolution(FixedLayer):
    """A convolution with one group. `geometry` is its stride, padding and dilation."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, geometry: Sequence[Any]
    ) -> None:
        super().__init__(weight, bias, dtype)
        self.stride, self.padding, self.dilation = map(list, geometry)
        sides = zip(self.dilation, weight.shape[2:], self.padding, strict=True)
        self.back_padding = [gap * (side - 1) - padding for gap, side, padding in sides]

    def laid_out(self, tensor: Tensor) -> Tensor:
        # `to` alone lets a slice with gaps pass.
        tensor = tensor.to(self.dtype, memory_format=torch.channels_last)
        return tensor.contiguous(memory_format=torch.channels_last)

    def plain_backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        self.weight = self.laid_out(self.weight)
        # Only its layout is read. A gradient in another layout would slow every layer before.
        like = empty_images(shape, gradient)
        geometry = self.stride, self.padding, self.dilation, False, [0, 0], 1
        return torch.ops.aten.convolution_backward(
            gradient, like, self.weight, None, *geometry, (True, False, False)
        )[0]


def empty_images(shape: Sequence[int], like: Tensor) -> Tensor:
    layout = torch.channels_last
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def rectifier_of(tensor: Tensor) -> Any:
    """The node of the fused ReLU that made this tensor, if one did.

    A kernel that zeroes a gradient wherever the tensor is zero puts it in the node's `gated`.
    If no other gradient is added to it, the node is spared a pass.
    """
    return tensor.grad_fn if getattr(tensor.grad_fn, "rectifies", False) else None


class _Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, added: Any, layer: FixedLayer, relu: bool) -> Tensor:
        output = layer.forward(input, added, relu)
        ctx.source = rectifier_of(input) if layer.gates else None
        ctx.layer, ctx.shape, ctx.rectifies, ctx.gated = layer, input.shape, relu, None
        ctx.save_for_backward(input if ctx.source else None, output if relu else None)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        gate, output = ctx.saved_tensors
        if ctx.rectifies and gradient is not ctx.gated:
            gradient = torch.ops.aten.threshold_backward(gradient, output, 0)
        ctx.gated = None
        if not ctx.needs_input_grad[0]:
            onto_input = None
        # A model that differentiates inside its forward pass needs a gradient of the gradient.
        elif torch.is_grad_enabled():
            onto_input = ctx.layer.plain_backward(gradient, ctx.shape)
        else:
            onto_input = ctx.layer.backward(gradient, ctx.shape, gate)
            if ctx.source:
                ctx.source.gated = onto_input
        return onto_input, gradient if ctx.needs_input_grad[1] else None, None, None
