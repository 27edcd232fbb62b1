"""A model as a search sees it: fixed weights, evaluation mode, and input gradients only."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from unswayed.core.devices import Precision
from unswayed.core.fastpath import FastLayers, FastModel
from unswayed.core.modules import has_layer, in_mode, without_ddp

_VALUES_PER_THREAD, _LEAST_PER_THREAD = 51_200, 16


class _Fold(NamedTuple):
    """A convolution with the BatchNorm that follows it multiplied in."""

    source: Tensor
    weight: Tensor
    bias: Tensor


class _FoldFinder(TorchFunctionMode):
    """Watches one forward pass for convolutions whose output only a BatchNorm reads."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions: list[tuple[Tensor, Sequence[Any]]] = []
        self.norms: dict[int, tuple[Sequence[Any], dict[str, Any]]] = {}
        self.reads: Counter[int] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            live = {id(output) for output, _ in self.convolutions}
            self.reads.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if id(leaf) in live)
            if func is F.batch_norm and id(args[0]) in live and not kwargs["training"]:
                self.norms[id(args[0])] = (args, kwargs)
        if func is torch.conv2d:
            self.convolutions.append((result, args))
        return result

    def folds(self) -> dict[int, _Fold]:
        """The folds, by the position of their convolution among the pass's convolutions."""
        found = {}
        for position, (output, call) in enumerate(self.convolutions):
            if id(output) in self.norms and self.reads[id(output)] == 1 and len(call) > 2:
                (_, mean, variance), norm = self.norms[id(output)]
                weight, bias = nn.utils.fuse_conv_bn_weights(
                    call[1], call[2], mean, variance, norm["eps"], norm["weight"], norm["bias"]
                )
                found[position] = _Fold(call[1], weight, bias.detach())
        return found


class _GreyConvolution(torch.autograd.Function):
    """For one input channel, a product and a fold give the gradient faster than the CPU kernel."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
        ctx.weight, ctx.sides, ctx.geometry = weight, input.shape[2:], geometry
        return torch.conv2d(input, weight, bias, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        stride, padding, dilation = ctx.geometry
        patches = ctx.weight.flatten(1).T.contiguous().to(gradient.dtype) @ gradient.flatten(2)
        image = F.fold(patches, ctx.sides, ctx.weight.shape[2:], dilation, padding, stride)
        return image, *[None] * 5


class _FrozenLayers(FastLayers):
    """Prepares each weight once for all the steps of a search, and skips folded BatchNorms."""

    def __init__(self, low_precision: bool, folds: dict[int, _Fold]) -> None:
        super().__init__(low_precision)
        self.folds = folds
        self.weights: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self.normalised: dict[int, Tensor] = {}
        self.position = 0
        self.routes[F.batch_norm] = self.batch_norm

    def __exit__(self, *error: Any) -> None:
        self.position = 0
        self.normalised.clear()
        super().__exit__(*error)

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
        fold = self.folds.get(self.position)
        self.position += 1
        if fold is None or fold.source is not weight:
            return super().convolve(input, weight, bias, *rest, **named)
        output = super().convolve(input, fold.weight, fold.bias, *rest, **named)
        self.normalised[id(output)] = output
        return output

    def conv2d(self, *arguments: Any, **named: Any) -> Tensor:
        input, weight, *rest = arguments
        grey = input.is_cpu and input.ndim == 4 and input.shape[1] == 1 and not weight.requires_grad
        if grey and len(rest) == 5 and not isinstance(rest[2], str):
            return _GreyConvolution.apply(input, weight, *rest[:4])
        return torch.conv2d(*arguments, **named)

    def batch_norm(self, input: Tensor, *rest: Any, **named: Any) -> Tensor:
        if self.normalised.pop(id(input), None) is not None:
            return input
        return F.batch_norm(input, *rest, **named)


class FrozenModel(FastModel):
    """Good for searching. It may round, so verdicts come from the model itself."""

    def __init__(self, model: nn.Module, sample: Tensor, precision: Precision) -> None:
        super().__init__(model, precision)
        if self.layers is None:
            return
        finder = _FoldFinder()
        if has_layer(model, nn.BatchNorm2d):
            with torch.no_grad(), finder:
                model(sample[:2])
        with torch.no_grad():
            self.layers = _FrozenLayers(self.low_precision, finder.folds())

    def chunks(self, x: Tensor) -> int:
        """Into how many parts to split a batch, so that a CPU's activations stay in its cache."""
        if not (self.convolutional and x.is_cpu):
            return 1
        each_thread = max(_VALUES_PER_THREAD // x[0].numel(), _LEAST_PER_THREAD)
        return math.ceil(len(x) / (each_thread * torch.get_num_threads()))

    def gradient(self, x: Tensor, slope: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The logits at x, and the gradient in x of a loss whose gradient in them is `slope`."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            logits = self(x)
        if not logits.requires_grad:
            return logits, torch.zeros_like(x)
        detached = logits.detach()
        (gradient,) = torch.autograd.grad(logits, x, slope(detached), materialize_grads=True)
        return detached, gradient


@contextmanager
def frozen(model: nn.Module, sample: Tensor, precision: Precision) -> Iterator[FrozenModel]:
    """Hold a model still for a search on inputs like `sample`. Its modes return afterwards."""
    model = without_ddp(model)
    with in_mode(model, training=False):
        yield FrozenModel(model, sample, precision)
