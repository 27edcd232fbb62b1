"""Load a table's cells into DuckDB as text, and find its header."""

import csv
import itertools
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from unswayed.core.errors import UnswayedError, require
from unswayed.core.names import unknown_name

_DELIMITERS = (",", ";", "\t", "|")
_HEADER_WITHIN = 50
_BLOCK_BYTES = 1 << 22
_BLANKS = " \t\r\n\u00a0\u202f\ufeff"


@dataclass
class Cells:
    """The table `cells(file, line, c0, c1, …)`, with NULL for an empty cell.

    Attributes:
        names: The header, by position.
        delimiter: None for Parquet, whose numbers have one known spelling.
    """

    connection: duckdb.DuckDBPyConnection
    files: Sequence[Path]
    names: list[str]
    delimiter: str | None

    def find(self, name: str) -> str | None:
        """The SQL name of a column. Case matters only between columns that differ in it alone."""
        for spell in (str, str.casefold):
            spelt = [spell(known) for known in self.names]
            if spell(name) in spelt:
                return f"c{spelt.index(spell(name))}"
        return None

    def column(self, name: str) -> str:
        found = self.find(name)
        if found is None:
            raise unknown_name(f"column of {self.files[0].name}", name, self.names)
        return found

    def one(self, query: str) -> Any:
        return next(iter(self.connection.sql(query).fetchall()), None)

    def example(self, column: str, condition: str) -> str | None:
        """Describe the first cell that meets a condition, for an error message."""
        found = self.one(f"SELECT file, line, {column} FROM cells WHERE {condition} LIMIT 1")
        if found is None:
            return None
        name = self.names[int(column[1:])]
        return f"{self.files[found[0]].name}, row {found[1]}: column '{name}' holds '{found[2]}'"


@contextmanager
def load_cells(files: Sequence[Path], landmarks: Collection[str]) -> Iterator[Cells]:
    """Read files with the same columns. The header is the first row that names a landmark."""
    with tempfile.TemporaryDirectory() as spill:
        settings = {"memory_limit": "1GB", "temp_directory": spill}
        with duckdb.connect(config={**settings, "autoinstall_known_extensions": False}) as database:
            cells = Cells(database, files, [], None)
            for number, file in enumerate(files):
                try:
                    _append(cells, number, landmarks)
                except pa.ArrowException as error:
                    raise UnswayedError(
                        f"Cannot read {file}: {str(error)[:300]}. Save it as UTF-8, with one cell "
                        "for each column in every row."
                    ) from error
            require(cells.one("SELECT count(*) FROM cells")[0], f"{files[0]} has no rows.")
            yield cells


def _append(cells: Cells, number: int, landmarks: Collection[str]) -> None:
    """Add a file's rows. Empty rows go, and so do unnamed columns, such as pandas's index."""
    file = cells.files[number]
    if file.suffix.lower() == ".parquet":
        parquet = pyarrow.parquet.ParquetFile(file)
        header, line, batches = parquet.schema_arrow.names, 0, parquet.iter_batches()
        header = [re.sub(r"^__index_level_\d+__$", "", name) for name in header]
    else:
        header, line, cells.delimiter = _find_header(file, landmarks)
        batches = _text_batches(file, len(header), line, cells.delimiter)
    header = [name.strip(_BLANKS) for name in header]
    own = [name for name in header if name]
    cells.names = cells.names or own
    twice = sorted({name for name in own if own.count(name) > 1})
    require(not twice, f"{file} has more than one column named {twice}. Rename them.")
    odd = sorted(set(own) ^ set(cells.names))
    require(not odd, f"{file} differs from the other files in the columns {odd}.")

    columns = [f"c{position}" for position in range(len(own))]
    declared = ", ".join(f"{column} VARCHAR" for column in columns)
    cells.connection.execute(
        f"CREATE TABLE IF NOT EXISTS cells (file INT, line BIGINT, {declared})"
    )
    trimmed = ", ".join(f"nullif(trim({c}::VARCHAR, '{_BLANKS}'), '') AS {c}" for c in columns)
    for batch in batches:
        staged = batch.select([header.index(name) for name in cells.names]).rename_columns(columns)
        lines = pa.array(np.arange(line, line := line + len(batch)) + 1)
        cells.connection.register("staged", pa.table(staged.append_column("line", lines)))
        cells.connection.execute(
            f"INSERT INTO cells FROM (SELECT {number}, line, {trimmed} FROM staged) "
            f"WHERE coalesce({', '.join(columns)}) IS NOT NULL"
        )


def _text_batches(file: Path, width: int, skip: int, delimiter: str) -> Iterator[pa.RecordBatch]:
    def skip_if_blank(row: Any) -> str:
        return "error" if row.text.strip(_BLANKS + delimiter) else "skip"

    names = [str(position) for position in range(width)]
    return pyarrow.csv.open_csv(
        file,
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=_BLOCK_BYTES, skip_rows=skip, column_names=names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )


def _find_header(file: Path, landmarks: Collection[str]) -> tuple[list[str], int, str]:
    """The label's name fixes both the header row and the delimiter, so neither is guessed."""
    wanted = {name.casefold() for name in landmarks}
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            lines = list(itertools.islice(text, 2 * _HEADER_WITHIN))
        rows = [
            (row, reader.line_num, delimiter)
            for delimiter in _DELIMITERS
            for reader in [csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
            for row in itertools.islice(reader, _HEADER_WITHIN)
        ]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UnswayedError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.") from error
    require(rows, f"{file} is empty.")

    def width(row: list[str]) -> int:
        return sum(bool(cell.strip(_BLANKS)) for cell in row)

    named = [r for r in rows if wanted & {cell.strip(_BLANKS).casefold() for cell in r[0]}]
    best = max(named or rows, key=lambda candidate: (width(candidate[0]), -candidate[1]))
    if not named:
        columns = [cell.strip(_BLANKS) for cell in best[0]]
        if landmarks:
            raise unknown_name(f"column of {file.name}", next(iter(landmarks)), columns)
        raise UnswayedError(f"Name the label column with --label. {file.name} has: {columns}.")
    require(any(map(str.strip, lines[best[1] :])), f"{file} has no rows under its header.")
    return best
