"""The report of a sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from unswayed.experiment.folder import REPORT
from unswayed.experiment.report import pictures
from unswayed.experiment.report.page import write_page
from unswayed.experiment.tabulating import WORST, Table


def write_sweep_report(
    path: Path,
    cells: Sequence[Mapping[str, Any]],
    tables: Sequence[Table],
    recipe: str,
    showcase: bool,
) -> None:
    pairs = {}
    if len(tables[0].columns) == 2 and WORST not in tables[0].columns:
        pairs = {
            name: (clean.mean, robust.mean)
            for name, (clean, robust) in tables[0].rows.items()
            if clean.mean is not None and robust.mean is not None
        }
    write_page(
        path / REPORT,
        "sweep.html",
        tables=tables,
        trade_off=pairs and pictures.trade_off(pairs),
        cells=cells,
        runs=[(c, _main_of(c)) for c in cells if showcase and "error" not in c],
        settings=recipe,
    )


def _main_of(cell: Mapping[str, Any]) -> str:
    """The body of a cell's own report, which was escaped when it was written."""
    page = (Path(cell["out"]) / REPORT).read_text(encoding="utf-8")
    return page.partition("<main>")[2].rpartition("</main>")[0]
