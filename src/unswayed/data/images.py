"""Images in folders, or embedded in Parquet files."""

import io
import itertools
import json
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from unswayed.core.errors import UnswayedError, require
from unswayed.core.examples import Rows, collect
from unswayed.core.names import require_name
from unswayed.data.raw import TEST_NAMES, Raw, as_texts, marks

MOST_PIXELS = 100_000_000
LARGEST_SIDE = 4096
_DEFAULT_SIDE = 224
_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm"}
# Photos that would otherwise be skipped in silence. Opening one names it if Pillow cannot.
_SUFFIXES |= {".pgm", ".avif", ".heic", ".heif"}
_GREY_MODES = ("1", "L", "LA", "I", "F")
_BATCH = 256

Shape = tuple[int, ...]
Source = tuple[str, Path | bytes]
"""An image's name, and its file or contents."""


@contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    name, file = source
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it has more than the limit of {MOST_PIXELS:,} pixels")
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnswayedError(
            f"Cannot read the image {name}: {error}. Convert it to JPEG or PNG, or remove it."
        ) from error


def _common_shape(sources: Iterable[Source], side: int | None) -> Shape:
    """From the headers alone, so that an oversized image is refused before any is decoded."""
    sizes, grey = [], True
    for source in sources:
        with _opened(source) as image:
            exif = image.getexif() if "exif" in image.info or image.format == "TIFF" else {}
            turned = exif.get(ExifTags.Base.Orientation, 1) >= 5
            sizes.append(image.size if turned else image.size[::-1])
            grey = grey and image.mode.split(";")[0] in _GREY_MODES
    channels = 1 if grey else 3
    if side is None and len(set(sizes)) == 1 and min(sizes[0]) <= _DEFAULT_SIDE:
        return channels, *sizes[0]
    side = side or min(statistics.median_low(map(min, sizes)), _DEFAULT_SIDE)
    return channels, side, side


def _decode(source: Source, shape: Shape) -> np.ndarray:
    channels, height, width = shape
    with _opened(source) as image:
        image.draft(None, (2 * max(shape), 2 * max(shape)))  # JPEG decodes faster when scaled.
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range")
        if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to 8.
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype("uint8"))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        if image.size != (width, height):
            image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
        return np.asarray(image).reshape(height, width, channels).transpose(2, 0, 1)


def _decode_all(
    sources: Callable[[], Iterable[Source]], shape: Shape | None, side: int | None
) -> Rows:
    require(
        side is None or 1 <= side <= LARGEST_SIDE,
        f"image_size must be from 1 to {LARGEST_SIDE}, but is {side}.",
    )

    def batches(target: Shape) -> Iterator[Tensor]:
        remaining = iter(sources())
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            # Threads only contend for the interpreter on thumbnails.
            each = pool.map if target[1] >= 64 else map
            while batch := list(itertools.islice(remaining, _BATCH)):
                decoded = each(_decode, batch, itertools.repeat(target))
                yield torch.from_numpy(np.ascontiguousarray(np.stack(list(decoded))))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MOST_PIXELS rules.
        return collect(batches(shape or _common_shape(sources(), side)))


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def _visible(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))


def image_files(path: Path) -> list[Path]:
    if path.is_dir():
        return [file for child in _visible(path) for file in image_files(child)]
    return [path] if is_image(path) else []


def read_image_folder(root: Path, shape: Shape | None, side: int | None) -> Raw:
    """Reads root/CLASS/..., or root/train/CLASS/... with root/test/CLASS/... (or val).

    An image that is in no class's folder has no label.
    """
    children = {p.name.lower(): p for p in _visible(root) if p.is_dir()} if root.is_dir() else {}
    test = next((children[name] for name in TEST_NAMES if name in children), None)
    splits = [children["train"], *([test] if test else [])] if "train" in children else [root]
    files = [image_files(split) for split in splits]
    labels = [
        parts[0] if len(parts := file.relative_to(split).parts) > 1 else ""
        for split, members in zip(splits, files, strict=True)
        for file in members
    ]
    sources = [(str(file), file) for members in files for file in members]
    require(sources, f"{root} holds no images. Put them in one folder for each class.")
    return Raw(
        _decode_all(lambda: sources, shape, side),
        np.array(labels, dtype=object) if any(labels) else None,
        marks(len(files[0]), len(sources) - len(files[0])),
        names=[name for name, _ in sources],
    )


def image_column(file: Path) -> str | None:
    """The Parquet column that holds encoded images, if any."""
    import pyarrow as pa

    for column in _parquet(file).schema_arrow:
        struct = pa.types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0
        if struct or pa.types.is_binary(column.type):
            return column.name
    return None


def _parquet(file: Path) -> Any:
    import pyarrow.parquet as pq

    try:
        return pq.ParquetFile(file)
    except (OSError, ValueError) as error:
        raise UnswayedError(f"Cannot read {file} as Parquet: {error}") from error


def read_parquet_images(
    train: Sequence[Path],
    test: Sequence[Path],
    label: str | None,
    shape: Shape | None,
    side: int | None,
) -> Raw:
    """Reads Hugging Face's layout: a column of encoded images, and a column of labels."""
    files = [*train, *test]
    column, schema = image_column(files[0]), _parquet(files[0]).schema_arrow
    if label is not None:
        require_name("label column", label, schema.names)
    label = label or next((name for name in ("label", "labels") if name in schema.names), None)

    def sources() -> Iterator[Source]:
        for file in files:
            batches = _parquet(file).iter_batches(_BATCH, columns=[column])
            cells = (cell for batch in batches for cell in batch[column].to_pylist())
            for row, cell in enumerate(cells, start=1):
                data = cell["bytes"] if isinstance(cell, dict) else cell
                yield f"in row {row} of {file}", data or b""

    labels, classes = None, None
    if label is not None:
        notes = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        classes = notes.get("info", {}).get("features", {}).get(label, {}).get("names")
        columns = [_parquet(file).read([label])[label].to_numpy() for file in files]
        labels = as_texts(np.concatenate(columns), classes)
    counts = [sum(_parquet(file).metadata.num_rows for file in part) for part in (train, test)]
    return Raw(_decode_all(sources, shape, side), labels, marks(*counts), classes)
