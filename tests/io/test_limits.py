import json

import pytest
import torch

import qconvert
from qconvert.checkpoint import contents, shard_index
from qconvert.io import limits
from tests.checkpoints import INDEX, editing

STACK = "model.layers.0.mlp.experts.gate_up_proj"


@pytest.mark.parametrize("shape", [(10**9, 0, 0), (0, 10**9, 128), (10**9, 0), (10**6, 10**6, 0)])
def test_a_vast_tensor_with_no_values_is_refused(model, shape):
    with editing(model) as tensors:
        tensors[STACK] = torch.empty(shape, dtype=torch.bfloat16)
    with pytest.raises(qconvert.InputError, match=rf"{STACK} .* holds no values"):
        qconvert.quantize(model, "fp8-token")


@pytest.mark.parametrize("indexed", [True, False])
def test_too_many_tensors_are_refused_before_they_are_parsed(model, monkeypatch, indexed):
    def parse(text, _):
        assert b"weight_map" not in text
        return json.loads(text)

    if not indexed:
        (model / INDEX).unlink()
    count = len(qconvert.inspect(model)["tensors"])
    monkeypatch.setattr(limits, "TENSORS", count)
    qconvert.inspect(model)
    monkeypatch.setattr(limits, "TENSORS", count - 1)
    monkeypatch.setattr(contents, "parse_object", parse)
    monkeypatch.setattr(shard_index, "parse_header", None)
    with pytest.raises(qconvert.InputError, match=f"limit of {count - 1} tensors"):
        qconvert.inspect(model)
