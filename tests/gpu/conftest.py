"""Without a GPU, these tests run on stand-ins, which check our logic and none of CUDA's."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from unswayed.adversarial.layers import rerouting
from unswayed.core import devices

aten = torch.ops.aten


class StandInGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats kernels on the same memory and cannot wait for a value."""

    capturing = False

    def capture_begin(self, *arguments, **options):
        self.calls, self.undo, StandInGraph.capturing = [], [], True
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        StandInGraph.capturing = False
        for tensor, before in reversed(self.undo):
            tensor.data.copy_(before)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        masked = func is aten.index.Tensor and args[1][0].dtype == torch.bool
        if masked or func is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        # Recording runs nothing, so what outlives it must be put back.
        lasting = args[3:5] if func is aten.native_batch_norm.default else ()
        lasting += args[:1] if func is aten.add_.Tensor and args[0].dtype == torch.long else ()
        self.undo += [(tensor, tensor.clone()) for tensor in lasting if tensor is not None]
        result = func(*args, **(kwargs or {}))
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.calls:
                again = func(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.data.copy_(new)


def add_and_rectify(input, weight, added, scale, bias, *geometry):
    return (torch.conv2d(input, weight, bias, *geometry) + added).relu()


@pytest.fixture
def gpu(monkeypatch):
    """The device on which the paths for GPUs run."""
    monkeypatch.setenv("UNSWAYED_FAST_CUDA", "1")
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
        return "cuda"
    for name, stand_in in {
        "CUDAGraph": StandInGraph,
        "Stream": lambda device: None,
        "device": nullcontext,
        "stream": nullcontext,
        "graph_pool_handle": lambda: None,
        "is_current_stream_capturing": lambda: StandInGraph.capturing,
        "memory_reserved": lambda device: 0,
        "get_device_properties": lambda device: SimpleNamespace(total_memory=1),
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_and_rectify)
    monkeypatch.setattr(
        torch, "cudnn_convolution_relu", lambda x, w, *rest: add_and_rectify(x, w, 0, 1, *rest)
    )
    monkeypatch.setattr(rerouting, "has_onednn", lambda dtype: False)
    monkeypatch.setattr(devices, "_GPU", "cpu")
    return "cpu"


@pytest.fixture
def real_gpu(gpu):
    if gpu != "cuda":
        pytest.skip("needs a CUDA GPU")
    return gpu


@pytest.fixture
def plainly(monkeypatch):
    """A context in which the paths for GPUs are off."""

    @contextmanager
    def off():
        with monkeypatch.context() as patch:
            patch.setenv("UNSWAYED_FAST_CUDA", "0")
            yield

    return off


@pytest.fixture
def replays(gpu, monkeypatch):
    """Grows by one entry for each replay of a graph."""
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: seen.append(replay(self)))
    return seen
