import gc
import pickle
import random
import re

import pytest

import qconvert
from qconvert.io import limits
from qconvert.layouts.common.expressions import Pattern
from tests.checkpoints import editing_json

NAME = "model.language_model.layers.12.mlp.experts.100.down_proj"


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr(limits, "PATTERN_SECONDS", 0.05)


@pytest.mark.parametrize(
    "source", ["(.*)*!", r"(\w+\.?)+X", "(.|.)*!", ".*" * 20 + "!", ".?" * 60 + "!", "(|)" * 60 + "!"]
)
def test_a_pattern_that_backtracks_is_refused_and_the_next_one_works(source):
    with pytest.raises(qconvert.InputError, match="takes too long"):
        Pattern(source).match(NAME)
    assert Pattern(r"(\w+\.)*down").match(NAME)


def test_many_slow_matches_are_refused_together():
    pattern = Pattern(".*.*.*.*!")
    with pytest.raises(qconvert.InputError, match="takes too long"):
        any(pattern.match(NAME) for _ in range(10_000))


def test_every_answer_is_that_of_re():
    draw = random.Random(0)
    pieces = [".*", r"\d+\.", r"(\w+\.)*", "(mlp|self_attn)", "layers", r"\.", "(experts)?", "down_proj$", "[a-z]{2,5}"]
    for _ in range(200):
        source = "".join(draw.sample(pieces, 3))
        pattern = pickle.loads(pickle.dumps(Pattern(source)))
        assert (pattern.match(NAME), pattern.search(NAME)) == (
            bool(re.match(source, NAME)),
            bool(re.search(source, NAME)),
        )


def test_usual_patterns_need_no_process_and_none_outlives_its_patterns():
    for source in (r".*layers\.\d+\.mlp\.experts\.\d+\..*", rf".*\.({'|'.join(map(str, range(90)))})\..*"):
        pattern = Pattern(source)
        assert pattern.match(NAME) and not hasattr(pattern, "_child")
    pattern = Pattern(r"(\w+\.)*down")
    pattern.match(NAME)
    process = pattern._child.process
    del pattern
    gc.collect()  # earlier tests leave patterns in tracebacks
    assert process.returncode is not None


def test_a_checkpoint_with_such_a_pattern_is_refused(model, tmp_path, cli):
    qconvert.quantize(model, "fp8-token", output=tmp_path / "out")
    with editing_json(tmp_path / "out/config.json") as config:
        config["quantization_config"]["ignore"].append("re:(.*)*!")
    status, _, err = cli("verify", tmp_path / "out")
    assert status == 2 and "'(.*)*!' takes too long" in err
