"""Matrix products through oneDNN, which on AMD's CPUs takes half the time of PyTorch's BLAS."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from unswayed.core.devices import has_fast_bfloat16

_WORTH_A_CALL = 1 << 22  # Multiplications.


@functools.cache
def has_onednn(dtype: torch.dtype) -> bool:
    x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_fast_bfloat16("cpu"))
    return x86 and native and torch.backends.mkldnn.is_available()


def is_large_product(input: Tensor, weight: Tensor) -> bool:
    return input.numel() * weight.shape[0] >= _WORTH_A_CALL


def multiply(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, where no gradient is needed."""
    if not (is_large_product(input, weight) and input.is_cpu and has_onednn(weight.dtype)):
        return F.linear(input, weight, bias)
    if not weight.is_contiguous():  # With gaps in it, oneDNN takes a thousand times as long.
        weight = weight.T.contiguous().T
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
