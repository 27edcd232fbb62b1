"""A small network as a list of steps, searched without its modules and without autograd.

On a CPU those two take half the time of such a model.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unswayed.adversarial.ascent import away_from
from unswayed.adversarial.layers.fusion import DESCRIPTIONS, RELUS
from unswayed.adversarial.layers.onednn import PackedConvolution, is_usual
from unswayed.core.devices import Precision
from unswayed.core.modules import as_logits, in_mode, is_compiled
from unswayed.core.products import has_onednn, multiply

_aten = torch.ops.aten
_RESHAPES = (torch.flatten, Tensor.flatten, Tensor.view, Tensor.reshape)
# Multiplications in a pass. Above this, bfloat16 and fused layers gain more.
_MOST_WORK = 1 << 27


class _Step(NamedTuple):
    """`forward` gives the output, and what `backward` needs besides the output's gradient."""

    forward: Callable[[Tensor], tuple[Tensor, Any]]
    backward: Callable[[Tensor, Any], Tensor]


def _step(function: Any, input: Tensor, output: Tensor, *rest: Any, **named: Any) -> _Step | None:
    """What this call did, if it is a known one."""
    if output.dtype != input.dtype or output.shape[:1] != input.shape[:1] or named.get("training"):
        return None
    if function is F.linear and input.ndim == 2 and not named:
        back = rest[0].T
        return _Step(lambda x: (multiply(x, *rest), None), lambda g, _: multiply(g, back))
    if function is torch.conv2d and is_usual(input, rest[2:]) and has_onednn(input.dtype):
        layer = PackedConvolution(rest[0], rest[1], input.dtype, rest[2:5])
        return _Step(lambda x: (layer(x), x.shape), lambda g, shape: layer.backward(g, shape, None))
    if function is F.max_pool2d:
        return _pooling(*rest, **named)
    if function in _RESHAPES:
        shape = -1, *output.shape[1:]
        return _Step(lambda x: (x.reshape(shape), x.shape), Tensor.reshape)
    return _entrywise(function, input, rest, named) if output.shape == input.shape else None


def _pooling(kernel_size: Any, stride: Any = None, **named: Any) -> _Step:
    window = (
        kernel_size,
        stride or kernel_size,
        *map(named.get, ("padding", "dilation", "ceil_mode")),
    )

    def forward(x: Tensor) -> tuple[Tensor, Any]:
        output, indices = _aten.max_pool2d_with_indices.default(x, *window)
        return output, (x, *window, indices)

    return _Step(forward, lambda g, kept: _aten.max_pool2d_with_indices_backward.default(g, *kept))


def _entrywise(
    function: Any, input: Tensor, rest: Sequence[Any], named: dict[str, Any]
) -> _Step | None:
    options = {name: value for name, value in named.items() if name != "inplace"}

    def again(x: Tensor) -> tuple[Tensor, Tensor]:
        return function(x, *rest, **options), x

    if function in RELUS:
        return _Step(
            lambda x: (x.relu(), x), lambda g, x: _aten.threshold_backward.default(g, x, 0)
        )
    if function is F.leaky_relu:
        slope = named["negative_slope"]
        return _Step(again, lambda g, x: _aten.leaky_relu_backward(g, x, slope, False))
    if function is F.gelu:
        return _Step(again, lambda g, x: _aten.gelu_backward(g, x, **named))
    if function in (torch.tanh, Tensor.tanh):
        return _Step(again, lambda g, x: _aten.tanh_backward(g, x.tanh()))
    if function is F.batch_norm:
        gain = (1 if named["weight"] is None else named["weight"]) / (rest[1] + named["eps"]).sqrt()
        gain = gain.view(-1, *[1] * (input.ndim - 2))
        return _Step(again, lambda g, _: g * gain)
    if function is Tensor.div and not named:
        return _Step(again, lambda g, _: g / rest[0])
    if function in (Tensor.sub, F.dropout, F.dropout2d):
        return _Step(again, lambda g, _: g)
    return None


class _Follower(TorchFunctionMode):
    """Notes steps for as long as each call reads the last result, and otherwise only constants."""

    def __init__(self, input: Tensor) -> None:
        super().__init__()
        self.results = [input]
        self.steps: list[_Step] = []
        self.lost = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        result = func(*args, **named)
        if self.lost or isinstance(result, DESCRIPTIONS):
            return result
        others = {id(other) for other in (*args[1:], *named.values())}
        follows = args and args[0] is self.results[-1] and others.isdisjoint(map(id, self.results))
        # Gradients are off inside an autograd.Function, whose backward pass may be anything.
        plain = follows and isinstance(result, Tensor) and torch.is_grad_enabled()
        if step := plain and _step(func, args[0], result, *args[1:], **named):
            self.steps.append(step)
            self.results.append(result)
        self.lost = not step
        return result


class Chain:
    low_precision = False

    def __init__(self, steps: Sequence[_Step], x: Tensor, logits: Tensor) -> None:
        self.steps, self.x, self.logits = steps, x, logits

    def __call__(self, x: Tensor) -> Tensor:
        return self.logits if x is self.x else self._forward(x)[0]

    def beside(self, model: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Logits from the chain, or from that model where a gradient is wanted."""
        return lambda x: (model if x.requires_grad else self)(x)

    def uphill(self, target: Tensor) -> Callable[[Tensor], Tensor]:
        slope = away_from(target)

        def gradient(points: Tensor) -> Tensor:
            logits, kept = self._forward(points)
            pull = slope(logits)
            for step in reversed(self.steps):
                pull = step.backward(pull, kept.pop())
            return pull

        return gradient

    def _forward(self, x: Tensor) -> tuple[Tensor, list[Any]]:
        kept = []
        for step in self.steps:
            x, needed = step.forward(x)
            kept.append(needed)
        return x, kept


def as_chain(model: nn.Module, x: Tensor, precision: Precision = "auto") -> Chain | None:
    """Watch a small model run. None, unless it took one known step after another."""
    rounded = precision == "bfloat16" or torch.is_autocast_enabled("cpu")
    if rounded or not x.is_cpu or not _is_small(model, x):
        return None
    input = x.clone()
    try:
        with in_mode(model, training=False), torch.enable_grad(), _Follower(input) as follower:
            logits = model(input)
    except RuntimeError:  # It leaves autograd, say. A real fault is raised by the next pass.
        return None
    if follower.lost or logits is not follower.results[-1] or logits.shape[1:] in ((), (1,)):
        return None
    return Chain(follower.steps, x, as_logits(logits.detach()))


def _is_small(model: nn.Module, x: Tensor) -> bool:
    # Pooling and strides leave the typical convolution a quarter of the pixels.
    uses, work = {4: math.prod(x.shape[2:]) / 4}, 0.0
    for weight in model.parameters():
        work += len(x) * weight.numel() * uses.get(weight.ndim, 1)
        if work > _MOST_WORK or weight.dtype != x.dtype:
            return False
    return not is_compiled(model)
