"""Augmentation of a whole batch at once, on the device where it is."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from unswayed.core.devices import send


@dataclass(frozen=True)
class ShiftAndFlip:
    """Moves each image by up to `shift` pixels, filling with zeros, and may mirror it."""

    shift: int = 4
    flip: bool = True

    def __call__(self, x: Tensor, generator: torch.Generator) -> Tensor:
        count, _, height, width = x.shape
        corners = torch.randint(2 * self.shift + 1, (2, count), generator=generator)
        top, left = send(corners, x.device)
        windows = F.pad(x, [self.shift] * 4).unfold(2, height, 1).unfold(3, width, 1)
        x = windows[torch.arange(count, device=x.device), :, top, left]
        if not self.flip:
            return x
        mirrored = send(torch.rand(count, 1, 1, 1, generator=generator) < 0.5, x.device)
        return torch.where(mirrored, x.flip(3), x)
