"""A dense network as a list of steps, searched without its modules and without autograd.

On a CPU those two take half the time of so small a model.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unswayed.adversarial.ascent import away_from
from unswayed.adversarial.layers.fusion import DESCRIPTIONS, RELUS
from unswayed.adversarial.layers.onednn import multiply

_aten = torch.ops.aten
_RESHAPES = (torch.flatten, Tensor.flatten, Tensor.view, Tensor.reshape)
_LAYERS = nn.Linear, nn.BatchNorm1d, nn.Flatten, nn.Dropout, nn.Identity, nn.Sequential
_ACTIVATIONS = nn.ReLU, nn.LeakyReLU, nn.GELU, nn.Tanh


class _Step(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    # From the gradient in the output, the input and the output, to the gradient in the input.
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


def _step(function: Any, input: Tensor, output: Tensor, *rest: Any, **named: Any) -> _Step | None:
    """What this call did, if it is a known one."""
    again = partial(
        _call, function, rest, {**named, "inplace": False} if "inplace" in named else named
    )
    if function is F.linear and input.ndim == 2 and not named:
        weight, bias = (None if t is None else t.detach() for t in (*rest, None)[:2])
        back = rest[0].detach().T
        return _Step(lambda x: multiply(x, weight, bias), lambda g, x, y: multiply(g, back, None))
    if function in _RESHAPES and output.dtype == input.dtype and len(output) == len(input):
        shape = -1, *output.shape[1:]
        return _Step(lambda x: x.reshape(shape), lambda g, x, y: g.reshape(x.shape))
    if output.shape != input.shape or output.dtype != input.dtype or named.get("training"):
        return None
    if function in RELUS:
        return _Step(torch.relu, lambda g, x, y: _aten.threshold_backward.default(g, y, 0))
    if function is F.leaky_relu:
        slope = named["negative_slope"]
        return _Step(again, lambda g, x, y: _aten.leaky_relu_backward(g, x, slope, False))
    if function is F.gelu:
        return _Step(again, lambda g, x, y: _aten.gelu_backward(g, x, **named))
    if function in (torch.tanh, Tensor.tanh):
        return _Step(again, lambda g, x, y: _aten.tanh_backward(g, y))
    if function is F.batch_norm and input.ndim == 2:
        gain = (rest[1] + named["eps"]).rsqrt() * (
            1 if named["weight"] is None else named["weight"]
        )
        return _Step(again, lambda g, x, y: g * gain)
    if function is Tensor.div and not named:
        return _Step(again, lambda g, x, y: again(g))
    if function is Tensor.sub:
        return _Step(again, lambda g, x, y: g)
    return _Step(lambda x: x, lambda g, x, y: g) if function is F.dropout else None


def _call(function: Any, rest: Sequence[Any], named: dict[str, Any], input: Tensor) -> Tensor:
    return function(input, *rest, **named)


class _Follower(TorchFunctionMode):
    """Notes steps for as long as each call reads the last result, and otherwise only constants."""

    def __init__(self, input: Tensor) -> None:
        super().__init__()
        self.results = [input]
        self.steps: list[_Step | None] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        result = func(*args, **named)
        if isinstance(result, DESCRIPTIONS):
            return result
        others = {id(other) for other in (*args[1:], *named.values())}
        follows = args and args[0] is self.results[-1] and others.isdisjoint(map(id, self.results))
        # Gradients are off inside an autograd.Function, whose backward pass may be anything.
        known = follows and isinstance(result, Tensor) and torch.is_grad_enabled()
        self.steps.append(_step(func, args[0], result, *args[1:], **named) if known else None)
        self.results.append(result)
        return result


class Chain:
    low_precision = False

    def __init__(self, steps: Sequence[_Step], x: Tensor, logits: Tensor) -> None:
        self.steps, self.x, self.logits = steps, x, logits

    def __call__(self, x: Tensor) -> Tensor:
        return self.logits if x is self.x else self._values(x)[-1]

    def uphill(self, target: Tensor) -> Callable[[Tensor], Tensor]:
        slope = away_from(target)

        def gradient(points: Tensor) -> Tensor:
            values = self._values(points)
            pull = slope(values[-1])
            for step in reversed(self.steps):
                output = values.pop()
                pull = step.backward(pull, values[-1], output)
            return pull

        return gradient

    def _values(self, x: Tensor) -> list[Tensor]:
        values = [x]
        for step in self.steps:
            values.append(step.forward(values[-1]))
        return values


def as_chain(model: nn.Module, x: Tensor) -> Chain | None:
    """Watch one pass on this batch. None, unless it was one known step after another."""
    likely = all(m._modules or isinstance(m, _LAYERS + _ACTIVATIONS) for m in model.modules())
    if not (likely and x.is_cpu) or torch.is_autocast_enabled("cpu"):
        return None
    input = x.clone()
    with torch.enable_grad(), _Follower(input) as follower:
        logits = model(input)
    steps = [step for step in follower.steps if step]
    whole = len(steps) == len(follower.steps) and logits is follower.results[-1]
    usual = whole and logits.ndim == 2 and logits.shape[1] > 1
    return Chain(steps, x, logits.detach()) if usual else None
