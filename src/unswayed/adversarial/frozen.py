"""A model as a search sees it: fixed weights, evaluation mode, and input gradients only."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from unswayed.adversarial.ascent import away_from
from unswayed.adversarial.layers.fusion import find_fusions
from unswayed.adversarial.layers.rerouting import FrozenLayers
from unswayed.core.devices import Precision, is_fast_gpu
from unswayed.core.fastpath import FastModel, is_small
from unswayed.core.modules import has_layer, in_mode, without_ddp

_VALUES_PER_THREAD, _LEAST_PER_THREAD = 51_200, 16
# Multiplications in a dense layer, below which rerouting a model costs more than it saves.
_WORTH_REROUTING = 1 << 24


class FrozenModel(FastModel):
    """Good for searching. It may round, so verdicts come from the model itself."""

    def __init__(self, model: nn.Module, sample: Tensor, precision: Precision) -> None:
        super().__init__(model, precision)
        linear = (m.weight for m in model.modules() if isinstance(m, nn.Linear))
        wide = any(not is_small(w) and w.numel() * len(sample) >= _WORTH_REROUTING for w in linear)
        if self.layers is None and (self.compiled or not wide):
            return
        fusable = has_layer(model, nn.BatchNorm2d) or (
            self.convolutional and (sample.is_cpu or is_fast_gpu(sample.device))
        )
        sample = sample[:2].to(self.narrow or sample.dtype, copy=True)
        fusions = find_fusions(model, sample) if fusable else {}
        self.layers = FrozenLayers(self.low_precision, fusions)

    def __call__(self, x: Tensor) -> Tensor:
        logits = super().__call__(x)
        if isinstance(self.layers, FrozenLayers) and self.layers.misled:
            self.layers = FrozenLayers(self.low_precision, {})
            return super().__call__(x)
        return logits

    def chunks(self, x: Tensor) -> int:
        """Into how many parts to split a batch, so that a CPU's activations stay in its cache."""
        if not (self.convolutional and x.is_cpu):
            return 1
        each_thread = max(_VALUES_PER_THREAD // x[0].numel(), _LEAST_PER_THREAD)
        each_thread *= 2 if self.low_precision else 1
        return math.ceil(len(x) / (each_thread * torch.get_num_threads()))

    def gradient(self, x: Tensor, slope: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The logits at x, and the gradient in x of a loss whose gradient in them is `slope`."""
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            logits = self(x)
            # Given the slope itself, autograd would spend half a second importing SymPy.
            total = (logits * slope(logits.detach())).sum()
        if not total.requires_grad:
            return logits, torch.zeros_like(x)
        return logits.detach(), torch.autograd.grad(total, x, materialize_grads=True)[0]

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
