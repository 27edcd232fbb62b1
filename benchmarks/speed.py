"""Every timing in docs/benchmarks.md that needs no download. Name some jobs to run only those."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

JOBS = (
    "trades_step",
    "evaluation",
    "rules",
    "first_call",
    "rule_memory",
    "rounds",
    "commands",
    "streaming",
    "network",
)


def run(*arguments, **environment):
    subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | environment, check=True)


if unknown := set(sys.argv[1:]) - set(JOBS):
    sys.exit(f"Unknown jobs {sorted(unknown)}. Choose from {', '.join(JOBS)}.")
for job in sys.argv[1:] or JOBS:
    print(f"\n{job}", flush=True)
    script = Path(__file__).with_name(f"{job}.py")
    if job != "evaluation":
        run(script)
        continue
    with tempfile.TemporaryDirectory() as folder:
        digits, out = ["--data", "digits", "--epsilon", 0.1], Path(folder, "run")
        run("-m", "unswayed", "train", *digits, "--attack", "fgsm", "--quiet", "--out", out)
        run(script, out, *digits, "--examples", 100, OMP_NUM_THREADS="1")
