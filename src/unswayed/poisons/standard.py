"""Poisons that ignore the defence."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor, nn

from unswayed.core.objective import Objective, Standard
from unswayed.poisons.base import Knowledge, Memory, Poison


@dataclass(frozen=True)
class SignFlip(Poison):
    """Sends minus its own momentum, times `scale`."""

    scale: float = 1.0

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        return -self.scale * known.own, memory


@dataclass(frozen=True)
class LabelFlip(Poison):
    """Trains on the label C − 1 − y."""

    def objective(self, honest: Objective, classes: int, outnumbered: float) -> Objective:
        def flipped(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            return honest(model, x, torch.where(y < 0, y, classes - 1 - y))

        return flipped


@dataclass(frozen=True)
class StripRobustness(Poison):
    """Learns the clean task, and cancels whatever else the honest objective asks for.

    Under the plain mean, TRADES becomes standard training: clean accuracy stays and robust
    accuracy goes.
    """

    def objective(self, honest: Objective, classes: int, outnumbered: float) -> Objective:
        def stripped(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            clean = Standard()(model, x, y)
            return clean - outnumbered * (honest(model, x, y) - clean)

        return stripped


@dataclass(frozen=True)
class Mimic(Poison):
    """Copies the honest client that lies furthest along the top direction of variance, as found
    over the first `warmup` rounds (Karimireddy, He and Jaggi, ICLR 2022).
    """

    warmup: int = 50
    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        if not memory or known.state.round < self.warmup:
            offsets = known.honest - known.mean
            gram = (offsets @ offsets.T).nan_to_num(0, 0, 0).cpu().double() + memory.get("gram", 0)
            memory = {"gram": gram, "victim": torch.linalg.eigh(gram)[1][:, -1].abs().argmax()}
        return known.honest[int(memory["victim"])], memory


@dataclass(frozen=True)
class IPM(Poison):
    """Inner product manipulation: −scale · μ (Xie, Koyejo and Gupta, UAI 2019)."""

    scale: float = 0.1
    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        return -self.scale * known.mean, memory


@dataclass(frozen=True)
class ALIE(Poison):
    """A little is enough: μ − zσ (Baruch, Baruch and Goldberg, NeurIPS 2019).

    By default z = Φ⁻¹((n − f − s) / (n − f)), where s = ⌊n/2⌋ + 1 − f.
    """

    z: float | None = None
    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        z, honest = self.z, len(known.honest)
        if z is None:
            needed = max((honest + known.liars) // 2 + 1 - known.liars, 1)
            z = NormalDist().inv_cdf(max(honest - needed, 0.5) / honest)
        return known.mean - z * known.deviation, memory


@dataclass(frozen=True)
class Gaussian(Poison):
    """Independent noise of deviation `scale` in each coordinate."""

    scale: float = 1.0
    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        noise = torch.randn(known.liars, known.honest.shape[1], generator=known.generator)
        return self.scale * noise.to(known.honest), memory


@dataclass(frozen=True)
class Huge(Poison):
    """The same `value` in every coordinate."""

    value: float = 1e30
    trains = False

    def forge(self, known: Knowledge, memory: Memory) -> tuple[Tensor, Memory]:
        return torch.full_like(known.honest[0], self.value), memory


@dataclass(frozen=True)
class NaN(Huge):
    """NaN in every coordinate."""

    value: float = math.nan


@dataclass(frozen=True)
class Inf(Huge):
    """Infinity in every coordinate."""

    value: float = math.inf
