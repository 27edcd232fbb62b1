"""Record work on a GPU once, then replay it without Python: CUDA graphs, with guards.

A replay reads the model's tensors where they lie, so it follows training. It runs no Python, so
a recording is tied to a snapshot of all that the Python could depend on.
"""

import functools
import pickle
import random
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from unswayed.core.devices import is_fast_gpu

T = TypeVar("T")

_KEPT_PER_MODEL = 4
# Work that needs more of a GPU's memory keeps it busy anyway, and must not hold that for good.
_MEMORY_SHARE = 1 / 16
# This bounds how long a change that the snapshot cannot see goes unnoticed.
_REPLAYS = 500
_SNAPSHOT_DEPTH, _SNAPSHOT_ITEMS = 5, 64
_PLAIN = frozenset({int, float, bool, str, type(None)})
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers"}


class Replay(Generic[T]):
    """A function of CUDA tensors. Each call overwrites `outputs`, and returns them."""

    def __init__(self, function: Callable[..., T], *inputs: Tensor) -> None:
        self.inputs = [tensor.detach().clone() for tensor in inputs]
        self.graph, self.device = torch.cuda.CUDAGraph(), inputs[0].device
        # A cast that autocast had cached would be read long after it was freed.
        uncached = torch.autocast(
            "cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        with uncached, torch.cuda.device(self.device), torch.cuda.stream(_aside(self.device)):
            pool = torch.cuda.graph_pool_handle()
            self.graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self.outputs = function(*self.inputs)
            finally:
                self._end_capture(pool)

    def __call__(self, *inputs: Tensor) -> T:
        for fixed, given in zip(self.inputs, inputs, strict=False):
            fixed.copy_(given)
        self.graph.replay()
        return self.outputs

    def _end_capture(self, pool: Any) -> None:
        try:
            self.graph.capture_end()
        except RuntimeError:
            # PyTorch leaves its allocator and its generator capturing, until a capture succeeds.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.device.index, pool)
                torch._C._cuda_releasePool(self.device.index, pool)
            Replay(torch.neg, self.inputs[0].new_empty(1))
            raise


@functools.cache
def _aside(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@dataclass
class _Entry:
    recording: Any = None
    uses: int = 0


_entries: WeakKeyDictionary[nn.Module, dict[Hashable, _Entry]] = WeakKeyDictionary()


def recorded(model: nn.Module, purpose: Any, x: Tensor, record: Callable[[], T]) -> T | None:
    """What `record` built for this purpose, or None if the work must run as plain Python.

    That is so on a CPU, the first time, and for a model that waits for a value, has hooks, draws
    random numbers on the host or changes itself. A recording must not refer to its model.
    """
    if not is_fast_gpu(x.device) or torch.cuda.is_current_stream_capturing():
        return None
    key = _snapshot(model, purpose, x)
    if key is None:
        return None
    entries = _entries.setdefault(model, {})
    entry = entries[key] = entries.pop(key, _Entry())
    if len(entries) > _KEPT_PER_MODEL:
        del entries[next(iter(entries))]
    if entry.uses == 1 or (entry.recording is not None and entry.uses % _REPLAYS == 0):
        entry.recording = None
        entry.recording = _attempt(record, lambda: _snapshot(model, purpose, x), x.device)
    entry.uses += 1
    return entry.recording


def _attempt(record: Callable[[], T], snapshot: Callable[[], Any], device: Any) -> T | None:
    before, held = (snapshot(), _host_randomness()), torch.cuda.memory_reserved(device)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            recording = record()
    except RuntimeError:  # A real fault is raised again by the plain run.
        return None
    room = _MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory
    small = torch.cuda.memory_reserved(device) - held <= room
    return recording if small and before == (snapshot(), _host_randomness()) else None


def _host_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _snapshot(model: nn.Module, purpose: Any, x: Tensor) -> Hashable | None:
    found: list[Any] = [x.shape, x.dtype, x.device, torch.is_autocast_enabled("cuda")]
    found.append(_describe(purpose))
    for module in model.modules():
        if _is_opaque(module):
            return None
        found += [_describe(v) for name, v in vars(module).items() if name not in _BOOKKEEPING]
        custom = not type(module).__module__.startswith("torch.")
        found.append(_describe(type(module).forward) if custom else type(module))
    return tuple(found)


def _is_opaque(module: nn.Module) -> bool:
    return bool(
        isinstance(module, torch.jit.ScriptModule | nn.DataParallel)
        or "_orig_mod" in module._modules
        or module._compiled_call_impl
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
    )


def _describe(value: Any, depth: int = _SNAPSHOT_DEPTH) -> Hashable:
    """Changes when a number in the value does, or when a tensor in it moves."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        if value.numel() == 1 and not is_fast_gpu(value.device):  # A kernel takes it by value.
            return value.item()
        return value.data_ptr(), value.shape, value.dtype, value.requires_grad
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        settings = [v for v in named if type(v) in _PLAIN or isinstance(v, dict | list | Tensor)]
        enclosed = (cell.cell_contents for cell in value.__closure__ or () if cell != CellType())
        parts = [id(value.__code__), *settings, *enclosed]
    elif isinstance(value, MethodType):
        parts = [value.__func__, value.__self__]
    elif isinstance(value, dict | list | tuple):
        parts = list(value.values() if isinstance(value, dict) else value)
    elif hasattr(value, "__dict__") and not isinstance(value, nn.Module | type):
        parts = [type(value), *vars(value).values()]
    else:
        return id(value)
    shown = parts[-_SNAPSHOT_ITEMS:] if depth else ()
    return len(parts), *[_describe(part, depth - 1) for part in shown]
