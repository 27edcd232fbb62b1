"""Notice what hides a model's gradients from attacks, and see through it where possible."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unswayed.adversarial.attacks.arena import Logits
from unswayed.adversarial.attacks.losses import margin
from unswayed.core.modules import as_logits

# Past this lead, float32 cross-entropy has no gradient left for the true class.
_SATURATED_LEAD = 50
_ZERO_GRADIENT_SHARE = 0.1
_SQUASHES = (F.softmax, torch.softmax, Tensor.softmax, torch.sigmoid, Tensor.sigmoid)
_STAIRCASES = tuple(
    getattr(owner, name)
    for owner in (torch, Tensor)
    for name in ("round", "floor", "ceil", "trunc", "sign", "detach")
)

RANDOM = "random outputs: gradients were averaged, and each verdict rests on 16 draws"
PROBABILITIES = "a softmax or sigmoid at the end: the attacks used the logits before it"
SATURATED = "saturated logits, which leave cross-entropy no gradient: the attacks used margins"
ZERO_GRADIENTS = (
    "zero gradients, as from rounding: the attacks passed gradients straight through where they "
    "could, and the gradient-free search covered every example"
)
MISLEADING_GRADIENTS = (
    "misleading gradients: the gradient-free search broke many examples that gradients did not"
)
UNRELIABLE = {ZERO_GRADIENTS, MISLEADING_GRADIENTS}


class _SeeThrough(TorchFunctionMode):
    """Computes what the model computes, but treats flat steps as the identity going backwards
    (Athalye, Carlini and Wagner, ICML 2018), and notes what each squashing function was given.
    """

    def __init__(self, x: Tensor | None) -> None:
        super().__init__()
        self.x, self.bypass = x, x is not None
        self.squashed: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.conv2d, F.linear) and self.x is not None:
            # Whatever came before the first layer is taken to be roughly the identity.
            x, self.x = self.x, None
            if args[0].numel() == x.numel():
                args = (args[0].detach() + (x - x.detach()).reshape(args[0].shape), *args[1:])
        if self.bypass and func in (Tensor.numpy, Tensor.__array__):
            args = (args[0].detach(), *args[1:])
        result = func(*args, **(kwargs or {}))
        if func in _SQUASHES:
            self.squashed = result, args[0]
        elif self.bypass and func in _STAIRCASES and args[0].requires_grad:
            result = result.detach() + (args[0] - args[0].detach())
        return result


def _unmasked_logits(model: nn.Module, bypass: bool, x: Tensor) -> Tensor:
    with _SeeThrough(x if bypass else None) as seen:
        output = model(x.clone())
    return as_logits(seen.squashed[1] if seen.squashed and output is seen.squashed[0] else output)


@dataclass(frozen=True)
class Diagnosis:
    """Attributes:
    signs: What was found, in words.
    search: What attacks should call in place of the model.
    """

    signs: tuple[str, ...]
    search: Logits


def diagnose(model: nn.Module, fast: Logits, x: Tensor) -> Diagnosis:
    """Look for masking on one batch. The model is in evaluation mode."""
    plain = as_logits(model(x.clone()))
    again = (as_logits(model(x.clone())) for _ in range(3))
    random = not all(torch.allclose(plain, other, 1e-4, 1e-5, equal_nan=True) for other in again)
    with _SeeThrough(None) as seen:
        output = model(x.clone())
    squashed = seen.squashed is not None and output is seen.squashed[0]
    with torch.enable_grad():
        points = x.clone().requires_grad_()
        try:
            logits = _unmasked_logits(model, False, points)
            lead = -margin(logits, logits.argmax(1), logits.argmax(1))
            gradient = torch.autograd.grad(lead.sum(), points)[0]
        except RuntimeError:  # The model leaves autograd altogether.
            lead, gradient = torch.zeros(1), torch.zeros_like(x)
    useless = ~gradient.nan_to_num().flatten(1).any(1) & ~plain.isnan().any(1)
    flat = bool(useless.float().mean() >= _ZERO_GRADIENT_SHARE)
    found = {
        RANDOM: random,
        PROBABILITIES: squashed,
        SATURATED: lead.nanmedian() > _SATURATED_LEAD,
        ZERO_GRADIENTS: flat,
    }
    search = partial(_unmasked_logits, model, False) if squashed else fast
    signs = tuple(sign for sign in found if found[sign])
    return Diagnosis(signs, partial(_bypassing, model, search) if flat else search)


def _bypassing(model: nn.Module, plain: Logits, x: Tensor) -> Tensor:
    if x.requires_grad:
        with suppress(RuntimeError):  # Some library of its own refuses tensors with gradients.
            return _unmasked_logits(model, True, x)
    with torch.no_grad():
        return plain(x.detach())
