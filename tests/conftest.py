"""Which tests a run takes and in what order, and the fixtures that tests in several folders share."""

import gc
import os
from pathlib import Path

import pytest

import qconvert
from qconvert.cli import run
from tests import checkpoints, sweeps

# Python's default is 700. Importing transformers and compiling kernels make so many objects that a sixth of their time
# would go on looking for garbage.
OBJECTS_BETWEEN_COLLECTIONS = 50_000

# These start Ray, an engine or a compiler, or run models. They go first, so that no core is left waiting for one at the
# end, and `--quick` leaves them out.
SLOW_PATHS = [
    Path(__file__).parent / name
    for name in (
        "runtime/ray",
        "backends/cuda",
        "methods/gptq/test_layer_pass.py",
        "test_docs.py",
        "inference/trial",
        "layouts/test_mlx.py",
        "layouts/test_torchao.py",
        "layouts/test_bitsandbytes.py",
        "backends/cpu/test_kernels.py",
        "backends/cpu/test_native.py",
        "hub/test_download.py",
        "engines/test_conformance.py",
        "engines/test_mlx.py",
        "plan/steps/adapter/test_fine_tunes.py",
        "models/test_architectures.py",
        "checks/test_mutated_releases.py",
    )
]


def is_slow(path):
    return any(path.is_relative_to(slow_path) for slow_path in SLOW_PATHS)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each test, and none of the slow files")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and is_slow(collection_path):
        return True
    return None  # False would overrule pytest's own reasons to ignore a path.


def pytest_configure(config):
    config.addinivalue_line("markers", "sample(count, **values): only `make sweeps` runs every case; see sweeps.py")
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


def pytest_collection_modifyitems(config, items):
    left_out = sweeps.cases_left_out(items)
    if config.getoption("quick"):
        left_out |= sweeps.all_but_first_cases(item for item in items if item not in left_out)
    config.hook.pytest_deselected(items=[item for item in items if item in left_out])
    items[:] = [item for item in items if item not in left_out]
    items.sort(key=lambda item: not is_slow(item.path))


def pytest_collection_finish():
    """What the imports made stays for good, so the garbage collector need not look through it again."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def few_tokens_to_measure_on():
    """The default number gives a figure that is fit to publish, and would take a tiny model seconds to sample."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qconvert.defaults.LOGITS_TOKENS", 2048)
        yield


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
