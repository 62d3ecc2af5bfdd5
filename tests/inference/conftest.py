import pytest

import qconvert
from tests.inference import models


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """Shared: copy it before changing it."""
    return models.save(models.build("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return models.write_text(tmp_path_factory.mktemp("text") / "text.txt", models.token_ids(128))


@pytest.fixture(scope="session")
def stats(llama, text, tmp_path_factory):
    path = tmp_path_factory.mktemp("stats") / "stats.safetensors"
    qconvert.calibrate(llama, path, text=text)
    return path
