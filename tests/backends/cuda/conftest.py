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


@pytest.fixture(params=["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, patch_values):
    if request.param == "interpreter":
        return interpreter.Interpreted(request.getfixturevalue("interpreter_process"), patch_values)
    from qconvert.backends.cuda.backend import CudaBackend
    from qconvert.backends.cuda.card import Card

    return CudaBackend(Card(0))
