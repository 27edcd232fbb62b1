"""Split examples into parts: shards for clients, or a held-out set."""

import numpy as np
import torch
from torch import Tensor

from unswayed.core.errors import require
from unswayed.core.examples import Examples, as_examples
from unswayed.core.names import require_name
from unswayed.core.seeding import derive_seed, stream

PARTITIONS = ("iid", "dirichlet", "sorted")


def partition(
    data: object, clients: int, scheme: str = "iid", *, alpha: float = 0.5, seed: int = 0
) -> list[Examples]:
    """One shard for each client. No shard is empty.

    Args:
        data: An (x, y) pair, a Dataset or a DataLoader.
        scheme: "iid" deals at random. "sorted" cuts the examples, sorted by label, into equal
            runs. "dirichlet" splits each class by shares drawn from Dirichlet(alpha).
        alpha: Lower values give each client fewer classes.
    """
    require_name("partition", scheme, PARTITIONS)
    examples = as_examples(data)
    require(
        1 <= clients <= len(examples),
        f"Cannot split {len(examples)} examples over {clients} clients. Each needs at least one.",
    )
    order = torch.randperm(len(examples), generator=stream(seed, "partition"))
    if scheme != "iid":
        order = order[examples.y[order].argsort(stable=True)]
    if scheme == "dirichlet":
        shards = _dirichlet(order, examples.y[order], clients, alpha, seed)
    else:
        shards = list(order.tensor_split(clients))
    return [examples.subset(shard) for shard in shards]


def _dirichlet(
    order: Tensor, labels: Tensor, clients: int, alpha: float, seed: int
) -> list[Tensor]:
    require(alpha > 0, f"alpha must be above 0, but is {alpha}.")
    random = np.random.default_rng(derive_seed(seed, "dirichlet"))
    by_class = []
    for members in order.split(labels.unique_consecutive(return_counts=True)[1].tolist()):
        ends = random.dirichlet([alpha] * clients).cumsum()[:-1] * len(members)
        by_class.append(members.tensor_split(ends.round().astype(int).tolist()))
    shards = [torch.cat(parts) for parts in zip(*by_class, strict=True)]
    for client, shard in enumerate(shards):
        if not len(shard):
            donor = max(range(clients), key=lambda other: len(shards[other]))
            gift = min(len(shards[donor]) // 2, max(len(order) // clients // 10, 1))
            shards[client], shards[donor] = shards[donor][:gift], shards[donor][gift:]
    return shards


def hold_out(labels: Tensor, share: float, purpose: str) -> Tensor:
    """Mark about this share of each class. No run's seed changes it, so that runs compare."""
    order = np.random.RandomState(derive_seed(0, purpose) % 2**32).permutation(len(labels))
    order = order[np.argsort(labels.numpy()[order], kind="stable")]
    held = np.zeros(len(labels), dtype=bool)
    held[order] = np.diff(np.floor(np.arange(len(labels) + 1) * share + 1e-9)) > 0
    return torch.from_numpy(held)
