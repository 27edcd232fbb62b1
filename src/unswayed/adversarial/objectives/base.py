"""What the adversarial objectives share: the search and its settings."""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal, Self, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unswayed.adversarial.ascent import ascend
from unswayed.adversarial.chain import Chain, as_chain
from unswayed.adversarial.frozen import FrozenModel
from unswayed.adversarial.recorded import RecordedModel
from unswayed.adversarial.threats import Threat, draw_like
from unswayed.core.devices import Precision, check_precision
from unswayed.core.errors import require
from unswayed.core.fastpath import FastModel
from unswayed.core.graphs import recorded
from unswayed.core.modules import in_mode, without_ddp
from unswayed.core.names import require_name
from unswayed.core.objective import UNLABELED, as_labels, check_smoothing

Start = Literal["near", "uniform"]
Searched = FrozenModel | RecordedModel | Chain

_NEAR_NOISE = 0.001
_NEAR_MAGNIFICATION = 16.0


@dataclass(frozen=True)
class AdversarialObjective(ABC):
    """A loss on inputs that a search has perturbed. Call it as `objective(model, x, y)`.

    The search runs in evaluation mode and leaves the model as it was. The loss runs in whatever
    mode the model is in. A label of −1 marks an unlabelled example.

    Args:
        threat: The set that the search moves in.
        steps: Gradient steps in the search. 1 gives one-step training.
        step_size: In the units of epsilon. The default covers 2.5 radii in all, and at most
            1.25 in a step.
        final_step_size: If given, the step size moves to this one in equal decrements.
        start: "near" is x + 0.001 · N(0, 1), and "uniform" is anywhere in the threat set.
        label_smoothing: The share of each label's weight that is spread over all classes.
        precision: "auto" uses bfloat16 where it is faster; "float32" never does.
    """

    threat: Threat
    _: KW_ONLY
    steps: int = 10
    step_size: float | None = None
    final_step_size: float | None = None
    start: Start = "uniform"
    label_smoothing: float = 0.0
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        name = type(self).__name__
        require(
            isinstance(self.threat, Threat),
            f"{name} needs a threat such as Linf(8 / 255) or L2(0.5), not {self.threat!r}.",
        )
        require(
            isinstance(self.steps, int) and self.steps >= 0,
            f"{name}: steps must be a whole number of at least 0, but is {self.steps}.",
        )
        for size in (self.step_size, self.final_step_size):
            require(
                size is None or 0 <= size < math.inf,
                f"{name}: a step size must be finite and at least 0, but is {size}.",
            )
        require_name("start", self.start, get_args(Start))
        check_smoothing(self.label_smoothing)
        check_precision(self.precision)

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        return self.loss(model, x, y, self.perturb(model, x, y))

    def perturb(
        self, model: nn.Module, x: Tensor, y: Tensor, generator: torch.Generator | None = None
    ) -> Tensor:
        """The perturbed inputs that the loss would train on."""
        return self.search(model, x, y, self.draw(x, generator))

    def draw(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        self.threat.check(x)
        x = x.detach().to(torch.promote_types(x.dtype, torch.float32))
        if self.start == "uniform":
            return self.threat.sample(x, generator)
        noise = self.threat.to_data_units(draw_like(torch.randn, x, generator))
        return self.threat.project(x, torch.add(x, noise, alpha=_NEAR_NOISE))

    def search(self, model: nn.Module, x: Tensor, y: Tensor, start: Tensor) -> Tensor:
        # Lightning and others validate under inference mode, where no gradient can be taken.
        model = without_ddp(model)
        with torch.inference_mode(False), torch.no_grad(), in_mode(model, training=False):
            x = x.detach().to(start.dtype, copy=True)
            tensors = x, as_labels(y), start.clone()
            record = partial(RecordedModel, model, x, self.precision)
            if replayed := recorded(model, ("search", self.precision), x, record):
                return self._search_chunk(replayed, *tensors)
            if chain := as_chain(model, x, self.precision):
                return self._search_chunk(chain, *tensors)
            fixed = FrozenModel(model, x, self.precision)
            chunks = zip(*(t.tensor_split(fixed.chunks(x)) for t in tensors), strict=True)
            return torch.cat([self._search_chunk(fixed, *chunk) for chunk in chunks])

    def _search_chunk(self, model: Searched, x: Tensor, y: Tensor, start: Tensor) -> Tensor:
        # bfloat16 rounds by more than a near start moves, which would make the first step random
        # and the search weaker. A longer look the same way gives its direction.
        drowned = model.low_precision and self.start == "near"
        probe = x + _NEAR_MAGNIFICATION * (start - x) if drowned else None
        gradient = model.uphill(self._target(model, x, y))
        return ascend(gradient, self.threat, x, start, self.step_sizes(), probe)

    @abstractmethod
    def loss(self, model: nn.Module, x: Tensor, y: Tensor, perturbed: Tensor) -> Tensor:
        """The scalar to differentiate, once the search is done."""

    def step_sizes(self) -> list[float]:
        default = self.threat.epsilon * 2.5 / max(self.steps, 2)
        first = default if self.step_size is None else self.step_size
        last = first if self.final_step_size is None else self.final_step_size
        return [first + (last - first) * i / max(self.steps - 1, 1) for i in range(self.steps)]

    def scaled(self, factor: float) -> Self:
        """The same objective with the radius and the steps multiplied, as for a warm-up."""
        sizes = self.step_sizes() or [0.0]
        return replace(
            self,
            threat=replace(self.threat, epsilon=self.threat.epsilon * factor),
            step_size=sizes[0] * factor,
            final_step_size=sizes[-1] * factor,
        )

    def _target(self, model: Searched, x: Tensor, y: Tensor) -> Tensor:
        """The distribution that the search moves away from: the label, or else the prediction."""
        unlabeled = y == UNLABELED
        if isinstance(model, RecordedModel) or unlabeled.any():
            logits = model(x)
            y = torch.where(unlabeled, logits.argmax(1), y)
        else:
            logits = model(x[:2])
        return F.one_hot(y, logits.shape[1]).to(logits.dtype)

    def _both_logits(self, model: nn.Module, x: Tensor, perturbed: Tensor) -> tuple[Tensor, Tensor]:
        # Only one pass goes through a DDP wrapper, so that a step has one gradient exchange.
        fast, inner = FastModel(model, self.precision), without_ddp(model)
        return fast(x), (fast if inner is model else FastModel(inner, self.precision))(perturbed)


def kl_divergence(clean_logits: Tensor, perturbed_logits: Tensor) -> Tensor:
    """KL(softmax clean ‖ softmax perturbed) for each example, finite for any finite logits."""
    log_clean = clean_logits.log_softmax(1)
    return (log_clean.exp() * (log_clean - perturbed_logits.log_softmax(1))).sum(1)


def check_beta(name: str, beta: float) -> None:
    require(0 <= beta < math.inf, f"{name}: beta must be finite and at least 0, but is {beta}.")
