"""A network with its normalisation inside, so that radii are in the units of the data."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Classifier(nn.Module):
    """Standardises each channel or feature, runs the network, and returns plain logits."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], axes: int
    ) -> None:
        super().__init__()
        self.network = network
        shape = (-1, *[1] * (axes - 1))
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(shape))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(shape))

    def forward(self, x: Tensor) -> Tensor:
        # Against three channels' statistics, a grey image broadcasts to colour.
        output = self.network((x - self.mean) / self.std)
        return getattr(output, "logits", output)
