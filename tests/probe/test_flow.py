"""Following tensors through loading code, with and without their values."""

import random

import pytest
import torch

from qconvert.probe.flow import Flow
from qconvert.probe.loader import Launch, Server
from qconvert.probe.loading import built_models, hollow_tensors, load, skipped_parts, unfilled, unread_by_all
from qconvert.probe.pretended_gpu import CudaOnCpu, NeedsGpuError, until_gpu_is_needed
from qconvert.probe.sglang_warnings import skipped_in


class Fused(torch.nn.Module):
    """A layer that is loaded from three members, and has a scale."""

    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(3 * width, width), requires_grad=False)
        self.weight_scale = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        self.slopes = torch.arange(3).tolist()


class FusingServer(Server):
    def __init__(self, width):
        self.width = width

    def build(self):
        return torch.nn.ModuleDict({"qkv": Fused(self.width)}).to("cpu")

    def build_draft(self):
        raise NotImplementedError

    def load(self, model, weights):
        for name, tensor in weights:
            if name.endswith(".weight") and name[0] in "qkv":
                model.qkv.weight.narrow(0, "qkv".index(name[0]) * self.width, self.width).copy_(tensor.float())
            elif name == "q.weight_scale":
                assert tensor.item() > 0
                model.qkv.weight_scale.copy_(tensor)
        return []

    def finish(self, model):
        pass


def loaded_hollow(outline, width, tmp_path):
    server = FusingServer(width)
    ((model, _),) = built_models(server, Launch(str(tmp_path)), is_hollow=True)
    return load(server, model, hollow_tensors(outline), is_draft=False)


@pytest.mark.parametrize("seed", range(4))
def test_members_are_listed_by_their_places_whatever_the_order_of_the_file(seed, tmp_path):
    width = 1 << 20  # the layer would take 12 TB
    outline = {f"{name}.weight": ("BF16", [width, width]) for name in random.Random(seed).sample("qkv", 3)}
    loaded = loaded_hollow(outline, width, tmp_path)
    assert loaded.flow.reaching(loaded.model.qkv.weight) == ["q.weight", "k.weight", "v.weight"]
    assert loaded.model.qkv.slopes == [0, 1, 2]
    assert unfilled(loaded, rounds_inputs=False) == ["qkv.weight_scale"]


def test_a_scale_that_is_not_read_is_told_from_a_layer_that_is_not_built(tmp_path):
    outline = {f"{name}.weight": ("F8_E4M3", [8, 8]) for name in ("q", "k", "v", "other")}
    outline |= {f"{name}.weight_scale": ("F32", [1]) for name in ("q", "k", "other")}
    loaded = loaded_hollow(outline, 8, tmp_path)
    unread = unread_by_all([loaded])
    assert unread == {"k.weight_scale", "other.weight", "other.weight_scale"}
    assert skipped_parts(unread, outline) == ["k.weight_scale"]
    assert unfilled(loaded, rounds_inputs=False) == []


def test_a_shape_that_does_not_fit_fails_without_values_too(tmp_path):
    with pytest.raises(RuntimeError, match="size"):
        loaded_hollow({"q.weight": ("BF16", [8, 4])}, 8, tmp_path)


def test_tensors_that_are_joined_before_they_are_copied_keep_their_order():
    weights = {"second": torch.ones(2, 4), "first": torch.zeros(2, 4), "spare": torch.ones(1)}
    layer = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
    with Flow(weights) as flow:
        layer.weight.copy_(torch.cat([weights["first"], weights["second"]]))
    assert flow.reaching(layer.weight) == ["first", "second"]
    assert flow.unread(layer) == {"spare"}
    assert layer.weight[:, 0].tolist() == [0, 0, 1, 1]


def test_a_scale_that_passes_as_a_python_number_is_followed():
    weights = {"k_scale": torch.tensor([0.5])}
    filled, constant = torch.zeros(()), torch.zeros(())
    with Flow(weights) as flow:
        filled.data.fill_(weights["k_scale"].item())
        constant.fill_(1.0)
    assert (flow.reaching(filled), flow.reaching(constant)) == (["k_scale"], [])


def test_what_names_a_gpu_stays_on_the_cpu():
    with CudaOnCpu():
        tensors = [torch.ones(2, device="cuda"), torch.ones(2).cuda(), torch.ones(2).to("cuda:1")]
    assert [tensor.device.type for tensor in tensors] == ["cpu"] * 3


def test_only_the_want_of_a_gpu_is_forgiven():
    with until_gpu_is_needed():
        raise NeedsGpuError
    with pytest.raises(ValueError, match="divisible"), until_gpu_is_needed():
        raise ValueError("64 is not divisible by 128")


def test_a_tensor_that_sglang_skips_with_a_warning_is_found_in_its_log():
    log = (
        "[12:00:01.5 TP0] Parameter model.layers.0.mlp.weight_scale not found in params_dict\n"
        "[12:00:02.5 TP0] Load weight end. elapsed=1.25 s\n"
        "model.layers.1.mlp.input_scale not found in params_dict.\n"
    )
    assert skipped_in(log) == ["model.layers.0.mlp.weight_scale", "model.layers.1.mlp.input_scale"]
