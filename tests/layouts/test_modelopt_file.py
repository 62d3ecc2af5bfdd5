"""ModelOpt's exports with a config in their header, which does not say whether the scales are swizzled."""

import pytest
import torch
from safetensors import safe_open

import qconvert
from qconvert import InputError
from qconvert.inputs.locate import open_checkpoint
from qconvert.layouts.common.reader_and_writer import Hints
from qconvert.layouts.reading import read_checkpoint
from tests.layouts.files import FOREIGN, decode, load, marker, quantize, read, save

WHOLE = "blocks.0.whole.weight"


def file_of(label):
    return FOREIGN / f"modelopt-file-{label}" / "model.safetensors"


def header(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def whole_tiles_only(label, tmp_path, **options):
    tensors = {name: tensor for name, tensor in load(file_of(label)).items() if ".whole." in name}
    return save(tmp_path, tensors, metadata=header(file_of(label)), **options)


@pytest.mark.parametrize(("label", "order"), [("nvfp4", "rows"), ("nvfp4-swizzled", "swizzled")])
@pytest.mark.parametrize("quantization", [None, {"quant_method": "modelopt", "quant_algo": "NVFP4"}])
def test_shapes_that_fit_either_order_need_the_flag(label, order, quantization, tmp_path):
    path = whole_tiles_only(label, tmp_path, quantization=quantization)
    with pytest.raises(InputError, match=r"whole\.weight_scale: .*--scale-order"):
        decode(path)
    assert torch.equal(decode(path, scale_order=order)[WHOLE], decode(file_of("nvfp4"), tmp_path)[WHOLE])


def test_a_flag_that_the_shapes_contradict_is_refused():
    with pytest.raises(InputError, match="do not fit --scale-order swizzled"):
        read_checkpoint(open_checkpoint(file_of("nvfp4")), Hints(scale_order="swizzled")).whole()


def test_a_layer_in_two_shards_is_never_taken_for_swizzled(tmp_path):
    file = file_of("nvfp4")
    tensors = {name: tensor for name, tensor in load(file).items() if ".whole." in name}
    source = save(tmp_path, {WHOLE: tensors.pop(WHOLE)}, tensors, metadata=header(file))
    with pytest.raises(InputError, match=r"whole\.weight_scale: its layer lies in two shards"):
        decode(source, scale_order="swizzled")
    assert torch.equal(decode(source, scale_order="rows")[WHOLE], decode(file, tmp_path)[WHOLE])


def test_comfyuis_marker_tensors_beside_modelopts_config_leave_the_order_unknown(tmp_path):
    file = file_of("nvfp4-swizzled")
    tensors = load(file) | {"blocks.0.whole.comfy_quant": marker(format="nvfp4")}
    with pytest.raises(InputError, match="ComfyUI's markers and ModelOpt's config"):
        decode(save(tmp_path, tensors, metadata=header(file)))


@pytest.mark.parametrize("label", ["fp8", "nvfp4"])
def test_no_output_keeps_the_sources_description(label, tmp_path):
    dense = tmp_path / "dense.safetensors"
    qconvert.dequantize(file_of(label), output=dense, device="cpu")
    assert header(dense).keys() == {"format", "qconvert"}
    output = quantize(file_of(label), tmp_path / "comfy.safetensors", layout="comfyui")
    assert header(output).keys() == {"format", "qconvert", "_quantization_metadata"}
    assert read(output).layout == "comfyui"
    assert torch.equal(decode(output)[WHOLE], decode(file_of(label), tmp_path)[WHOLE])


def test_a_config_that_another_tool_left_in_a_dense_files_header_means_nothing(tmp_path):
    values = decode(file_of("fp8"), tmp_path)
    path = save(tmp_path, values, metadata={"quantization_config": header(file_of("fp8"))["quantization_config"]})
    assert read(path).whole().layout == "dense"
