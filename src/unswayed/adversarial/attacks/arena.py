"""Where attacks run. The arena scores every point that they try, and it alone gives verdicts."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from unswayed.adversarial.attacks.losses import Loss, margin
from unswayed.adversarial.threats import Threat
from unswayed.core.modules import as_logits

Logits = Callable[[Tensor], Tensor]

# An attack goes on until the wrong class leads by this share of the logits' size, so that
# rounding in another batch cannot undo the error.
_FIRM = 1e-5
_VERDICT_DRAWS = 16
_SEARCH_DRAWS = 8


class Lanes:
    """Searches that run side by side, one in each row of every attribute.

    `owner` is the example that a lane attacks. Several lanes may share one, with other targets or
    starts. An attack adds attributes of its own, and `keep` drops finished rows from them all.
    """

    owner: Tensor
    x: Tensor
    y: Tensor
    target: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        self.__dict__.update(tensors)

    def __len__(self) -> int:
        return len(self.owner)

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(name)

    def __setattr__(self, name: str, value: Tensor) -> None:
        self.__dict__[name] = value

    def keep(self, mask: Tensor) -> bool:
        """Drop the other lanes, and say whether any is left."""
        if not mask.all():
            self.__dict__.update({name: rows[mask] for name, rows in vars(self).items()})
        return len(self) > 0


class Attack(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, arena: "Arena", examples: Tensor) -> None:
        """Try to break these of the arena's examples."""


