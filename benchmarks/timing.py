"""Time contenders in turn, so that a machine's drift falls on all of them alike."""

import statistics
import time


def take_turns(contenders, repeats=5):
    """The median milliseconds of each function, after one call to warm up."""
    times = {name: [] for name in contenders}
    for _ in range(repeats + 1):
        for name, function in contenders.items():
            began = time.perf_counter()
            function()
            times[name].append(1000 * (time.perf_counter() - began))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def print_row(job, times, against):
    """Each time, and how many times faster than the peer it is."""
    cells = (
        f"{name} {value:,.2f} ms" + ("" if name == against else f" ({times[against] / value:.2f}×)")
        for name, value in times.items()
    )
    print(f"{job}: {'; '.join(cells)}", flush=True)
