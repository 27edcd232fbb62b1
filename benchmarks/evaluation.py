"""The default evaluation beside the reference AutoAttack, on the same model and examples.

Times are CPU seconds, so run it with OMP_NUM_THREADS=1.
"""

import argparse
import time
from pathlib import Path

import torch
from pyautoattack import AutoAttack
from torch import nn

import unswayed as us
from unswayed.adversarial.threats import THREATS
from unswayed.models.weights import load_weights


class Rounded(nn.Module):
    """Masks gradients by rounding inputs to 8 bits."""

    def forward(self, x):
        return (x * 255).round() / 255


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", type=Path, help="a run folder, or weights of the small CNN")
parser.add_argument("--data", default="mnist")
parser.add_argument("--norm", choices=THREATS, default="linf")
parser.add_argument("--epsilon", type=float, default=0.3)
parser.add_argument("--examples", type=int, default=500)
parser.add_argument("--rounded", action="store_true", help=Rounded.__doc__)
parser.add_argument("--channels-last", action="store_true", help="convert the model first")
arguments = parser.parse_args()

x, y = us.load_data(arguments.data).test.first(arguments.examples).tensors()
if arguments.model.is_dir():
    model = us.load(arguments.model)
else:
    model = us.make_model("small-cnn", x.shape[1:], 10)
    load_weights(model, arguments.model)
if arguments.channels_last:
    model = model.to(memory_format=torch.channels_last)
model = (nn.Sequential(Rounded(), model) if arguments.rounded else model).eval()

began = time.process_time()
report = us.evaluate(model, (x, y), THREATS[arguments.norm](arguments.epsilon))
ours = time.process_time() - began
print(f"unswayed: {int((~report.robust).sum())} of {len(x)} wrong, in {ours:.1f} s", flush=True)

began = time.process_time()
peer = AutoAttack(model, norm=arguments.norm.capitalize(), eps=arguments.epsilon, seed=0)
points, _ = peer.run_standard_evaluation(x, y, batch_size=128)
theirs = time.process_time() - began
with torch.no_grad():
    wrong = model(points).argmax(1) != y
print(f"pyautoattack: {int(wrong.sum())} wrong, in {theirs:.1f} s: {theirs / ours:.1f}× as long")
print(f"Broken by pyautoattack alone: {int((wrong & report.robust).sum())}")
print(f"Threads: {torch.get_num_threads()}. Masking: {list(report.masking)}")
