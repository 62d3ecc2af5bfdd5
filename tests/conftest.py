import pytest

import qconvert
from qconvert.cli import run
from tests import checkpoints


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
