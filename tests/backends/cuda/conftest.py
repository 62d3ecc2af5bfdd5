import pytest
import torch

from tests.backends.cuda import interpreter

pytest.importorskip("triton")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def interpreter_process():
    with interpreter.process() as pool:
        yield pool


@pytest.fixture
def patch_values():
    return None


@pytest.fixture
def interpreted(monkeypatch, interpreter_process, patch_values):
    """Makes backends that need no GPU."""
    interpreter.install(monkeypatch, interpreter_process)
    if patch_values:
        monkeypatch.setattr("qconvert.backends.cuda.launch.PATCH_VALUES", patch_values)
    return interpreter.host_backend


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, patch_values):
    if request.param == "interpreter":
        return request.getfixturevalue("interpreted")()
    from qconvert.backends.cuda.backend import CudaBackend
    from qconvert.backends.cuda.card import Card

    return CudaBackend(Card(0))
