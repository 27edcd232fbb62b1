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

from unswayed.core.errors import UnswayedError, require
from unswayed.core.names import unknown_name

_DELIMITERS = (",", ";", "\t", "|")
_HEADER_WITHIN = 50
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
            names: list[str] = []
            delimiter = None
            for number, file in enumerate(files):
                try:
                    header, delimiter = _stage(database, file, landmarks)
                    names = names or [name for name in header if name]
                    _append(database, number, file, header, names)
                except duckdb.Error as error:
                    cause = " ".join(str(error).split("Possible ")[0].split()[:60])
                    raise UnswayedError(
                        f"Cannot read {file}: {cause} Save it as UTF-8, with one cell for each "
                        "column in every row."
                    ) from error
            cells = Cells(database, files, names, delimiter)
            require(cells.one("SELECT count(*) FROM cells")[0], f"{files[0]} has no rows.")
            yield cells


def _stage(
    database: duckdb.DuckDBPyConnection, file: Path, landmarks: Collection[str]
) -> tuple[list[str], str | None]:
    """Make the view `staged(line, s0, s1, …)`. Return its header and delimiter."""
    pattern = re.sub(r"([*?\[])", r"[\1]", str(file))  # DuckDB expands wildcards in paths.
    if file.suffix.lower() == ".parquet":
        relation = database.read_parquet(pattern)
        header, line, delimiter = relation.columns, 0, None
    else:
        header, line, delimiter = _find_header(file, landmarks)
        relation = database.read_csv(
            pattern,
            header=False,
            auto_detect=False,
            skiprows=line,
            delimiter=delimiter,
            quotechar='"',
            escapechar='"',
            columns={f"s{position}": "VARCHAR" for position in range(len(header))},
        )
    cells = (f"#{position + 1}::VARCHAR AS s{position}" for position in range(len(header)))
    relation.select(f"row_number() OVER () + {line} AS line, {', '.join(cells)}").to_view("staged")
    return [name.strip(_BLANKS) for name in header], delimiter


def _find_header(file: Path, landmarks: Collection[str]) -> tuple[list[str], int, str]:
    """The label's name fixes both the header row and the delimiter, so neither is guessed."""
    wanted = {name.casefold() for name in landmarks}
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            lines = list(itertools.islice(text, _HEADER_WITHIN))
        rows = [
            (row, reader.line_num, delimiter)
            for delimiter in _DELIMITERS
            for reader in [csv.reader(lines, delimiter=delimiter, skipinitialspace=True)]
            for row in reader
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
    return best


def _append(
    database: duckdb.DuckDBPyConnection,
    number: int,
    file: Path,
    header: list[str],
    names: list[str],
) -> None:
    """Add the staged rows. Empty rows go, and so do unnamed columns, such as pandas's index."""
    own = [name for name in header if name]
    twice = sorted({name for name in own if own.count(name) > 1})
    require(not twice, f"{file} has more than one column named {twice}. Rename them.")
    require(
        set(own) == set(names),
        f"{file} differs from the other files in the columns {sorted(set(own) ^ set(names))}.",
    )
    cells = [
        f"nullif(trim(s{header.index(name)}, '{_BLANKS}'), '') AS c{position}"
        for position, name in enumerate(names)
    ]
    filled = " OR ".join(f"c{position} IS NOT NULL" for position in range(len(names)))
    rows = f"FROM (SELECT {number} AS file, line, {', '.join(cells)} FROM staged) WHERE {filled}"
    database.execute(f"{'INSERT INTO cells' if number else 'CREATE TABLE cells AS'} {rows}")
