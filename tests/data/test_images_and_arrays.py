import functools
import gzip
import hashlib
import http.server
import struct
import tarfile
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import unswayed as us
from unswayed.data import binary, named
from unswayed.data.augment import ShiftAndFlip
from unswayed.data.schema import ReadOptions

GREY = (np.arange(16 * 24).reshape(16, 24) * 0.6).astype(np.uint8)


@pytest.fixture
def folder(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        Image.fromarray(GREY).convert("RGB").save(tmp_path / name / "plain.png")
    return tmp_path


def test_every_spelling_of_an_image_gives_the_same_pixels(folder):
    image, turned = Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    image.save(folder / "a/grey.PNG")
    image.convert("RGBA").save(folder / "a/alpha.png")
    image.convert("P").save(folder / "a/palette.png")
    image.convert("CMYK").save(folder / "a/print.tiff")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(folder / "a/deep.png")
    image.rotate(90, expand=True).save(folder / "a/turned.png", exif=turned)
    for stray in (".DS_Store", "a/Thumbs.db", "a/._plain.png", "notes.csv"):
        (folder / stray).write_text("not an image")
    data = us.load_data(folder)
    x, y = data.everything.tensors()
    assert y.tolist() == [0] * 7 + [1] and data.schema.classes == ("a", "b")
    torch.testing.assert_close(x, (torch.from_numpy(GREY) / 255).expand(8, 3, 16, 24))


def test_mixed_sizes_are_cropped_and_transparency_is_white(folder):
    Image.new("RGBA", (90, 40), (0, 0, 0, 0)).save(folder / "b/z.png")
    assert us.load_data(folder).schema.shape == (3, 16, 16)
    x, _ = us.load_data(folder, ReadOptions(image_size=8)).everything.tensors()
    assert x[-1].equal(torch.ones(3, 8, 8))


def test_unreadable_and_oversized_images_are_named(folder):
    (folder / "b/cut.png").write_bytes((folder / "b/plain.png").read_bytes()[:60])
    with pytest.raises(us.UnswayedError, match=r"cut\.png"):
        us.load_data(folder)
    Image.new("1", (11000, 10000)).save(folder / "a/vast.png")
    with pytest.raises(us.UnswayedError, match=r"vast\.png.*limit"):
        us.load_data(folder)


def test_idx_files(tmp_path):
    for split, count in (("train", 6), ("t10k", 2)):
        images = struct.pack(">4I", 0x803, count, 16, 24) + GREY.tobytes() * count
        (tmp_path / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(
            struct.pack(">2I", 0x801, count) + b"\2\12" * (count // 2)
        )
    data = us.load_data(tmp_path)
    assert (len(data.train), data.test.y.tolist(), data.schema.classes) == (6, [0, 1], ("2", "10"))
    assert data.test.tensors()[0][0, 0].equal(torch.from_numpy(GREY) / 255)
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(images[:-9]))
    with pytest.raises(us.UnswayedError, match=r"t10k-images.*ends early"):
        us.load_data(tmp_path)


def test_npz_files(tmp_path):
    x, y = (
        np.random.default_rng(0).integers(256, size=(10, 6, 5, 3), dtype=np.uint8),
        np.arange(10.0) % 2,
    )
    np.savez(tmp_path / "a.npz", x_train=x[:8], y_train=y[:8], x_test=x[8:], y_test=y[8:])
    data = us.load_data(tmp_path / "a.npz")
    assert data.schema.classes == ("0", "1")
    assert data.test.tensors()[0].equal(torch.from_numpy(x[8:]).permute(0, 3, 1, 2) / 255)
    np.savez(tmp_path / "b.npz", x=np.array([[{}]], dtype=object), y=[0])
    with pytest.raises(us.UnswayedError, match="Cannot read"):
        us.load_data(tmp_path / "b.npz")


def test_downloads_are_checked_unpacked_and_cached(tmp_path, monkeypatch):
    record = bytes([3]) + bytes(range(256)) * 12
    with tarfile.open(tmp_path / "set.tar.gz", "w:gz") as archive:
        for name in ("data_batch_1.bin", "test_batch.bin"):
            (tmp_path / name).write_bytes(record * 2)
            archive.add(tmp_path / name, f"batches/{name}")
    sums = {"set.tar.gz": hashlib.md5((tmp_path / "set.tar.gz").read_bytes()).hexdigest()}
    monkeypatch.setenv("UNSWAYED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/"
        try:
            with pytest.raises(us.UnswayedError, match="checksum is wrong"):
                named.download("set", address, {"set.tar.gz": "0" * 32})
            named.download("set", address, sums)
        finally:
            server.shutdown()
    data = us.load_data(named.download("set", address, sums) / "batches")
    assert binary.CIFAR10_CLASSES[data.test.y[0]] == "cat" and len(data.train) == 2
    assert data.test.tensors()[0][0, 0, 1, 2] == 34 / 255


def test_parquet_images(shared):
    data = us.load_data(shared / "data/cifar10-jpeg/test.parquet")
    assert data.schema.shape == (3, 32, 32) and data.everything.y.bincount().tolist() == [1000] * 10
    assert data.schema.mean == pytest.approx((0.494, 0.485, 0.450), abs=0.01)


def test_augmentation_shifts_and_mirrors_each_image_alone():
    x = torch.zeros(400, 2, 9, 9)
    x[:, :, 4, 2] = 1
    moved = ShiftAndFlip(1, flip=True)(x, torch.Generator())
    assert moved[:, 0].equal(moved[:, 1]) and moved.sum() == 800
    places = {tuple(place) for place in moved[:, 0].nonzero()[:, 1:].tolist()}
    assert places == {(row, column) for row in (3, 4, 5) for column in (1, 2, 3, 5, 6, 7)}
