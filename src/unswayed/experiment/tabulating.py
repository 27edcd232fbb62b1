"""Turn a sweep's cells into a table: a mean and a spread over seeds, and the worst of each row."""

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unswayed.experiment.using import to_csv

WORST = "Worst"
_TITLES = {
    "accuracy": "Accuracy",
    "late_accuracy": "Accuracy over the last sixth of the rounds",
    "robust_accuracy": "Robust accuracy",
}


@dataclass(frozen=True)
class Score:
    """`failures` counts the seeds that gave no figure."""

    values: Sequence[float]
    failures: int = 0

    @property
    def mean(self) -> float | None:
        return None if self.failures or not self.values else statistics.fmean(self.values)

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 and not self.failures else None

    def __str__(self) -> str:
        if self.mean is None:
            return "failed"
        return f"{100 * self.mean:.1f}" + (
            "" if self.spread is None else f" ± {100 * self.spread:.1f}"
        )


@dataclass(frozen=True)
class Table:
    title: str
    corner: str
    columns: list[str]
    rows: dict[str, list[Score]]

    def lines(self) -> list[list[str]]:
        """The header and the rows, as text."""
        body = ([name, *map(str, scores)] for name, scores in self.rows.items())
        return [[self.corner, *self.columns], *body]

    def markdown(self) -> str:
        header, *body = (
            [re.sub(r"([|<*_`\[\\])", r"\\\1", c) for c in line] for line in self.lines()
        )
        lines = [header, ["---", *["---:"] * len(self.columns)], *body]
        return f"{self.title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_csv(tables: Sequence[Table]) -> str:
    rows = [
        (table.title, name, column, score.mean, score.spread, len(score.values), score.failures)
        for table in tables
        for name, scores in table.rows.items()
        for column, score in zip(table.columns, scores, strict=True)
    ]
    return to_csv([("table", "row", "column", "mean", "spread", "seeds", "failed"), *rows])


def tabulate(cells: Sequence[Mapping[str, Any]]) -> list[Table]:
    """With poisons swept, one table for each figure and a column for each poison.

    Each cell has `labels`, the text of each swept setting, and its figures or an `error`.
    """
    axes = [axis for axis in cells[0]["labels"] if axis not in ("seed", "poison")]
    by_poison = "poison" in cells[0]["labels"]
    clean = (
        "late_accuracy" if by_poison and any("late_accuracy" in c for c in cells) else "accuracy"
    )
    figures = [clean, *(["robust_accuracy"] if any("robust_accuracy" in c for c in cells) else [])]
    groups: dict[str, dict[str, list[Mapping[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        row = ", ".join(cell["labels"][axis] for axis in axes) or "all"
        groups[row][cell["labels"].get("poison", "")].append(cell)

    def score(seeds: Sequence[Mapping[str, Any]], figure: str) -> Score:
        values = [seed[figure] for seed in seeds if figure in seed]
        return Score(values, len(seeds) - len(values))

    several = len({cell["labels"].get("seed") for cell in cells}) > 1
    corner = ", ".join(axes)
    note = ", in percent" + (" (mean ± standard deviation over seeds)" if several else "")
    if not by_poison:
        rows = {
            name: [score(row[""], figure) for figure in figures] for name, row in groups.items()
        }
        return [Table("Test results" + note, corner, [_TITLES[f] for f in figures], rows)]
    tables = []
    for figure in figures:
        rows = {
            name: [score(seeds, figure) for seeds in row.values()] for name, row in groups.items()
        }
        for scores in rows.values():  # An unknown figure could be the worst, so it counts as such.
            scores.append(min(scores, key=lambda s: -1 if s.mean is None else s.mean))
        poisons = list(next(iter(groups.values())))
        tables.append(Table(_TITLES[figure] + note, corner, [*poisons, WORST], rows))
    return tables
