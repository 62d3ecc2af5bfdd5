"""compressed-tensors, against the library's own compressors."""

import pytest
import torch

from tests.layouts.files import (
    E4M3,
    assert_same,
    decode,
    exponents,
    fp8,
    powers,
    problems,
    raw,
    read,
    save,
    scaled,
    scales,
)


def config(format, *weights, targets=(["Linear"],), **rest):
    groups = {f"group_{n}": {"targets": t, "weights": w} for n, (t, w) in enumerate(zip(targets, weights, strict=True))}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "quantization_status": "compressed",
        "config_groups": groups,
        **rest,
    }


def group(bits, kind="int", size=32, **rest):
    return {"type": kind, "num_bits": bits, "strategy": "group", "group_size": size, **rest}


def signed(bits, *shape):
    return (raw(*shape, high=1 << bits).int() - (1 << bits - 1)).to(torch.int8)


ROWS = {"type": "float", "num_bits": 8, "strategy": "channel"}


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("format", ["pack-quantized", "naive-quantized"])
def test_integers_of_every_width_decode_as_the_library_does(format, symmetric, tmp_path):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    compressor, tensors, expected, specs = BaseCompressor.get_value_from_registry(format), {}, {}, {}
    for bits in range(2, 9):
        for name, spec, shape, grid in [
            (f"group{bits}", group(bits), (133, 96), (133, 3)),
            (f"row{bits}", {"num_bits": bits, "strategy": "channel"}, (9, 37), (9, 1)),
            (f"tensor{bits}", {"num_bits": bits, "strategy": "tensor"}, (9, 37), (1,)),
        ]:
            specs[name] = {**spec, "symmetric": symmetric}
            scheme = QuantizationScheme(targets=[name], weights=specs[name])
            zeros = signed(bits, *grid) * (not symmetric)
            state = {"weight": fp8(*shape).float(), "weight_scale": scales(*grid), "weight_zero_point": zeros}
            state = compressor.compress(state, scheme)
            tensors |= {f"{name}.{key}": tensor for key, tensor in state.items()}
            expected[f"{name}.weight"] = compressor.decompress(state, scheme)["weight"]
    quantization = config(format, *specs.values(), targets=[[name] for name in specs])
    assert_same(decode(save(tmp_path, tensors, quantization=quantization)), expected)


def test_mxfp6_decodes_as_the_library_does(tmp_path):
    from compressed_tensors.compressors.mxfp6.helpers import unpack_fp6_from_uint8

    tensors = {"a.weight_packed": raw(8, 48), "a.weight_scale": exponents(8, 2)}
    path = save(tmp_path, tensors, quantization=config("mxfp6-pack-quantized", group(6, "float")))
    assert_same(
        decode(path), {"a.weight": scaled(unpack_fp6_from_uint8(raw(8, 48), 8, 64), powers(exponents(8, 2)), 1, 32)}
    )


def test_older_releases_keep_fields_within_words_and_zero_points_unpacked(tmp_path):
    codes, zeros, order = signed(3, 4, 64), signed(3, 4, 2), torch.arange(64, dtype=torch.int32) % 2
    fields = torch.nn.functional.pad(codes.int() + 4, (0, 6)).view(4, 7, 10)
    parts = {"packed": (fields << 3 * torch.arange(10)).sum(2).int(), "shape": torch.tensor([4, 64])}
    parts |= {"scale": scales(4, 2), "zero_point": zeros, "g_idx": order}
    old = {"compression_config": config("pack-quantized", group(3, symmetric=False, actorder="group"))}
    path = save(tmp_path, {f"a.weight_{key}": tensor for key, tensor in parts.items()}, config=old)
    assert_same(decode(path), {"a.weight": (codes - zeros[:, order]) * scales(4, 2)[:, order]})


def test_older_releases_spell_a_block_as_text_and_store_zeros_for_symmetric_weights(tmp_path):
    tensors = {
        "a.weight": fp8(20, 20),
        "a.weight_scale": scales(3, 2),
        "a.weight_zero_point": torch.zeros(3, 2).to(E4M3),
    }
    quantization = config("float-quantized", {**ROWS, "strategy": "block", "block_structure": "8x16"})
    assert_same(
        decode(save(tmp_path, tensors, quantization=quantization)),
        {"a.weight": scaled(fp8(20, 20), scales(3, 2), 8, 16)},
    )


def test_a_layer_that_no_target_names_takes_the_one_group_that_fits(tmp_path):
    quantization = config("mixed-precision", group(4), ROWS, targets=[["x"], ["y"]])
    path = save(tmp_path, {"a.weight": fp8(4, 32), "a.weight_scale": scales(4, 1)}, quantization=quantization)
    assert read(path).whole().weights["a.weight"].scheme_name == "fp8-token"


def test_a_stored_shape_that_contradicts_the_codes_is_reported(tmp_path):
    parts = {
        "a.weight_packed": raw(4, 32).view(torch.int32),
        "a.weight_scale": scales(4, 2),
        "a.weight_shape": torch.tensor([4, 60]),
    }
    assert "a.weight_shape" in problems(save(tmp_path, parts, quantization=config("pack-quantized", group(4))))


@pytest.mark.parametrize(
    ("quantization", "scale", "problem"),
    [
        (config("float-quantized", ROWS, quantization_status=None), scales(4, 1), "quantization_status"),
        (config("float-quantized", ROWS), scales(4), r"its shape is [4]"),
        (config("float-quantized", ROWS, ignore=["re:a$"]), scales(4, 1), "the config ignores it"),
        (config("mxfp8-quantized", group(8, "float")), exponents(4, 1).view(torch.float8_e8m0fnu), "F8_E8M0"),
    ],
)
def test_verify_reports_what_loads_as_garbage(quantization, scale, problem, tmp_path):
    assert problem in problems(
        save(tmp_path, {"a.weight": fp8(4, 32), "a.weight_scale": scale}, quantization=quantization)
    )
