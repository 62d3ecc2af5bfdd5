import pytest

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
