"""What the transport adds to a round, with a real server and real TLS connections on loopback.

The sites here answer at once with a stored update, so a round's time is all overhead: sending the
model, collecting the replies, and the server's step. They are threads of one other process.
"""

import json
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import torch

from unswayed.deployment import authority
from unswayed.deployment.kits import read_kit
from unswayed.deployment.layout import Layout, as_sent
from unswayed.deployment.link import take_part
from unswayed.experiment.saved import read_description
from unswayed.models.building import build

CASES = [("mlp", 5, 200), ("mlp", 50, 40), ("resnet18", 3, 6)]


class InstantSite:
    def prepare(self, setup):
        layout = Layout(build(read_description(setup, Path("setup"))[0])[0])
        self.fixed, self.weights = as_sent(layout.fixed), as_sent(layout.changing)
        self.update = 1e-4 * torch.randn_like(self.weights)

    def answer(self, round):
        return self.update

    def answered(self):
        pass


def measure(folder, model, sites, rounds):
    names = [f"site{number}" for number in range(sites)]
    authority.create(folder / "kits", ["localhost"], names)
    np.savez(folder / "data.npz", x=np.random.rand(10, 1, 28, 28), y=np.arange(10) % 10)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = (
        f"-m unswayed serve --kit kits/server --port {port} --data data.npz --model {model} "
        f"--rounds {rounds} --eval-every 1 --quorum-wait 60 --out run --quiet"
    )
    for name in names:
        arguments = read_kit(folder / "kits" / name, "site"), f"localhost:{port}", InstantSite(), 60
        threading.Thread(target=take_part, args=arguments, daemon=True).start()
    subprocess.run([sys.executable, *command.split()], cwd=folder, check=True, timeout=600)
    rows = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    megabytes = (folder / "run/model.safetensors").stat().st_size / 1e6
    milliseconds = 1000 * statistics.median(row["round_seconds"] for row in rows)
    least = min(row["replies"] for row in rows)
    print(f"{sites} sites, {megabytes:.2f} MB: {milliseconds:.1f} ms a round, {least}+ replies")


for case in CASES:
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), *case)
