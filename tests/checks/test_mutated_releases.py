"""A corner of the table that `make gate` runs."""

import pytest

import qconvert
from tests.sweeps import sample
from tools.gate.__main__ import outcomes, small


@sample(model_type=["qwen2_moe"])
@pytest.mark.parametrize(("model_type", "scheme"), [("qwen2_moe", "nvfp4"), ("opt", "int4-group32")])
def test_every_mutation_is_caught(tmp_path, model_type, scheme):
    source, release = small(model_type, tmp_path / "source"), tmp_path / "release"
    assert qconvert.quantize(source, scheme, output=release, max_shard_size="200KB")["passed"]
    assert qconvert.verify(release)["passed"] and qconvert.verify(release, source)["passed"]
    found = list(outcomes(release, source, tmp_path / "mutant"))
    assert len(found) > 25 and [each.name for each, caught in found if not caught] == []
