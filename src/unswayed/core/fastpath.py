"""Run any model channels-last and in bfloat16, without copying or changing it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from unswayed.core.devices import Precision, has_fast_bfloat16, is_fast_gpu, reuse_freed_memory
from unswayed.core.modules import as_logits, has_layer, is_checkpointing, is_compiled

# Below these sizes bfloat16 saves less time than its casts cost.
_LARGE_MODEL = 1_000_000
_LARGE_LAYER = 50_000
_FEW_LOGITS = 32
IMAGE_CHANNELS = 4
_ATTENTION = F.scaled_dot_product_attention, F.multi_head_attention_forward


class FastLayers(TorchFunctionMode):
    """While active, reroutes the calls that a model makes, whatever its control flow."""

    def __init__(self, low_precision: bool) -> None:
        super().__init__()
        self.low_precision = low_precision
        self.routes: dict[Any, Callable[..., Any]] = {
            torch.conv2d: self.convolve,
            Tensor.view: _view_or_reshape,
        }
        if low_precision:
            self.routes[F.linear] = self.linear
            self.routes |= {function: partial(_attend, function) for function in _ATTENTION}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in self.routes and not is_checkpointing():
            func = self.routes[func]
        return func(*args, **(kwargs or {}))

    def dtype_for(self, weight: Tensor) -> torch.dtype:
        return torch.bfloat16 if self.low_precision else weight.dtype

    def prepared(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """The weight in the type and layout that its kernel wants."""
        layout = torch.channels_last if weight.ndim == 4 else torch.preserve_format
        return weight.to(dtype, memory_format=layout)

    def convolve(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *rest: Any, **named: Any
    ) -> Tensor:
        channels, strided = input.shape[-3], rest[:1] not in ((), (1,), ((1, 1),))
        # A CPU takes ten times as long over a strided depthwise gradient in bfloat16.
        exact = channels <= IMAGE_CHANNELS or (strided and weight.shape[1] == 1 and input.is_cpu)
        if self.low_precision and channels == weight.shape[1] <= IMAGE_CHANNELS:
            input, weight, exact = in_halves(input), for_halves(weight), False
        if input.ndim == 4:
            input = input.to(memory_format=torch.channels_last)
        return self._apply(torch.conv2d, exact, input, weight, bias, *rest, **named)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._apply(F.linear, is_small(weight), input, weight, bias)

    def _apply(
        self,
        layer: Callable[..., Tensor],
        exact: bool,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *rest: Any,
        **named: Any,
    ) -> Tensor:
        if not (self.low_precision and exact):
            return layer(input, self.prepared(weight, self.dtype_for(weight)), bias, *rest, **named)
        with torch.autocast(input.device.type, enabled=False):
            weight = self.prepared(weight, weight.dtype)
            return layer(input.to(weight.dtype), weight, bias, *rest, **named)


def _attend(attention: Callable[..., Any], query: Tensor, *rest: Any, **named: Any) -> Any:
    """On a CPU, bfloat16 slows attention over short sequences, and hardly speeds long ones."""
    if not query.is_cpu:
        return attention(query, *rest, **named)
    given, named = tree_map_only(Tensor, _widened, ((query, *rest), named))
    with torch.autocast("cpu", enabled=False):
        return attention(*given, **named)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def is_small(weight: Tensor) -> bool:
    """A few logits in bfloat16 can round to exactly the clean ones, leaving no gradient."""
    return weight.numel() < _LARGE_LAYER or len(weight) <= _FEW_LOGITS


def in_halves(image: Tensor) -> Tensor:
    """Twice the channels, in bfloat16, whose sum keeps a perturbation that one would round away."""
    rounded = image.bfloat16()
    return torch.cat([rounded, (image - rounded).detach().bfloat16()], dim=-3)


def for_halves(weight: Tensor) -> Tensor:
    """The weight that convolves `in_halves(image)` as this one does the image."""
    return weight.repeat(1, 2, 1, 1)


def _view_or_reshape(tensor: Tensor, *shape: Any, **named: Any) -> Tensor:
    # `x.view(n, -1)` is common in users' models, and cannot view channels-last memory.
    try:
        return tensor.view(*shape, **named)
    except RuntimeError:
        return tensor.reshape(*shape, *named.values())


class FastModel:
    """A callable that gives a model's logits by the fastest route that `precision` allows."""

    def __init__(self, model: nn.Module, precision: Precision = "auto") -> None:
        reuse_freed_memory()
        self.model = model
        self.convolutional = has_layer(model, nn.Conv2d)
        dtype = next((weight.dtype for weight in model.parameters()), None)
        self.narrow = dtype if dtype in (torch.float16, torch.bfloat16) else None
        self.low_precision = self._wants_bfloat16(precision)
        self.compiled = is_compiled(model)
        rerouted = (self.convolutional or self.low_precision) and not self.compiled
        self.layers = FastLayers(self.low_precision) if rerouted else None

    def __call__(self, x: Tensor) -> Tensor:
        # Under vmap a tensor has no memory layout of its own.
        batched = torch._C._functorch.is_functorch_wrapped_tensor(x)
        autocast = torch.autocast(x.device.type, torch.bfloat16) if self.low_precision else None
        with autocast or nullcontext(), (None if batched else self.layers) or nullcontext():
            # A copy, since some models normalise their input in place.
            dtype = self.narrow if self.narrow and x.is_floating_point() else x.dtype
            output = self.model(x.to(dtype, copy=True))
        return as_logits(output)

    def _wants_bfloat16(self, precision: Precision) -> bool:
        weight = next(self.model.parameters(), None)
        if precision == "float32" or weight is None or weight.dtype != torch.float32:
            return False
        if precision == "bfloat16":
            return True
        if weight.is_cuda and not is_fast_gpu(weight.device):
            return False
        return has_fast_bfloat16(weight.device.type) and (
            self.convolutional or sum(p.numel() for p in self.model.parameters()) >= _LARGE_MODEL
        )
