"""Turn a table's cells into features."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from unswayed.core.errors import require
from unswayed.core.examples import collect
from unswayed.data.raw import Raw, Texts, as_texts, default_test_rows, marks
from unswayed.data.schema import Column, ReadOptions, Schema
from unswayed.data.tables.cells import Cells, load_cells
from unswayed.data.tables.numbers import decimal_mark, mostly_numbers, number, present

MOST_CATEGORIES = 200
_BATCH_CELLS = 1 << 20


def read_table(
    train: Sequence[Path],
    test: Sequence[Path],
    options: ReadOptions,
    schema: Schema | None,
    sites_by_file: bool = False,
) -> Raw:
    """Encode by `schema` if given. Otherwise learn the encoding from the training rows alone."""
    label = options.label or (schema.label if schema else None)
    landmarks = ([label] if label else []) + [c.name for c in (schema.columns if schema else ())]
    with load_cells([*train, *test], landmarks) as cells:
        require(label, f"Name the label column with --label. The table has: {cells.names}.")
        labeled = schema is None or cells.find(label or "")
        labels = _texts(cells, cells.column(label or "")) if labeled else None
        file = cells.connection.sql("SELECT file FROM cells").fetchnumpy()["file"]
        is_test = marks(int((file < len(train)).sum()), int((file >= len(train)).sum()))
        sites = np.array([path.stem for path in cells.files], dtype=object)[file]
        sites = _texts(cells, cells.column(options.site)) if options.site else sites

        if schema is None:
            assert labels is not None
            held = default_test_rows(labels) if is_test is None else is_test
            # A row without a label may be one of totals or units, and must not set any range.
            held = held | torch.from_numpy(labels == "")
            columns, decimal = _learn_columns(cells, options, label or "", held)
        else:
            columns = schema.columns
            numeric = [cells.column(c.name) for c in columns if c.categories is None]
            decimal = decimal_mark(cells, numeric, options.decimal)
        return Raw(
            collect(_encode(cells, columns, decimal)),
            labels,
            is_test,
            sites=sites if options.site or sites_by_file else None,
            columns=columns,
            label=label,
        )


def _texts(cells: Cells, column: str) -> Texts:
    query = f"SELECT coalesce({_text(column)}, '') AS text FROM cells"
    return as_texts(cells.connection.sql(query).fetchnumpy()["text"])


def _text(column: str) -> str:
    """SQL: a label or category, with 3.0 and 3,0 as 3 and TRUE as true."""
    whole = rf"regexp_replace(nfc_normalize({column}), '^(-?\d+)[.,]0{{1,2}}$', '\1')"
    return f"CASE WHEN lower({column}) IN ('true', 'false') THEN lower({column}) ELSE {whole} END"


def _learn_columns(
    cells: Cells, options: ReadOptions, label: str, held: Tensor
) -> tuple[tuple[Column, ...], str]:
    skipped = {cells.column(name) for name in (label, options.site, *options.ignore) if name}
    coded = {cells.column(name) for name in options.categorical}
    names = {f"c{i}": name for i, name in enumerate(cells.names) if f"c{i}" not in skipped}
    require(names, "The table has no columns besides the label to learn from.")
    numeric = [column for column in names if column not in coded and mostly_numbers(cells, column)]
    decimal = decimal_mark(cells, numeric, options.decimal)
    cells.connection.register("split", pa.table({"held": held.numpy()}))
    cells.connection.execute("CREATE VIEW train AS FROM cells POSITIONAL JOIN split WHERE NOT held")
    columns = (
        _numeric_column(cells, column, name, decimal)
        if column in numeric
        else _categorical_column(cells, column, name, column in coded)
        for column, name in names.items()
    )
    return tuple(columns), decimal


def _numeric_column(cells: Cells, column: str, name: str, decimal: str) -> Column:
    median, span, missing = cells.one(
        "SELECT median(v), max(v) - min(v), count(v) < count(*) "
        f"FROM (SELECT {number(column, decimal)} AS v FROM train)"
    )
    return Column(name, fill=median or 0.0, flags_missing=missing, span=span or 0.0)


def _categorical_column(cells: Cells, column: str, name: str, declared: bool) -> Column:
    distinct, filled = cells.one(f"SELECT count(DISTINCT {column}), count({column}) FROM train")
    require(
        distinct <= MOST_CATEGORIES and (declared or distinct <= max(filled / 2, 10)),
        f"{cells.example(column, present(column))}, one of {distinct} different texts in {filled} "
        f"rows: too many for categories (the limit is {MOST_CATEGORIES}). If it is an identifier, "
        "a date or free text, list it under --ignore. If it holds numbers, remove their units.",
    )
    query = (
        f"SELECT DISTINCT lower({_text(column)}) FROM train WHERE {column} IS NOT NULL ORDER BY 1"
    )
    return Column(name, tuple(text for (text,) in cells.connection.sql(query).fetchall()))


def _encode(cells: Cells, columns: Sequence[Column], decimal: str) -> Iterator[Tensor]:
    """A missing or unseen category has none of its 0/1 features set."""
    sources = [cells.column(column.name) for column in columns]
    values = [
        number(source, decimal) if column.categories is None else f"lower({_text(source)})"
        for column, source in zip(columns, sources, strict=True)
    ]
    width = sum(len(column.features) for column in columns)
    query = cells.connection.sql(f"SELECT {', '.join(values)} FROM cells")
    for batch in query.to_arrow_reader(max(_BATCH_CELLS // width, 1)):
        features = []
        for column, cell in zip(columns, batch.columns, strict=True):
            data = cell.to_numpy(zero_copy_only=False)
            if column.categories is not None:
                features += [data == category for category in column.categories]
                continue
            missing = np.isnan(data)
            features += [np.where(missing, column.fill, data), *[missing] * column.flags_missing]
        yield torch.from_numpy(np.stack(features, axis=1, dtype=np.float32))
