"""Memory for long vectors. A fresh page can cost more than all the arithmetic done on it."""

import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

_LONG = 1 << 21
# As many as a round makes: the result and two of state. They are freed with the last one in use.
_SPARES = 3
_spares: weakref.WeakValueDictionary[Any, deque[Any]] = weakref.WeakValueDictionary()


def empty_vector(length: int, like: Tensor) -> Tensor:
    if not like.is_cpu or length < _LONG:
        return like.new_empty(length)
    spares = _spares.setdefault((length, like.dtype), deque(maxlen=_SPARES))
    try:
        memory = spares.pop()
    except IndexError:
        memory = np.empty(length, like.numpy().dtype)  # NumPy asks for huge pages.
    lent = memory[:]
    weakref.finalize(lent, spares.append, memory)
    return torch.from_numpy(lent)


def copy_of(vector: Tensor) -> Tensor:
    length = vector.numel()
    return vector.clone() if length < _LONG else empty_vector(length, vector).copy_(vector)
