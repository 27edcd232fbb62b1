import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import unswayed as us

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets the number of threads, for this test alone."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("UNSWAYED_TEST_DATA")
    if not folder:
        pytest.skip("UNSWAYED_TEST_DATA is not set, so MNIST and the authors' model are missing")
    return Path(folder)


@pytest.fixture(scope="session")
def digits():
    return us.load_data("digits")


@pytest.fixture(scope="session")
def digits_run(tmp_path_factory):
    """A finished run of TRADES on the digits."""
    out = tmp_path_factory.mktemp("digits") / "run"
    options = {"model": "mlp", "epochs": 12, "lr": 0.01, "steps": 3, "beta": 2, "attack": "quick"}
    us.run("train", data="digits", epsilon=0.1, out=out, **options)
    return out
