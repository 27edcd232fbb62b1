"""Whole commands, start-up included, and the memory of large simulations."""

import tempfile

import numpy as np
from timing import print_command

SIMULATE = "simulate --quiet --poison alie --data"
JOBS = {
    "--help": "--help",
    "train, mlp on the digits": "train --quiet --data digits --model mlp --epsilon 0.1 --out run",
    "evaluate, 100 digits": "evaluate run --quiet --examples 100",
    "demo": "demo --quiet",
    "100 clients, mlp": f"{SIMULATE} grey.npz --clients 100 --byzantine 15 --rounds 10",
    "1,000 clients, mlp": f"{SIMULATE} grey.npz --clients 1000 --byzantine 150 --rounds 10",
    "20 clients, ResNet-18": f"{SIMULATE} colour.npz --model resnet18 --byzantine 3 --rounds 2",
}

with tempfile.TemporaryDirectory() as folder:
    for name, shape in {"grey": (20_000, 1, 28, 28), "colour": (1000, 3, 32, 32)}.items():
        x = np.random.randint(256, size=shape, dtype=np.uint8)
        np.savez(f"{folder}/{name}.npz", x=x, y=np.arange(len(x)) % 10)
    for job, line in JOBS.items():
        print_command(job, line, folder)
