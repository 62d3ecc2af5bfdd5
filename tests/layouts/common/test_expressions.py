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
    "source",
    [
        "(.*)*!",
        r"(\w+\.?)+X",
        "(.|.)*!",
        ".*" * 20 + "!",
        ".?" * 60 + "!",
        "(|)" * 60 + "!",
        r"(?:[^!]|\w)*!",
        r"(?:[\w.]|[\w.])*!",
        "(?=(.*)*!)",
        "(?>(.*)*!)",
        "(.*)*!|model",
        "(?x) #[\n (.*)*! #]",
    ],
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


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "source",
    [
        r"(\w+\.)*[[:alpha:]]+",
        r"(\w+\.)*(?:dawn){e<=1}",
        r"(\w+\.)*\d{,2}\.mlp",
        r"(\w+\.)*\d{,}\.mlp",
        r"([^.]+\.)+down",
        r"([^]^]+\.)down(_)*",
        r"(?i)(\w+\.)*DOWN",
        r"(?a)(\w+\.)*down",
        "(?x) (\\w+ \\.)* down  # the [last] name",
        r"(?#[)(\w+\.)*down",
        r"(\w+)\.(\w)*_\1",
        r"(\w+\.)*(?<![^.])down_proj\Z",
    ],
)
def test_syntax_that_regex_reads_otherwise_means_what_it_does_to_re(source):
    pattern = Pattern(source)
    for name in (NAME, "a.:]", "a.dawn{e<=1}"):
        assert pattern.match(name) == bool(re.match(source, name))
        assert pattern.search(name) == bool(re.search(source, name))


@pytest.mark.parametrize("source", ["((a{9999}){9999}){9999}", "(" * 50 + "a" + ")+" * 50])
def test_a_pattern_that_would_fill_memory_when_compiled_is_refused(source):
    with pytest.raises(qconvert.InputError, match="past the limit"):
        Pattern(source).match(NAME)


def test_usual_patterns_are_never_refused_however_often_they_match():
    for source in (r".*layers\.\d+\.mlp\.experts\.\d+\..*", rf".*\.({'|'.join(map(str, range(90)))})\..*"):
        pattern = Pattern(source)
        assert all(pattern.match(NAME) for _ in range(20_000))


def test_a_checkpoint_with_such_a_pattern_is_refused(model, tmp_path, cli):
    qconvert.quantize(model, "fp8-token", output=tmp_path / "out")
    with editing_json(tmp_path / "out/config.json") as config:
        config["quantization_config"]["ignore"].append("re:(.*)*!")
    status, _, err = cli("verify", tmp_path / "out")
    assert status == 2 and "'(.*)*!' takes too long" in err
