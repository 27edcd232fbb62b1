"""Random streams that depend only on a seed and on what they are for."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch

CPU = torch.device("cpu")


def derive_seed(seed: int, *keys: int | str) -> int:
    """Mix a seed with keys such as (round, client, purpose)."""
    digest = hashlib.blake2b("/".join(map(str, (seed, *keys))).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def stream(seed: int, *keys: int | str) -> torch.Generator:
    """A private generator. It lives on the CPU, so every device sees the same draws."""
    return torch.Generator().manual_seed(derive_seed(seed, *keys))


@contextmanager
def borrowed_global_stream(
    seed: int, *keys: int | str, device: torch.device = CPU
) -> Iterator[None]:
    """Make dropout and weight initialisation repeatable, then restore the global generator."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        torch.cuda.init()
        index = torch.cuda.current_device() if device.index is None else device.index
        generators.append(torch.cuda.default_generators[index])
    saved = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed(derive_seed(seed, *keys))
    try:
        yield
    finally:
        for generator, state in zip(generators, saved, strict=True):
            generator.set_state(state)
