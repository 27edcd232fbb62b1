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
    cell_reports: bool,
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
        links=[f"cells/{Path(c.get('out', '')).name}/{REPORT}" for c in cells]
        if cell_reports
        else [],
        settings=recipe,
    )
