"""Time contenders in turn, so that a machine's drift falls on all of them alike."""

import os
import statistics
import subprocess
import sys
import time


def milliseconds(function):
    began = time.perf_counter()
    function()
    torch = sys.modules.get("torch")  # Importing it here would add to each command's peak memory.
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    if seconds > 0.02:
        time.sleep(0.15)  # NumPy's threads spin this long, and would slow the next contender.
    return 1000 * seconds


def take_turns(contenders, repeats=5):
    """The median milliseconds of each function, after one call to warm up."""
    rounds = [[milliseconds(f) for f in contenders.values()] for _ in range(repeats + 1)]
    return dict(zip(contenders, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def print_row(job, times, against):
    """Each time, and how many times faster than the peer it is."""
    cells = (
        f"{name} {value:,.2f} ms" + ("" if name == against else f" ({times[against] / value:.2f}×)")
        for name, value in times.items()
    )
    print(f"{job}: {'; '.join(cells)}", flush=True)


def print_command(job, line, folder):
    """Run `unswayed` in a new process, and print its time and its peak memory."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "unswayed", *line.split()]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{job} failed: unswayed {line}")
    print(
        f"{job}: {time.perf_counter() - began:.2f} s, {usage.ru_maxrss / 1024:,.0f} MB", flush=True
    )
