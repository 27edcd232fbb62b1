"""Muon (Jordan and others, 2024), which learns in few epochs by orthogonalising each update."""

from collections.abc import Iterable

import torch
from torch import Tensor

# The quintic that Jordan and others chose to push singular values towards 1 in five steps.
_QUINTIC = (3.4445, -4.7750, 2.0315)
# The root mean square of a typical AdamW update, so that one learning rate suits both.
_ADAMW_SIZE = 0.2
_SMALLEST_SIDE = 16


def orthogonalise(matrix: Tensor) -> Tensor:
    """Approximate UVᵀ for the matrix UΣVᵀ, by Newton–Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


class Muon(torch.optim.AdamW):
    """Muon for hidden weights, and AdamW for biases and for layers too thin to orthogonalise.

    `torch.optim.Muon` takes no convolutions and always works in bfloat16.
    """

    def __init__(
        self, parameters: Iterable[Tensor], lr: float, momentum: float, weight_decay: float
    ) -> None:
        super().__init__(parameters, lr, betas=(momentum, 0.99), weight_decay=weight_decay)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None or weight.ndim < 2:
                    continue
                sides = len(weight), weight[0].numel()
                if min(sides) < _SMALLEST_SIDE:
                    continue
                state = self.state[weight]
                if not state:
                    # AdamW reads `step` in every state when it loads a checkpoint.
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                state["momentum"].lerp_(weight.grad, 1 - group["betas"][0])
                nesterov = weight.grad.lerp(state["momentum"], group["betas"][0])
                update = orthogonalise(nesterov.reshape(sides)).reshape(weight.shape)
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.sub_(update, alpha=group["lr"] * _ADAMW_SIZE * max(sides) ** 0.5)
                weight.grad = None  # AdamW skips weights without a gradient.
        super().step()
