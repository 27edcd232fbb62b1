"""Pictures, as data URIs. Users' text is left to the HTML around them."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image
from torch import Tensor

# Okabe and Ito's colours, which most colour-blind readers can tell apart.
_LINES = ("#0072b2", "#d55e00")
_VERDICTS = np.array([[213, 94, 0], [240, 200, 80], [200, 222, 238]], dtype=np.uint8)
_STRIP_WIDTH = 1000
_THUMBNAIL = 192

Series = Mapping[str, Sequence[tuple[float, float]]]


def _uri(kind: str, data: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data.getvalue()).decode()}"


def _png(image: Image.Image) -> str:
    image.save(data := io.BytesIO(), "png")
    return _uri("png", data)


def _percent(share: float, position: int) -> str:
    return f"{round(100 * share, 4):g}%"


def _axes(x_label: str, y_label: str) -> Any:
    figure = Figure(figsize=(4.6, 3.1))
    axes = figure.add_axes((0.19, 0.16, 0.77, 0.8), xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _svg(axes: Any) -> str:
    axes.figure.savefig(data := io.BytesIO(), format="svg", metadata={"Date": None})
    return _uri("svg+xml", data)


def curves(series: Series, x_label: str, y_label: str, percent: bool = False) -> str:
    axes = _axes(x_label, y_label)
    for (name, points), colour in zip(series.items(), _LINES, strict=False):
        x, y = np.array(points, dtype=float).T
        axes.plot(x, y, color=colour, label=name, marker="o" if len(x) < 16 else None, ms=4)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=bool((x == x.round()).all())))
    if percent:
        axes.yaxis.set_major_formatter(_percent)
    if len(series) > 1:
        axes.legend(frameon=False)
    return _svg(axes)


def trade_off(points: Mapping[str, tuple[float, float]]) -> str:
    """Clean against robust accuracy, with a label at each point."""
    axes = _axes("Clean accuracy", "Robust accuracy")
    axes.scatter(*zip(*points.values(), strict=True), color=_LINES[0])
    axes.margins(0.25)
    labels: dict[tuple[float, float], list[str]] = {}
    for name, (clean, robust) in points.items():
        labels.setdefault((round(clean, 3), round(robust, 3)), []).append(name)
    for point, names in labels.items():
        style = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center", "fontsize": 8}
        axes.annotate("\n".join(names), point, parse_math=False, **style)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(_percent)
    return _svg(axes)


def thumbnail(pixels: Tensor) -> str:
    """A [channels, height, width] image in [0, 1]."""
    array = (pixels.nan_to_num().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy()
    image = Image.fromarray(array[..., :3] if len(pixels) >= 3 else array[..., 0])
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return _png(image)


def verdict_strip(verdicts: Tensor) -> str:
    """One client's rounds. Where a pixel stands for several, it shows the harshest verdict."""
    parts = np.array_split(verdicts.numpy(), min(len(verdicts), _STRIP_WIDTH))
    return _png(Image.fromarray(_VERDICTS[[part.min() for part in parts]][None]))
