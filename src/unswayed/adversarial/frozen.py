"""A model as a search sees it: fixed weights, evaluation mode, and input gradients only."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from unswayed.adversarial.ascent import away_from
from unswayed.adversarial.packed import PackedConvolution, PackedLayer, PackedLinear, can_pack
from unswayed.core.devices import Precision
from unswayed.core.fastpath import FastLayers, FastModel, is_small
from unswayed.core.modules import has_layer, in_mode, without_ddp

_VALUES_PER_THREAD, _LEAST_PER_THREAD = 51_200, 16


class _Fold:
    """A convolution, and the BatchNorm that follows it."""

    def __init__(self, source: Tensor, *rest: Any) -> None:
        self.source, self.rest = source, rest

    @cached_property
    def weight_and_bias(self) -> tuple[Tensor, Tensor]:
        """Multiplied out on first use, so that a recording of that pass includes it."""
        with torch.no_grad():
            return nn.utils.fuse_conv_bn_weights(self.source, *self.rest)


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

    def folds(self, model: nn.Module) -> dict[int, _Fold]:
        """The folds, by the position of their convolution among the pass's convolutions."""
        own = set(map(id, chain(model.parameters(), model.buffers(), [None])))
        found = {}
        for position, (output, call) in enumerate(self.convolutions):
            if id(output) in self.norms and self.reads[id(output)] == 1 and len(call) > 2:
                (_, *statistics), norm = self.norms[id(output)]
                tensors, affine = (*call[1:3], *statistics), (norm["weight"], norm["bias"])
                # A tensor that the pass computed may be another in the next pass.
                if own.issuperset(map(id, tensors + affine)):
                    found[position] = _Fold(*tensors, norm["eps"], *affine)
        return found


class _FrozenLayers(FastLayers):
    """Prepares each weight once for all the steps of a search, and skips folded BatchNorms."""

    def __init__(self, low_precision: bool, folds: dict[int, _Fold]) -> None:
        super().__init__(low_precision)
        self.folds = folds
        self.weights: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self.packed: dict[Any, PackedLayer] = {}
        self.normalised: dict[int, Tensor] = {}
        self.position = 0
        self.routes |= {F.batch_norm: self.batch_norm, F.linear: self.linear}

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
        folded = fold is not None and fold.source is weight
        if fold is not None and folded:
            weight, bias = fold.weight_and_bias
        usual = len(rest) == 4 and all(isinstance(part, tuple) for part in rest[:3])
        if usual and rest[3] == 1 and input.ndim == 4 and self._packable(input, weight, bias):
            output = self._packed(PackedConvolution, weight, bias, rest[:3])(input)
        else:
            output = super().convolve(input, weight, bias, *rest, **named)
        if folded:
            self.normalised[id(output)] = output
        return output

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if input.ndim == 2 and not is_small(weight) and self._packable(input, weight, bias):
            return self._packed(PackedLinear, weight, bias)(input)
        return super().linear(input, weight, bias)

    def _packable(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
        return (
            input.is_cpu
            and type(weight) is nn.Parameter
            and (bias is None or type(bias) is nn.Parameter)
            and can_pack(self.dtype_for(weight))
            and not torch._C._functorch.is_functorch_wrapped_tensor(input)
        )

    def _packed(
        self, kind: Callable[..., PackedLayer], weight: Tensor, bias: Tensor | None, *geometry: Any
    ) -> PackedLayer:
        key = id(weight), id(bias), geometry
        if key not in self.packed:
            self.packed[key] = kind(self.prepared(weight, self.dtype_for(weight)), bias, *geometry)
        return self.packed[key]

    def batch_norm(self, input: Tensor, *rest: Any, **named: Any) -> Tensor:
        if self.normalised.pop(id(input), None) is not None:
            return input
        return F.batch_norm(input, *rest, **named)


class FrozenModel(FastModel):
    """Good for searching. It may round, so verdicts come from the model itself."""

    def __init__(self, model: nn.Module, sample: Tensor, precision: Precision) -> None:
        super().__init__(model, precision)
        wide = any(isinstance(m, nn.Linear) and not is_small(m.weight) for m in model.modules())
        if self.layers is None and (self.compiled or not wide):
            return
        finder = _FoldFinder()
        if has_layer(model, nn.BatchNorm2d):
            with torch.no_grad(), finder:
                model(sample[:2])
        self.layers = _FrozenLayers(self.low_precision, finder.folds(model))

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

    def uphill(self, target: Tensor) -> Callable[[Tensor], Tensor]:
        """The gradient, at any points, of a loss that grows away from the target distribution."""
        slope = away_from(target)
        return lambda points: self.gradient(points, slope)[1]


@contextmanager
def frozen(model: nn.Module, sample: Tensor, precision: Precision) -> Iterator[FrozenModel]:
    """Hold a model still for a search on inputs like `sample`. Its modes return afterwards."""
    model = without_ddp(model)
    with in_mode(model, training=False):
        yield FrozenModel(model, sample, precision)
