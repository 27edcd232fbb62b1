"""A single call in a new process, imports and any compiling included, beside a peer's."""

import subprocess
import sys
from functools import partial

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


def compare(job, peer, theirs, ours):
    contenders = {
        name: partial(subprocess.run, [sys.executable, "-c", code], check=True)
        for name, code in ((peer, theirs), ("ours", ours))
    }
    print_row(job, take_turns(contenders, 3), peer)


for length in (1000, 1_000_000):
    codes = (KRUM.format(module=module, length=length) for module in ("byzfl", "unswayed"))
    compare(f"Krum, 20 × {length:,}", "ByzFL", *codes)
for batch in (8, 32, 128):
    start = STEP.format(batch=batch)
    compare(f"TRADES step, batch {batch}", "torchattacks", start + PEER_STEP, start + OUR_STEP)
