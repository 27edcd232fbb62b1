"""Time and peak memory of one epoch on a table, at one size and at ten times that size."""

import os
import subprocess
import sys
import tempfile
import time

import duckdb

COLUMNS = ", ".join(f"round(random(), 4) AS x{number}" for number in range(20))
TRAIN = "-m unswayed train --data t.csv --label y --epochs 1 --batch-size 512 --quiet"

for rows in (100_000, 1_000_000):
    with tempfile.TemporaryDirectory() as folder:
        table = f"SELECT *, x0 > x1 AS y FROM (SELECT {COLUMNS} FROM range({rows}))"
        duckdb.sql(table).write_csv(f"{folder}/t.csv")
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *TRAIN.split()], cwd=folder)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        print(f"{rows:,} rows: {seconds:.1f} s, {usage.ru_maxrss / 1024:.0f} MB, status {status}")
