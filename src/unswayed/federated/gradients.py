"""Clients' minibatch gradients: one client at a time, or many in one pass."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unswayed.core.devices import device_of, is_fast_gpu
from unswayed.core.flat import running_statistics, trainable
from unswayed.core.graphs import Replay, recorded
from unswayed.core.modules import call_with, has_layer
from unswayed.core.objective import Objective, SearchingObjective

Loss = Callable[..., Tensor]
Gradients = tuple[list[Tensor], Tensor]
"""A gradient for each trainable weight, and the loss. The next call may overwrite them."""


class Batches(NamedTuple):
    """One batch for each of some clients, along the first axis."""

    x: Tensor
    y: Tensor
    generators: Sequence[torch.Generator]


def gradient(model: nn.Module, objective: Objective, batches: Batches) -> Gradients:
    """For a single client. `.grad` is not touched."""
    loss, tensors = _searched(model, objective, batches)
    return _replayed(_alone, model, loss, [tensor[0] for tensor in tensors])


def batched_gradients(model: nn.Module, objective: Objective, batches: Batches) -> Gradients:
    """As `gradient`, with a first axis for the clients.

    Raises:
        RuntimeError: If the model or the objective draws random numbers or branches on values.
    """
    loss, tensors = _searched(model, objective, batches)
    return _replayed(_shared if is_fast_gpu(batches.x.device) else _copied, model, loss, tensors)


def batching_pays(model: nn.Module) -> bool:
    """A CPU's batched convolutions are no faster than a loop, and BatchNorm cannot be batched.

    This is a fixed test and not a timing, so that a seed always gives the same run.
    """
    convolutional = has_layer(model, (nn.Conv1d, nn.Conv2d, nn.Conv3d))
    return not (running_statistics(model) or (convolutional and not is_fast_gpu(device_of(model))))


def _searched(
    model: nn.Module, objective: Objective, batches: Batches
) -> tuple[Loss, list[Tensor]]:
    """What is left to differentiate after any search, and its arguments besides the model."""
    x, y, generators = batches
    if not isinstance(objective, SearchingObjective):
        return objective, [x, y]
    start = torch.cat([objective.draw(*own) for own in zip(x, generators, strict=True)])
    perturbed = objective.search(model, x.flatten(0, 1), y.flatten(0, 1), start)
    return objective.loss, [x, y, perturbed.reshape(x.shape)]


def _replayed(
    differentiate: Callable[..., Gradients], model: nn.Module, loss: Loss, tensors: list[Tensor]
) -> Gradients:
    run = partial(differentiate, model, loss)
    replay = recorded(model, (differentiate, loss), tensors[0], partial(Replay, run, *tensors))
    return (replay or run)(*tensors)


def _alone(model: nn.Module, loss: Loss, *tensors: Tensor) -> Gradients:
    with torch.enable_grad():
        value = loss(model, *tensors)
    weights = list(trainable(model).values())
    return list(torch.autograd.grad(value, weights, materialize_grads=True)), value.detach()


def _shared(model: nn.Module, loss: Loss, *tensors: Tensor) -> Gradients:
    """Every layer runs on all examples at once, and only its weight's gradient is split."""
    weights = {name: weight.detach() for name, weight in trainable(model).items()}
    each = torch.func.grad_and_value(lambda own, *data: call_with(own, loss, model, *data))
    gradients, losses = torch.vmap(partial(each, weights))(*tensors)
    return list(gradients.values()), losses


def _copied(model: nn.Module, loss: Loss, *tensors: Tensor) -> Gradients:
    """Each client has a view of the weights. This spares a CPU's short runs a slow import."""
    copies = {
        name: weight.detach().expand(len(tensors[0]), *weight.shape).requires_grad_()
        for name, weight in trainable(model).items()
    }
    with torch.enable_grad(), _WeightsFirst():
        losses = torch.vmap(lambda own, *data: call_with(own, loss, model, *data))(copies, *tensors)
        total = losses.sum()
    gradients = torch.autograd.grad(total, list(copies.values()), materialize_grads=True)
    return list(gradients), losses.detach()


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
