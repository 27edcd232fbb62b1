"""Find the BatchNorm, residual sum and ReLU that a convolution can do in its own pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from unswayed.core.modules import is_checkpointing

Functions = tuple[Any, ...]
NORMS: Functions = (F.batch_norm,)
SUMS: Functions = (torch.add, Tensor.add, Tensor.add_)
RELUS: Functions = (F.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_)
# What a model may ask of a tensor without reading its values.
DESCRIPTIONS = int, torch.Size, torch.dtype, torch.device


@dataclass
class Fusion:
    """What follows one convolution, in this order.

    Attributes:
        norm: The BatchNorm's mean, variance, eps, weight and bias.
        adds: The position of an earlier convolution, whose finished output is added.
    """

    weight: Tensor
    bias: Tensor | None
    norm: tuple[Any, ...] | None = None
    adds: int | None = None
    relu: bool = False

    @cached_property
    def folded(self) -> tuple[Tensor, Tensor | None]:
        """Multiplied out on first use, so that a recording of that pass includes it."""
        if self.norm is None:
            return self.weight, self.bias
        with torch.no_grad():
            return nn.utils.fuse_conv_bn_weights(self.weight, self.bias, *self.norm)


@dataclass(eq=False)
class _Call:
    function: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any
    sources: list["_Call"]
    readers: list["_Call"] = field(default_factory=list)

    def only_reader(self, functions: Functions) -> "_Call | None":
        alone = len(self.readers) == 1 and self.readers[0].function in functions
        return self.readers[0] if alone else None


class _Watcher(TorchFunctionMode):
    """Notes which call reads which call's result. A change in place gives a new result."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.makers: dict[int, _Call] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        made = args[0] if func is Tensor.__setitem__ else result
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(made)):
            given = map(id, tree_leaves((args, kwargs)))
            sources = [self.makers[key] for key in given if key in self.makers]
            # Gradients are off inside an autograd.Function, whose backward pass may be anything.
            function = func if torch.is_grad_enabled() and not is_checkpointing() else None
            call = _Call(function, args, kwargs or {}, made, sources)
            for source in sources:
                source.readers.append(call)
            self.calls.append(call)
            self.makers[id(made)] = call
        return result


def find_fusions(model: nn.Module, sample: Tensor) -> dict[int, Fusion]:
    """Watch one pass. The keys are positions among its convolutions."""
    with torch.enable_grad():
        sample = sample.detach().requires_grad_().clone()
        try:
            with _Watcher() as watcher:
                model(sample)
        except RuntimeError:  # It leaves autograd, say. A real fault is raised by the next pass.
            return {}
    # A tensor that the pass computed may be another in the next pass.
    own = set(map(id, chain(model.parameters(), model.buffers(), [None])))
    fusions: dict[int, Fusion] = {}
    finished: dict[_Call, int] = {}
    for position, call in enumerate(c for c in watcher.calls if c.function is torch.conv2d):
        if len(call.args) < 3 or not own.issuperset(map(id, call.args[1:3])):
            continue
        fusion = fusions[position] = Fusion(*call.args[1:3])
        if (norm := call.only_reader(NORMS)) and not norm.kwargs["training"]:
            affine = norm.kwargs["weight"], norm.kwargs["bias"]
            if own.issuperset(map(id, (*norm.args[1:], *affine))):
                fusion.norm, call = (*norm.args[1:], norm.kwargs["eps"], *affine), norm
        total = call.only_reader(SUMS)
        if total and total.only_reader(RELUS) and (other := _addend(total, call)) in finished:
            fusion.adds, call = finished[other], total
        if relu := call.only_reader(RELUS):
            fusion.relu, call = True, relu
        finished[call] = position
    return fusions


def _addend(total: _Call, own: _Call) -> Any:
    """The call that made the other term, if this is a plain sum that leaves that term alone."""
    if total.kwargs or len(total.sources) != 2:
        return None
    first, second = total.sources
    if first.result.shape != second.result.shape:
        return None
    return second if first is own else None if total.function is Tensor.add_ else first
