"""What the hungriest rule adds to the peak memory of a process that holds the updates."""

import resource

import torch

from unswayed.aggregators import RULES
from unswayed.experiment.methods import make_rule

x = torch.randn(20, 10_000_000)
rules = [
    make_rule(name, 1e4 if name in ("screening", "centered-clipping") else None, tolerate=3)
    for name in (*RULES, "arc+nnm+trimmed-mean", "bucketing+median")
]


def peak_after(updates):
    for rule in rules:
        rule(updates)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def report(form, updates):
    print(f"20 × 10,000,000 {form}: {(peak_after(updates) - before) / x.nbytes:.0%} of it again")


before = peak_after(x[:, :50_000].clone())  # This loads the kernels.
report("as a matrix", x)
report("as state dicts", [dict(enumerate(row.chunk(50))) for row in x])
x[3, 0] = torch.nan
report("with a NaN", x)
