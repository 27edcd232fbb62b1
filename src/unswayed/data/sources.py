"""Find the right reader for a name or a path."""

import re
from pathlib import Path

from unswayed.core.errors import UnswayedError, require
from unswayed.core.names import unknown_name
from unswayed.data import binary, images
from unswayed.data.named import NAMED
from unswayed.data.raw import TEST_NAMES, Raw
from unswayed.data.schema import ReadOptions, Schema

_TABLES = (".csv", ".tsv", ".txt", ".parquet")


def check_source(source: str) -> None:
    if source not in NAMED and not Path(source).expanduser().exists():
        hint = unknown_name("data set", Path(source).name, NAMED)
        raise UnswayedError(f"There is no file or folder '{source}'. {hint}")


def read_source(source: str, options: ReadOptions, schema: Schema | None) -> Raw:
    check_source(source)
    if source in NAMED:
        return NAMED[source]()
    path = Path(source).expanduser()
    shape = schema.shape if schema and schema.kind == "image" else None
    if path.suffix.lower() == ".npz":
        return binary.read_npz(path)
    if path.is_dir() and (files := binary.idx_images(path)):
        return binary.read_idx(files)
    if path.is_dir() and (files := binary.cifar_batches(path)):
        return binary.read_cifar(files)
    tables = _table_files(path)
    if images.is_image(path) or (path.is_dir() and (not tables or images.image_files(path))):
        return images.read_image_folder(path, shape, options.image_size)
    require(
        tables,
        f"Cannot tell what {path} holds. Give a CSV, TSV, Parquet or .npz file, or a folder of "
        "images, tables, IDX files or CIFAR-10 batches. Save a spreadsheet as 'CSV UTF-8'.",
    )
    train, test = _split_files(path, tables)
    if tables[0].suffix.lower() == ".parquet" and images.image_column(tables[0]):
        return images.read_parquet_images(train, test, options.label, shape, options.image_size)
    from unswayed.data.tables.features import read_table

    return read_table(train, test, options, schema, sites_by_file=len(train) > 1)


def _table_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() in _TABLES else []
    files = (file for pattern in ("[!.~]*", "[!.]*/[!.~]*") for file in path.glob(pattern))
    return sorted(file for file in files if file.suffix.lower() in set(_TABLES) - {".txt"})


def _split_files(root: Path, files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The test files are those named test, or else val. Validation files never train."""
    words = {f: set(re.split(r"[^a-z]+", str(f.relative_to(root)).lower())) for f in files}
    train = [file for file in files if words[file].isdisjoint(TEST_NAMES)]
    tests = ([file for file in files if name in words[file]] for name in TEST_NAMES)
    return train, next(filter(None, tests), [])