class Arena:
    """One block of examples under attack.

    Attributes:
        margins: For each example and class, the least lead of the true class seen so far.
        best: The point with the least margin so far; for a broken example, the one that broke it.
        broken_by: The name of the attack that broke each broken example.
    """

    def __init__(
        self,
        model: nn.Module,
        search: Logits,
        threat: Threat,
        x: Tensor,
        y: Tensor,
        *,
        batch_size: int,
        generator: torch.Generator,
        random: bool = False,
        rounding: float = 0.0,
    ) -> None:
        self.model, self.search, self.threat = model, search, threat
        self.x, self.y, self.best = x, y, x.clone()
        self.batch_size, self.generator = batch_size, generator
        self.random, self.rounding = random, rounding
        self.passes = 0
        self.clean_logits, wrong, _ = self.judge(x, y)
        self.correct = ~wrong
        self.open = self.correct.clone()
        self.margins = _leads(self.clean_logits, y)
        self.broken_by: dict[int, str] = {}
        self._attack = ""

    @property
    def classes(self) -> int:
        return self.margins.shape[1]

    def survivors(self) -> Tensor:
        """The examples still standing, those nearest to falling first."""
        standing = self.open.nonzero()[:, 0]
        return standing[self.margins[standing].amin(1).argsort(stable=True)]

    def attack(self, attack: Attack, examples: Tensor) -> Tensor:
        """Run an attack on those of these examples that still stand. Return which of them fell."""
        standing = self.open[examples]
        self._attack = attack.name
        if standing.any():
            attack.run(self, examples[standing])
        return standing & ~self.open[examples]

    def lanes(self, examples: Tensor, targets: Tensor | None = None) -> Lanes:
        """One lane for each example, or for each entry of [examples, k] target classes."""
        owner = examples.repeat_interleave(1 if targets is None else targets.shape[1])
        target = self.y[owner] if targets is None else targets.reshape(-1)
        return Lanes(owner=owner, x=self.x[owner], y=self.y[owner], target=target)

    def rivals(self, examples: Tensor, count: int, clean: bool = False) -> Tensor:
        """The wrong classes that came nearest to winning, at best or on the clean input."""
        leads = _leads(self.clean_logits, self.y) if clean else self.margins
        return leads[examples].argsort(dim=1, stable=True)[:, : min(count, self.classes - 1)]

    def logits(self, points: Tensor) -> Tensor:
        self.passes += len(points)
        return torch.cat([self._draw_logits(part) for part in self._split(points)])

    def gradient(
        self, lanes: Lanes, points: Tensor, loss: Loss, search: Logits | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, the loss and its gradient at each point."""
        self.passes += 2 * len(points)
        results = []
        for part, y, target in zip(*map(self._split, (points, lanes.y, lanes.target)), strict=True):
            with torch.enable_grad():
                part = part.detach().requires_grad_()
                logits = (search or self._draw_logits)(part)
                values = loss(logits, y, target)
                total = values.sum()
            if total.requires_grad:
                gradient = torch.autograd.grad(total, part, materialize_grads=True)[0]
            else:
                gradient = torch.zeros_like(part)
            results.append((logits.detach(), values.detach(), gradient))
        logits, values, gradient = (torch.cat(parts) for parts in zip(*results, strict=True))
        return logits, values, gradient

    def observe(self, lanes: Lanes, points: Tensor, logits: Tensor) -> Tensor:
        """Record what the search found, verify what looks broken, and say which lanes go on."""
        leads = _leads(logits, lanes.y)
        least = leads.amin(1)
        nearer = least < self.margins[lanes.owner].amin(1)
        if nearer.any():
            self._remember(lanes.owner[nearer], points[nearer], least[nearer])
        self.margins.scatter_reduce_(0, lanes.owner[:, None].expand_as(leads), leads, "amin")
        suspect = least <= 0
        if self.rounding:
            suspect |= least <= self.rounding * logits.abs().amax(1)
        if suspect.any():
            self._verify(lanes.owner[suspect], points[suspect])
        return self.open[lanes.owner]

    def judge(self, points: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The model's own logits, and whether it is wrong, and firmly so. NaN is wrong.

        A random model is wrong where at least half of its draws are.
        """
        draws = _VERDICT_DRAWS if self.random else 1
        self.passes += draws * len(points)
        logits = torch.stack([self._plain_logits(points) for _ in range(draws)])
        invalid = logits.isnan().any(2)
        wrong = ((logits.argmax(2) != y) | invalid).float().mean(0) >= 0.5
        logits = logits.mean(0)
        close = margin(logits, y, y) < _FIRM * logits.abs().amax(1)
        return logits, wrong, wrong & ~close

    def _verify(self, owner: Tensor, points: Tensor) -> None:
        points = self.threat.project(self.x[owner], points.nan_to_num())
        _, wrong, firm = self.judge(points, self.y[owner])
        for row, example in zip(wrong.nonzero()[:, 0].tolist(), owner[wrong].tolist(), strict=True):
            if self.open[example]:
                self.best[example], self.open[example] = points[row], ~firm[row]
                self.broken_by.setdefault(example, self._attack)

    def _remember(self, owner: Tensor, points: Tensor, least: Tensor) -> None:
        # Of an example's lanes, the last in this order has the least margin.
        order = least.argsort(descending=True)
        rows = dict(zip(owner[order].tolist(), order.tolist(), strict=True))
        rows = {example: row for example, row in rows.items() if example not in self.broken_by}
        self.best[list(rows)] = points[list(rows.values())]

    def _split(self, rows: Tensor) -> Any:
        return rows.tensor_split(-(-len(rows) // self.batch_size))

    def _plain_logits(self, points: Tensor) -> Tensor:
        return torch.cat([as_logits(self.model(part.clone())) for part in self._split(points)])

    def _draw_logits(self, points: Tensor) -> Tensor:
        if not self.random:
            return self.search(points)
        return torch.stack([self.search(points) for _ in range(_SEARCH_DRAWS)]).mean(0)


def _leads(logits: Tensor, y: Tensor) -> Tensor:
    """How far the true class leads each class. Over itself, by infinity; with NaN, by none."""
    leads = (logits.gather(1, y[:, None]) - logits).nan_to_num(0.0)
    return leads.scatter_(1, y[:, None], torch.inf)
