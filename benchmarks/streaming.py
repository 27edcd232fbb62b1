"""Time and peak memory of one epoch, at one size and at ten times that size."""

import os
import struct
import tempfile
from pathlib import Path

import duckdb
from timing import print_command

TRAIN = "train --model mlp --epochs 1 --batch-size 512 --quiet"


def table(folder, rows):
    columns = ", ".join(f"round(random(), 4) AS x{number}" for number in range(10))
    query = f"SELECT *, x0 > x1 AS y FROM (SELECT {columns} FROM range({rows}))"
    duckdb.sql(query).write_csv(str(folder / "t.csv"))
    return "--data t.csv --label y"


def images(folder, rows):
    """Of 128 × 128 bytes, so that 200,000 of them take 3.3 GB."""
    with (folder / "train-images-idx3-ubyte").open("wb") as file:
        file.write(struct.pack(">4I", 0x803, rows, 128, 128))
        file.writelines([os.urandom(128 * 128 * 1000)] * (rows // 1000))
    labels = struct.pack(">2I", 0x801, rows) + b"\0\1" * (rows // 2)
    (folder / "train-labels-idx1-ubyte").write_bytes(labels)
    return "--data ."


for write, rows in ((table, 50_000), (table, 500_000), (images, 20_000), (images, 200_000)):
    with tempfile.TemporaryDirectory() as folder:
        line = f"{TRAIN} {write(Path(folder), rows)}"
        print_command(f"{write.__name__}, {rows:,} rows", line, folder)
