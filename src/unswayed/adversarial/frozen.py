"""A model as a search sees it: fixed weights, evaluation mode, and input gradients only."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unswayed.adversarial.ascent import away_from
from unswayed.adversarial.cudnn import ConvolveAndRectify, can_fuse
from unswayed.adversarial.fusion import NORMS, RELUS, SUMS, Functions, Fusion, find_fusions
from unswayed.adversarial.packed import PackedConvolution, PackedLayer, PackedLinear, can_pack
from unswayed.core.devices import Precision, is_fast_gpu
from unswayed.core.fastpath import FastLayers, FastModel, is_small
from unswayed.core.modules import has_layer, in_mode, without_ddp

_VALUES_PER_THREAD, _LEAST_PER_THREAD = 51_200, 16
# Multiplications in a dense layer, below which rerouting a model costs more than it saves.
_WORTH_PACKING = 1 << 24


class _FrozenLayers(FastLayers):
    """Prepares each weight once for all the steps of a search, and skips what was fused."""

    def __init__(self, low_precision: bool, fusions: dict[int, Fusion]) -> None:
        super().__init__(low_precision)
        self.fusions, self.added = fusions, {fusion.adds for fusion in fusions.values()}
        self.weights: dict[tuple[int, torch.dtype], tuple[Tensor, Tensor]] = {}
        self.packed: dict[Any, PackedLayer] = {}
        # Within a pass: the outputs that have had steps done ahead, and those yet to be added.
        self.ahead: dict[int, tuple[Tensor, list[Functions]]] = {}
        self.outputs: dict[int | None, Tensor] = {}
        self.position = 0
        self.routes[F.linear] = self.linear
        for function in (*NORMS, *SUMS, *RELUS) if fusions else ():
            self.routes[function] = partial(self._unless_done, function)

    def __exit__(self, *error: Any) -> None:
        self.position = 0
        self.ahead.clear()
        self.outputs.clear()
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
        position, self.position = self.position, self.position + 1
        fusion = self.fusions.get(position)
        if fusion is None or fusion.weight is not weight:
            return self._convolve(input, weight, bias, *rest, **named)
        (weight, bias), done = fusion.folded, [NORMS] * (fusion.norm is not None)
        ready = fusion.relu and (fusion.adds is None or fusion.adds in self.outputs)
        rectified = ready and self._is_usual(input, rest) and can_fuse(input, weight)
        if rectified:
            output = self._rectified(input, self.outputs.get(fusion.adds), weight, bias, rest)
            done = [*done, *[SUMS] * (fusion.adds is not None), RELUS]
        else:
            output = self._convolve(input, weight, bias, *rest, **named)
        if position in self.added and (rectified or fusion.adds is None):
            if fusion.relu and not rectified:  # A later convolution adds the finished output.
                output, done = output.relu_(), [*done, RELUS]
            self.outputs[position] = output
        if done:
            self.ahead[id(output)] = output, done
        return output

    def _convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any, **named: Any
    ) -> Tensor:
        if self._is_usual(input, rest) and self._packable(input, weight, bias):
            return self._packed(PackedConvolution, weight, bias, rest[:3])(input)
        return super().convolve(input, weight, bias, *rest, **named)

    def _is_usual(self, input: Tensor, geometry: Sequence[Any]) -> bool:
        return (
            len(geometry) == 4
            and all(isinstance(part, tuple) for part in geometry[:3])
            and geometry[3] == 1
            and input.ndim == 4
            and not torch._C._functorch.is_functorch_wrapped_tensor(input)
        )

    def _rectified(self, input: Any, added: Any, weight: Any, bias: Any, geometry: Any) -> Tensor:
        dtype = self.dtype_for(weight)
        input, added = (
            t if t is None else t.to(dtype, memory_format=torch.channels_last)
            for t in (input, added)
        )
        weight, bias = (t if t is None else self.prepared(t, dtype) for t in (weight, bias))
        return ConvolveAndRectify.apply(input, added, weight, bias, geometry)

    def _unless_done(self, function: Any, *args: Any, **named: Any) -> Any:
        for argument in args[:2]:
            output, done = self.ahead.get(id(argument), (None, []))
            if done and function in done[0]:
                del done[0]
                return output
        return function(*args, **named)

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


class FrozenModel(FastModel):
    """Good for searching. It may round, so verdicts come from the model itself."""

    def __init__(self, model: nn.Module, sample: Tensor, precision: Precision) -> None:
        super().__init__(model, precision)
        linear = (m.weight for m in model.modules() if isinstance(m, nn.Linear))
        wide = any(not is_small(w) and w.numel() * len(sample) >= _WORTH_PACKING for w in linear)
        if self.layers is None and (self.compiled or not wide):
            return
        fusable = has_layer(model, nn.BatchNorm2d) or (
            self.convolutional and is_fast_gpu(sample.device)
        )
        sample = sample[:2].to(self.narrow or sample.dtype, copy=True)
        fusions = find_fusions(model, sample) if fusable else {}
        self.layers = _FrozenLayers(self.low_precision, fusions)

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
