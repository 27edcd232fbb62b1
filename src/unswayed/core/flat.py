"""A model's tensors as one vector."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

STATISTICS = ("running_mean", "running_var")


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that train, with a tied one listed once."""
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def running_statistics(model: nn.Module) -> list[Tensor]:
    """BatchNorm's means and variances, which change with the data and have no gradient."""
    return [buffer for name, buffer in model.named_buffers() if name.endswith(STATISTICS)]


def count(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.detach().reshape(-1) for t in tensors]) if tensors else torch.empty(0)


def pieces(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Views of the last axis of `vector`, shaped as the tensors in `like`."""
    parts = vector.split([tensor.numel() for tensor in like], dim=-1) if like else []
    return [p.view((*vector.shape[:-1], *t.shape)) for p, t in zip(parts, like, strict=True)]


@torch.no_grad()
def assign(tensors: Sequence[Tensor], vector: Tensor) -> None:
    for tensor, piece in zip(tensors, pieces(vector, tensors), strict=True):
        tensor.copy_(piece)
