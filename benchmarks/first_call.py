"""One aggregation in a new process, imports and any compiling included, beside ByzFL's."""

import os
import subprocess
import sys
import tempfile

from timing import print_row, take_turns


def in_new_process(module, length, compiled=True):
    code = f"import torch, {module}; {module}.Krum(3)(torch.randn(20, {length}))"

    def run():
        with tempfile.TemporaryDirectory() as empty:
            cache = {} if compiled else {"NUMBA_CACHE_DIR": empty}
            subprocess.run([sys.executable, "-c", code], env=os.environ | cache, check=True)

    return run


for length in (1000, 1_000_000):
    contenders = {
        "ByzFL": in_new_process("byzfl", length),
        "ours": in_new_process("unswayed", length),
        "ours, first ever": in_new_process("unswayed", length, compiled=False),
    }
    print_row(f"Krum, 20 × {length:,}", take_turns(contenders, 2), "ByzFL")
