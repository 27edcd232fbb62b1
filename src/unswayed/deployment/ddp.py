"""A robust rule in place of DistributedDataParallel's mean."""

from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from unswayed.aggregators import Aggregate, GuardedScreening, Rule
from unswayed.core import flat
from unswayed.core.errors import require


@dataclass
class RobustHook:
    """Attributes:
    last: The rule's latest result, whose `kept` says which ranks were used.
    """

    model: DistributedDataParallel
    rule: Rule
    last: Aggregate | None = None
    gradients: dict[int, Tensor] = field(default_factory=dict)
    waiting: list[tuple[Future[Tensor], Tensor]] = field(default_factory=list)


def _hook(state: RobustHook, bucket: dist.GradBucket) -> Future[Tensor]:
    """Holds every bucket back until the last, so that the rule judges whole gradients."""
    buffer = bucket.buffer()
    future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
    state.waiting.append((future, buffer))
    state.gradients.update(zip(map(id, bucket.parameters()), bucket.gradients(), strict=True))
    if bucket.is_last():
        # DDP regroups its buckets after the first step, so the model's order is the stable one.
        weights = (id(weight) for weight in state.model.parameters())
        gradients = [state.gradients[weight] for weight in weights if weight in state.gradients]
        own, group = flat.flatten(gradients), state.model.process_group
        everyone = own.new_empty(dist.get_world_size(group), len(own))
        dist.all_gather(list(everyone), own, group)
        with torch.no_grad():
            state.last = state.rule(everyone, state.last.state if state.last else None)
        flat.assign(gradients, state.last.value)
        for done, result in state.waiting:
            done.set_result(result)
        state.waiting, state.gradients = [], {}
    return future


def register_robust_hook(model: DistributedDataParallel, rule: Rule | None = None) -> RobustHook:
    """Make a DDP model aggregate its workers' gradients with a rule, `GuardedScreening` by default.

    Every worker receives every gradient, so memory and traffic grow with the number of workers.

    >>> hook = register_robust_hook(ddp_model)
    """
    require(
        isinstance(model, DistributedDataParallel),
        "Wrap the model in DistributedDataParallel before registering the hook.",
    )
    state = RobustHook(model, rule or GuardedScreening())
    state.rule.check(dist.get_world_size(model.process_group))
    model.register_comm_hook(state, _hook)
    return state
