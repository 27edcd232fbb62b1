"""Read numbers as spreadsheets spell them, and refuse to guess where a file leaves it open."""

from collections.abc import Sequence

from unswayed.core.errors import UnswayedError, require
from unswayed.data.tables.cells import Cells

_MISSING = "'na', 'n/a', 'nan', 'null', 'none', '#n/a', '?', '-', '–', '—', '.'"
_DECORATION = "[ \u00a0\u202f'’$€£¥%]"
_LARGEST = 1e18
_SPELLING = {
    ".": r"[+-]?(\d+|[1-9]\d{0,2}(,\d{2,3})*,\d{3})?(\.\d*)?([eE][+-]?\d+)?",
    ",": r"[+-]?(\d+|[1-9]\d{0,2}(\.\d{3})+)?(,\d*)?([eE][+-]?\d+)?",
}


def present(column: str) -> str:
    """SQL: whether a cell holds something other than a word for 'missing'."""
    return f"coalesce(lower({column}) NOT IN ({_MISSING}), false)"


def number(column: str, decimal: str) -> str:
    """SQL: a cell's value with this decimal mark, or NULL if it is no number."""
    bare = f"replace(regexp_replace({column}, $x${_DECORATION}$x$, '', 'g'), '−', '-')"
    bare = rf"regexp_replace({bare}, '^\((.*)\)$|^([^-]+)-$', '-\1\2')"
    grouping = "," if decimal == "." else "."
    plain = f"replace(replace({bare}, '{grouping}', ''), ',', '.')"
    spelt = f"CASE WHEN regexp_full_match({bare}, '{_SPELLING[decimal]}') THEN {plain} END"
    # Most cells are plain, and a cast is far faster than the patterns.
    quick = f"CASE WHEN NOT contains({column}, '{grouping}') THEN replace({column}, ',', '.') END"
    value = f"coalesce(TRY_CAST({quick} AS DOUBLE), TRY_CAST({spelt} AS DOUBLE))"
    return f"CASE WHEN {present(column)} AND NOT contains({column}, '_') THEN {value} END"


def mostly_numbers(cells: Cells, column: str) -> bool:
    """Whether a column is meant to be numeric. Its other cells are then errors, not categories."""
    either = f"coalesce({number(column, '.')}, {number(column, ',')})"
    numbers, filled = cells.one(f"SELECT count({either}), count_if({present(column)}) FROM cells")
    return 2 * numbers >= filled


def decimal_mark(cells: Cells, columns: Sequence[str], given: str | None) -> str:
    """The one mark under which every numeric cell is a number."""
    misfits: dict[str, str | None] = {}
    for mark in [given] if given else [".", ","]:
        faults = (cells.example(c, f"{present(c)} AND {number(c, mark)} IS NULL") for c in columns)
        misfits[mark] = next(filter(None, faults), None)
    fitting = [mark for mark, misfit in misfits.items() if misfit is None]
    if not fitting:
        for column in columns:
            either = f"coalesce({number(column, '.')}, {number(column, ',')})"
            fault = cells.example(column, f"{present(column)} AND {either} IS NULL")
            require(
                fault is None,
                f"{fault}, which is not a number. Correct it or empty it, or list the column "
                "under --categorical or --ignore.",
            )
        raise UnswayedError(
            f"The numbers do not share one decimal mark. {'; '.join(map(str, misfits.values()))}. "
            "Spell all numbers in the file one way."
        )
    if len(fitting) == 2:
        # Where commas or nothing split the cells, 1.234 has its usual meaning.
        open_marks = "," if cells.delimiter in (",", None) else "[.,]"
        for column in columns:
            fault = cells.example(
                column, f"{present(column)} AND regexp_matches({column}, '{open_marks}')"
            )
            require(
                fault is None,
                f"{fault}, which could hold a decimal mark or a thousands mark. "
                "Say which is the decimal mark with --decimal . or --decimal ,",
            )
    for column in columns:
        fault = cells.example(column, f"abs({number(column, fitting[0])}) > {_LARGEST}")
        require(fault is None, f"{fault}, which is too large to train on. Correct it or empty it.")
    return fitting[0]
