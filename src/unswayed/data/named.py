"""Data sets that are known by name."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from unswayed.core.errors import UnswayedError
from unswayed.data.binary import cifar_batches, idx_images, read_cifar, read_idx
from unswayed.data.raw import Raw, as_texts, default_test_rows

_IDX_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
# The sums that each data set's publishers give.
_MNIST_MD5 = (
    "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "d53e105ee54ea40749a09fcbcd1e9432",
    "9fb629c4189551a2d022fa330f9573f3",
    "ec29112dd5afa0611ce80d1b7f02629c",
)
_FASHION_MD5 = (
    "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "25c81989df183df01b3e8a0aad5dffbe",
    "bef4ecab320f06d8554ea6380940ec79",
    "bb300cfdad3c16e7a12a480ee83cd310",
)
_CIFAR10_MD5 = "c32a1d4ab5d03f1284b67883e8d87530"
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def download(name: str, address: str, md5_by_file: Mapping[str, str]) -> Path:
    """Fetch files into the cache unless they are there, check their sums, and unpack any tar."""
    import pooch

    folder = Path(os.environ.get("UNSWAYED_CACHE") or pooch.os_cache("unswayed")) / name
    for file, md5 in md5_by_file.items():
        unpack = pooch.Untar(extract_dir=".") if ".tar" in file else None
        try:
            pooch.retrieve(address + file, f"md5:{md5}", file, folder, processor=unpack)
        except (OSError, ValueError) as error:
            changed = isinstance(error, ValueError)
            cause = "its checksum is wrong" if changed else type(error).__name__
            raise UnswayedError(
                f"Cannot download {address}{file} ({cause}). Put the file in {folder}, "
                "or give the path of a folder that holds the data."
            ) from error
    return folder


def digits() -> Raw:
    """The UCI handwritten digits (Alpaydin and Kaynak) that ship with scikit-learn."""
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = torch.from_numpy(data.images / 16).float()[:, None], as_texts(data.target)
    return Raw(images, labels, default_test_rows(labels))


def mnist() -> Raw:
    address = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    sums = dict(zip(_IDX_FILES, _MNIST_MD5, strict=True))
    return read_idx(idx_images(download("mnist", address, sums)))


def fashion_mnist() -> Raw:
    address = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
    sums = dict(zip(_IDX_FILES, _FASHION_MD5, strict=True))
    raw = read_idx(idx_images(download("fashion-mnist", address, sums)))
    return replace(raw, labels=as_texts(raw.labels, _FASHION_CLASSES), classes=_FASHION_CLASSES)


def cifar10() -> Raw:
    sums = {"cifar-10-binary.tar.gz": _CIFAR10_MD5}
    folder = download("cifar10", "https://www.cs.toronto.edu/~kriz/", sums)
    return read_cifar(cifar_batches(folder / "cifar-10-batches-bin"))


NAMED: dict[str, Callable[[], Raw]] = {
    "digits": digits,
    "mnist": mnist,
    "fashion-mnist": fashion_mnist,
    "cifar10": cifar10,
}
