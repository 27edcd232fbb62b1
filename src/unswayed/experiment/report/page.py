"""Fill a template. Everything is escaped, so users' names stay text."""

from pathlib import Path
from typing import Any

import jinja2

from unswayed.core.checkpoints import write_file


def write_page(path: Path, template: str, **values: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("unswayed.experiment.report"), autoescape=True, trim_blocks=True
    )
    environment.filters["percent"] = lambda share: f"{100 * share:.2f}%"
    write_file(path, environment.get_template(template).render(**values))
