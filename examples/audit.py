"""Audit a model that was trained elsewhere, as a CI job would. It writes to the current folder."""

import subprocess
import sys
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression

import unswayed as us

Path("their_model.py").write_text(
    "from torch import nn\n\n\n"
    "def build():\n"
    "    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"
)
x, y = us.load_data("digits").train.tensors()
fitted = LogisticRegression(max_iter=1000).fit(x.flatten(1), y)
weights = {"1.weight": torch.tensor(fitted.coef_), "1.bias": torch.tensor(fitted.intercept_)}
torch.save(weights, "their_weights.pt")

command = (
    "unswayed evaluate --model their_model:build --weights their_weights.pt --data digits "
    "--epsilon 0.15 --min-robust-accuracy 0.6"
)
status = subprocess.run([sys.executable, "-m", *command.split()]).returncode
print(f"The job would exit with status {status}.")
