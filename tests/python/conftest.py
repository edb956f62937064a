import os
import shutil

import pytest
from several import write_model
from tiny import write_checkpoint

import nybble

os.environ["NYBBLE_TRACEBACK"] = "1"  # so that an unforeseen error cannot pass for a message


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny model")
    write_checkpoint(folder)
    return folder


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(checkpoint, tmp_path / "copy")


@pytest.fixture
def load(checkpoint):
    return lambda folder=checkpoint, **options: nybble.Model(
        folder, device="cpu", threads=1, **options
    )


@pytest.fixture(scope="session")
def divisible(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("divisible"))
