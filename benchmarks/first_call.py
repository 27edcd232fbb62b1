"""A single call in a new process, imports and any compiling included, beside a peer's."""

import os
import subprocess
import sys
import tempfile

from timing import print_row, take_turns

STEP = """
import torch, unswayed as us
x, y = torch.rand({batch}, 1, 28, 28), torch.randint(10, ({batch},))
model = us.make_model("small-cnn", x.shape[1:], 10)
"""
OUR_STEP = "us.TRADES(us.Linf(0.3))(model, x, y).backward()"
PEER_STEP = """
import torchattacks
(model(x) - model(torchattacks.TPGD(model, steps=10)(x, y))).square().sum().backward()
"""
KRUM = "import torch, {module}; {module}.Krum(3)(torch.randn(20, {length}))"


def in_new_process(code, compiled=True):
    def run():
        with tempfile.TemporaryDirectory() as empty:
            cache = {} if compiled else {"NUMBA_CACHE_DIR": empty}
            subprocess.run([sys.executable, "-c", code], env=os.environ | cache, check=True)

    return run


def compare(job, peer, theirs, ours):
    contenders = {
        peer: in_new_process(theirs),
        "ours": in_new_process(ours),
        "ours, first ever": in_new_process(ours, compiled=False),
    }
    print_row(job, take_turns(contenders, 3), peer)


for length in (1000, 1_000_000):
    codes = (KRUM.format(module=module, length=length) for module in ("byzfl", "unswayed"))
    compare(f"Krum, 20 × {length:,}", "ByzFL", *codes)
for batch in (8, 32, 128):
    start = STEP.format(batch=batch)
    compare(f"TRADES step, batch {batch}", "torchattacks", start + PEER_STEP, start + OUR_STEP)
