import copy
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

from unswayed.adversarial.frozen import frozen

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "unswayed"]
ENVIRONMENT = {
    **os.environ,
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT / "tests"),
    "GLOO_SOCKET_IFNAME": "lo",
    "no_proxy": "localhost,127.0.0.1",
}


@contextmanager
def processes(folder):
    """Gives a function that starts a process. All of them are ended on the way out."""
    started = []

    def start(*arguments, **options):
        log = Path(folder) / f"process-{len(started)}.log"
        with log.open("w") as file:
            options = {"env": ENVIRONMENT, "cwd": folder, **options}
            process = subprocess.Popen([*map(str, arguments)], stdout=file, stderr=file, **options)
        process.output = log.read_text
        started.append(process)
        return process

    try:
        yield start
    finally:
        for process in started:
            process.kill()
            process.wait()


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "timed out"
        time.sleep(0.02)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def weights_of(run):
    return load_file(Path(run) / "model.safetensors")


def conv_net(classes=4):
    """Has what real models have: BatchNorm, dropout, a residual and a `view`."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm = nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8)
            self.second, self.other = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8)
            self.dropout, self.head = nn.Dropout(0.1), nn.Linear(8 * 64, classes)
            for norm in (self.norm, self.other):
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.5, 2)

        def forward(self, x):
            x = self.norm(self.first(x)).relu()
            branch = self.second(x)
            x = (self.other(branch) + branch).relu()
            return self.head(self.dropout(x.view(len(x), -1)))

    return Net()


def clinic_rows(count=240):
    """A header and rows with mixed units, a category, gaps and a site column."""
    random = np.random.default_rng(0)
    rows = [["site", "age", "income", "dose", "ward", "outcome"]]
    for number in range(count):
        age, dose = int(random.integers(20, 90)), round(float(random.uniform(0, 3)), 2)
        income = "" if number % 17 == 3 else round(float(random.uniform(900, 90000)), 1)
        outcome = "ill" if age / 70 + dose / 3 > 1.25 else "well"
        rows.append(
            [f"s{number % 4}", age, income, dose, ("east", "west")[number % 3 == 0], outcome]
        )
    return [[str(cell) for cell in row] for row in rows]


def write_table(path, rows, delimiter=",", end="\n", start=""):
    Path(path).write_bytes((start + end.join(map(delimiter.join, rows)) + end).encode())
    return path


def flat_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def check_against_float64(model, x, precision):
    """A frozen model's logits and input gradients, on the batch and then on two examples."""
    wide = copy.deepcopy(model).double().eval()
    tolerance = 1e-5 if precision == "float32" else 2e-2
    with frozen(model, x, precision) as fixed:
        for part in (x, x[:2]):
            points = part.double().requires_grad_()
            expected = wide(points)
            slope = torch.randn(expected.shape)
            (steepest,) = torch.autograd.grad(expected, points, slope.double())
            found = fixed.gradient(part, lambda logits, slope=slope: slope)
            for ours, right in zip(found, (expected, steepest), strict=True):
                assert (ours - right).norm() <= tolerance * right.norm()
    assert all(weight.grad is None for weight in model.parameters())
