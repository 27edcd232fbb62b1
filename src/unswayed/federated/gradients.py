"""Clients' minibatch gradients: one client at a time, or many in one pass."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unswayed.core.flat import running_statistics, trainable
from unswayed.core.modules import call_with, has_layer
from unswayed.core.objective import Objective, SearchingObjective


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    generator: torch.Generator


def gradient(model: nn.Module, objective: Objective, batch: Batch) -> tuple[list[Tensor], Tensor]:
    """One client's gradient for each trainable weight, and its loss. `.grad` is not touched."""
    x, y, generator = batch
    with torch.enable_grad():
        if isinstance(objective, SearchingObjective):
            perturbed = objective.search(model, x, y, objective.draw(x, generator))
            loss = objective.loss(model, x, y, perturbed)
        else:
            loss = objective(model, x, y)
    weights = list(trainable(model).values())
    return list(torch.autograd.grad(loss, weights, materialize_grads=True)), loss.detach()


def batching_pays(model: nn.Module) -> bool:
    """Batched convolutions measure no faster than a loop, and BatchNorm cannot be batched.

    This is a fixed test and not a timing, so that a seed always gives the same run.
    """
    convolutions = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    return not has_layer(model, convolutions) and not running_statistics(model)


class _WeightsFirst(TorchFunctionMode):
    """Under vmap, x·Wᵀ gives each gradient transposed in memory, which is slow to add to a row."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is not F.linear or len(args) != 3 or args[0].ndim != 2:
            return func(*args, **(kwargs or {}))
        input, weight, bias = args
        output = (weight @ input.T).T.contiguous()
        return output if bias is None else output + bias.to(output.dtype)


def batched_gradients(
    model: nn.Module, objective: Objective, batches: Sequence[Batch]
) -> tuple[list[Tensor], Tensor]:
    """As `gradient`, with a first axis for the clients.

    Raises:
        RuntimeError: If the model or the objective draws random numbers or branches on values.
    """
    tensors = [torch.stack([b.x for b in batches]), torch.stack([b.y for b in batches])]
    loss: Callable[..., Tensor] = objective
    if isinstance(objective, SearchingObjective):
        x, y = (tensor.flatten(0, 1) for tensor in tensors)
        start = torch.cat([objective.draw(b.x, b.generator) for b in batches])
        tensors.append(objective.search(model, x, y, start).view_as(tensors[0]))
        loss = objective.loss
    copies = {
        name: weight.detach().expand(len(batches), *weight.shape).requires_grad_()
        for name, weight in trainable(model).items()
    }
    with torch.enable_grad(), _WeightsFirst():
        losses = torch.vmap(lambda own, *data: call_with(own, loss, model, *data))(copies, *tensors)
        total = losses.sum()
    gradients = torch.autograd.grad(total, list(copies.values()), materialize_grads=True)
    return list(gradients), losses.detach()
