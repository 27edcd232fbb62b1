"""Run work on PyTorch's own threads.

They spin for milliseconds after each operation, so a second pool would fight them for the cores.
"""

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)


@functools.cache
def _parallel_for() -> Any:
    """Part of PyTorch's stable C interface."""
    library = ctypes.CDLL("torch_cpu" if sys.platform == "win32" else torch._C.__file__)
    function = library.torch_parallel_for
    function.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_void_p]
    return function


def launch(kernel: Any, count: int, *job: Tensor | int | None) -> None:
    """Split a range over the threads, for the C function `(begin, end, job)` at `kernel.address`.

    It reads the job as 64-bit words, in which a tensor is its address and None is 0.
    """
    words = [word.data_ptr() if isinstance(word, Tensor) else word or 0 for word in job]
    _parallel_for()(0, count, 1, kernel.address, (ctypes.c_int64 * len(words))(*words))


def in_parallel(work: Callable[[int], T], count: int) -> list[T]:
    """`[work(i) for i in range(count)]`, without gradients. Work must release the GIL."""
    results: list[Any] = [None] * count
    errors: list[BaseException] = []
    waiting, inferring = iter(range(count)), torch.is_inference_mode_enabled()

    def run(*_: Any) -> None:
        try:
            with torch.inference_mode(inferring), torch.no_grad():  # Each thread has its own modes.
                for i in waiting:
                    results[i] = work(i)
        except BaseException as error:  # It cannot pass through C.
            errors.append(error)

    _parallel_for()(0, count, 1, _Callback(run), None)
    if errors:
        raise errors[0]
    if next(waiting, None) is not None:  # ctypes swallowed a Ctrl-C that came before the `try`.
        raise KeyboardInterrupt
    return results
