"""Call a user's model without disturbing it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from unswayed.core.errors import UnswayedError


def as_logits(output: Any) -> Tensor:
    """Give [examples, classes] logits in float32 or wider. A single logit z becomes (0, z)."""
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim not in (1, 2):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UnswayedError(
            f"The model returned {found}. Return [examples, classes] logits, "
            "one logit per example, or an object with `.logits`."
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if logits.ndim == 1 or logits.shape[1] == 1:
        logits = logits.reshape(-1, 1)
        return torch.cat([torch.zeros_like(logits), logits], dim=1)
    return logits


def without_ddp(model: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel, whose calls exchange nothing."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def is_compiled(model: nn.Module) -> bool:
    return hasattr(without_ddp(model), "_orig_mod")


def is_checkpointing() -> bool:
    """Whether these calls may be repeated in the backward pass, where nothing reroutes them."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch every layer's mode, then put back each one's own."""
    changed = [m for m in model.modules() if getattr(m, "training", training) != training]
    for module in changed:
        module.training = training
    try:
        yield
    finally:
        for module in changed:
            module.training = not training


def has_layer(model: nn.Module, kind: type | tuple[type, ...]) -> bool:
    return any(isinstance(module, kind) for module in model.modules())


class _Caller(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *arguments: Any) -> Tensor:
        return self.function(self.model, *arguments)


def call_with(
    tensors: Mapping[str, Tensor], function: Callable[..., Tensor], model: nn.Module, *rest: Any
) -> Tensor:
    """`function(model, *rest)`, with these tensors standing in for the model's own."""
    swapped = {f"model.{name}": tensor for name, tensor in tensors.items()}
    return torch.func.functional_call(_Caller(model, function), swapped, rest)
