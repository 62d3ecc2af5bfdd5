"""Which tests a run takes and in what order, and the fixtures that tests in several folders share."""

import gc
import os

import pytest

import qconvert
from qconvert.cli import run
from tests import checkpoints, sweeps

# Python's default is 700. Importing transformers and compiling kernels make so many objects that a sixth of their time
# would go on looking for garbage.
OBJECTS_BETWEEN_COLLECTIONS = 50_000


def pytest_configure(config):
    config.addinivalue_line("markers", "sample(count, **values): only `make sweeps` runs every case; see sweeps.py")
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


def pytest_collection_modifyitems(config, items):
    left_out = sweeps.cases_left_out(items)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """What the imports made stays for good, so the garbage collector need not look through it again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Each conversion syncs a dozen times, which no test can see. Commands run in a subprocess still do."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # like fsync, it refuses a descriptor that is closed
        yield


@pytest.fixture
def model(tmp_path):
    """A small two-shard Llama folder that a test may change."""
    return checkpoints.llama(tmp_path / "model")


@pytest.fixture
def cli(capsys):
    """Run a command in this process; gives its exit status, stdout and stderr."""

    def command(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny Llama that transformers can run, with a tokenizer. Tests share it, so copy it before changing it."""
    from tests.inference import models  # Importing transformers takes seconds, which most test files do not need.

    return models.save(models.build("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A text file of 128 tokens for the tokenizer of `llama`."""
    from tests.inference import models

    return models.write_text(tmp_path_factory.mktemp("text") / "text.txt", models.token_ids(128))


@pytest.fixture(scope="session")
def stats(llama, text, tmp_path_factory):
    """The calibration file of `llama` on `text`."""
    path = tmp_path_factory.mktemp("stats") / "stats.safetensors"
    qconvert.calibrate(llama, path, text=text)
    return path
