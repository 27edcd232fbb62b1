"""Arrays in binary files: IDX, CIFAR-10's batches and NumPy's .npz."""

import gzip
import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from unswayed.core.errors import UnswayedError, require
from unswayed.core.examples import collect
from unswayed.data.raw import Raw, as_texts, marks

CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)
_CIFAR_RECORD = 1 + 3 * 32 * 32
_CHUNK_BYTES = 1 << 24


def idx_images(folder: Path) -> list[Path]:
    """The image files of a folder in MNIST's layout, training first, each once if also zipped."""
    found = {
        path.name.removesuffix(".gz"): path
        for path in sorted(folder.glob("[!.]*images[-.]idx3-ubyte*"), reverse=True)
        if path.is_file()
    }
    return sorted(found.values(), key=lambda path: "train" not in path.name)


def read_idx(images: Sequence[Path]) -> Raw:
    labels = []
    for path in images:
        stem = path.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
        files = [file for file in (path.parent / stem, path.parent / f"{stem}.gz") if file.exists()]
        require(files, f"{path} has no labels beside it. Add the file {stem}.")
        labels.append(torch.cat(list(_idx_chunks(files[0]))))
    rows = collect(chunk[:, None] for path in images for chunk in _idx_chunks(path))
    y = torch.cat(labels)
    require(len(rows) == len(y), f"{images[0].parent} has {len(rows)} images but {len(y)} labels.")
    train = sum(
        len(part) for path, part in zip(images, labels, strict=True) if "train" in path.name
    )
    return Raw(rows, as_texts(y), marks(train, len(y) - train))


def _idx_chunks(path: Path) -> Iterator[Tensor]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if magic not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
                raise OSError("it does not start as an IDX file of bytes")
            count, *shape = np.frombuffer(file.read(4 * magic[3]), ">u4").tolist()
            size = math.prod(shape)
            if not 0 < size <= _CHUNK_BYTES:
                raise OSError(f"its images claim the shape {shape}")
            for start in range(0, count, _CHUNK_BYTES // size):
                rows = min(_CHUNK_BYTES // size, count - start)
                data = np.frombuffer(file.read(rows * size), np.uint8)
                if len(data) < rows * size:
                    raise EOFError("it ends early")
                yield torch.from_numpy(data.reshape(rows, *shape).copy())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UnswayedError(f"Cannot read {path}: {error}. Download or copy it again.") from error


def cifar_batches(folder: Path) -> list[Path]:
    return sorted(folder.glob("data_batch_*.bin")) + sorted(folder.glob("test_batch.bin"))


def read_cifar(batches: Sequence[Path]) -> Raw:
    parts = []
    for path in batches:
        data = np.fromfile(path, np.uint8)
        require(
            len(data) and len(data) % _CIFAR_RECORD == 0,
            f"{path} is not a whole number of CIFAR-10 records. Download or copy it again.",
        )
        parts.append(data.reshape(-1, _CIFAR_RECORD))
    records = np.concatenate(parts)
    test = len(parts[-1]) if batches[-1].name == "test_batch.bin" else 0
    rows = torch.from_numpy(records[:, 1:].reshape(-1, 3, 32, 32).copy())
    labels = as_texts(records[:, 0], CIFAR10_CLASSES)
    return Raw(rows, labels, marks(len(rows) - test, test), CIFAR10_CLASSES)


def read_npz(path: Path) -> Raw:
    """Reads `x` and `y`, or `x_train`, `y_train`, `x_test` and `y_test`."""
    try:
        with np.load(path, allow_pickle=False) as file:
            arrays = {name.lower(): file[name] for name in file.files}
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UnswayedError(f"Cannot read {path}: {error}. Save it with numpy.savez.") from error
    ends = [end for end in ("", "_train", "_test") if f"x{end}" in arrays]
    require(
        ends,
        f"{path} holds {', '.join(arrays) or 'nothing'}. "
        "Name the arrays x and y, or x_train, y_train, x_test and y_test.",
    )
    for end in ends:
        x, y = arrays[f"x{end}"], arrays.get(f"y{end}")
        require(
            x.ndim >= 2
            and x.dtype.kind in "biuf"
            and x.shape[1:] == arrays[f"x{ends[0]}"].shape[1:],
            f"In {path}, x{end} must hold numbers, with one example of the same shape in each row.",
        )
        require(
            y is None or y.size == len(x),
            f"In {path}, y{end} must hold one label for each of the {len(x)} rows of x{end}.",
        )
    x = np.concatenate([arrays[f"x{end}"] for end in ends])
    bad = np.flatnonzero(~np.isfinite(x).reshape(len(x), -1).all(1))
    require(not len(bad), f"In {path}, row {bad[:1].sum()} holds NaN or infinity. Fill or drop it.")
    labeled = all(f"y{end}" in arrays for end in ends)
    labels = as_texts(np.concatenate([arrays[f"y{e}"].ravel() for e in ends])) if labeled else None
    test = len(arrays.get("x_test", ()))
    return Raw(_as_inputs(x), labels, marks(len(x) - test, test))


def _as_inputs(x: np.ndarray) -> Tensor:
    """Put images' channels first. Only an image's bytes stay bytes."""
    in_pixel_range = x.dtype == np.uint8 or (x.min() >= 0 and x.max() <= 1)
    if x.ndim == 3 and in_pixel_range:
        x = x[:, None]
    elif x.ndim == 4 and x.shape[-1] in (1, 3) and x.shape[1] not in (1, 3):
        x = x.transpose(0, 3, 1, 2)
    dtype = np.uint8 if x.dtype == np.uint8 and x.ndim == 4 else np.float32
    return torch.from_numpy(np.ascontiguousarray(x, dtype))
