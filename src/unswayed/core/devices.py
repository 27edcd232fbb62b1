"""Where work runs, and in what precision."""

import functools
import itertools
import os
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from unswayed.core.errors import UnswayedError, require
from unswayed.core.names import require_name

Precision = Literal["auto", "float32", "bfloat16"]

_GPU = "cuda"


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise UnswayedError(f"Unknown device '{name}'. Choose auto, cpu, cuda or cuda:N.")
    require(
        device.type == "cpu" or (device.index or 0) < torch.cuda.device_count(),
        f"PyTorch sees no device '{name}' on this machine. Use the device 'cpu'.",
    )
    return device


def device_of(model: nn.Module, default: torch.device | None = None) -> torch.device:
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        return tensor.device
    return default or torch.device("cpu")


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device. A copy to a GPU does not wait for the work that is queued there."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def check_precision(precision: str) -> None:
    require_name("precision", precision, get_args(Precision))


def is_fast_gpu(device: torch.device) -> bool:
    """Whether to take the paths that only a GPU has: graphs, fused kernels and bfloat16."""
    return device.type == _GPU and os.environ.get("UNSWAYED_FAST_CUDA") == "1"


@functools.cache
def has_fast_bfloat16(device_type: str) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device_type != "cpu":
        return False
    capabilities: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@functools.cache
def reuse_freed_memory() -> None:
    """Spare each step thousands of page faults.

    glibc hands freed memory back to the system once it holds twice the largest block that it has
    freed, counting blocks of up to 32 MB. So free one such block, which is never touched.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
