"""What is refused, and that no config or header, however malformed, gives a traceback."""

import copy
import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from qconvert import InputError
from qconvert.io.header import DTYPE_BITS
from qconvert.layouts.reading import read_catalog
from tests.layouts.files import FOREIGN, decode, fp8, marker, raw, read, save, scales

WORDS = raw(8, 32).view(torch.int32)
JUNK = [
    None,
    True,
    0,
    -1,
    3,
    32,
    1 << 70,
    1.5,
    "",
    "re:(",
    "*[",
    "fp8",
    [],
    [0],
    [1, 32],
    ["x"],
    [[]],
    [{}],
    {},
    {"a": 1},
]


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("bitsandbytes", {"weight": raw(16, 1), "weight.absmax": scales(1), "weight.quant_map": scales(16)}),
        ("MLX", {"weight": WORDS.view(torch.uint32), "scales": scales(8, 1), "biases": scales(8, 1)}),
        ("EXL2", {"q_weight": WORDS, "q_scale": WORDS}),
        ("EXL3", {"trellis": WORDS.view(torch.int16), "suh": scales(8)}),
        ("HQQ", {"W_q": raw(4, 8), "scale": scales(8, 1), "zero": scales(8, 1)}),
        ("Marlin", {"B": WORDS, "s": scales(1, 8)}),
        ("quanto", {"weight._data": raw(4, 8), "weight._scale": scales(4, 1)}),
        ("pre_quant_scale", {"weight": fp8(4, 8), "weight_scale": scales(), "pre_quant_scale": scales(8)}),
        (
            "rotated",
            {"weight": raw(4, 8).view(torch.int8), "comfy_quant": marker(format="int8_tensorwise", convrot=True)},
        ),
        ("svdquant_w4a4", {"weight": raw(4, 8), "comfy_quant": marker(format="svdquant_w4a4")}),
        ("GPTQ or AWQ", {"qweight": WORDS, "qzeros": WORDS, "scales": scales(1, 8)}),
        ("integer codes", {"weight": WORDS}),
    ],
)
def test_other_encodings_are_refused_by_name_with_no_config(name, parts, tmp_path):
    with pytest.raises(InputError, match=rf"^proj.*{name}"):
        read(save(tmp_path, {f"proj.{last}": tensor for last, tensor in parts.items()})).whole()


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        *((method, {"quant_method": method}) for method in ("hqq", "exl3", "bitnet", "auto-round")),
        ("does not name", {"group_size": 64}),
        ("marlin", {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}),
        ("5-bit", {"quant_method": "gptq", "bits": 5}),
        ("gemv", {"quant_method": "awq", "version": "GEMV"}),
        ("W4A8_AWQ", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}),
        ("rotated", {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}),
        (
            "lut-b",
            {
                "quant_method": "compressed-tensors",
                "format": "lut-b",
                "config_groups": {"a": {"weights": {"num_bits": 3}}},
            },
        ),
        ("mx9", {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "mx9"}}}),
    ],
)
def test_other_methods_are_refused_by_name_whatever_the_tensors(name, quantization, tmp_path):
    with pytest.raises(InputError, match=rf"{name}.*does not read"):
        decode(save(tmp_path, {"proj.weight": scales(4, 4)}, quantization=quantization))


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def spoil(document, chance):
    document = copy.deepcopy(document)
    if found := list(places(document)):
        node, key = chance.choice(found)
        node[key] = chance.choice(JUNK)
    return document


def mutated(catalog, chance):
    tensors, (name, tensor) = dict(catalog.tensors), chance.choice(list(catalog.tensors.items()))
    described = [key for key, text in catalog.metadata.items() if text.startswith("{")]
    match chance.randrange(5):
        case 0:
            del tensors[name]
        case 1:
            tensors[name] = tensor._replace(dtype=chance.choice(list(DTYPE_BITS)))
        case 2:
            tensors[name] = tensor._replace(
                shape=tuple(chance.choices((0, 1, 2, 32, *tensor.shape), k=chance.randrange(5)))
            )
        case 3 if described:
            key = chance.choice(described)
            text = json.dumps(spoil(json.loads(catalog.metadata[key]), chance))
            return replace(catalog, metadata={**catalog.metadata, key: text}, shard_metadata=())
        case _:
            return replace(catalog, quantization=spoil(catalog.quantization, chance))
    return replace(catalog, tensors=tensors)


@pytest.mark.parametrize("name", sorted(file.stem for file in (FOREIGN / "expected").iterdir()))
@pytest.mark.parametrize("configured", [True, False])
def test_a_mutated_checkpoint_gives_a_clear_error_or_weights_whose_parts_are_large_enough(name, configured):
    whole, chance = read(FOREIGN / name).reader.catalog, random.Random(name)
    whole = whole if configured else replace(whole, quantization={}, document={}.get, metadata={}, shard_metadata=())
    for _ in range(100):
        try:
            reading = read_catalog(mutated(whole, chance))
        except InputError:
            continue
        quantized = [weight for weight in reading.weights.values() if weight.scheme]
        if reading.reader:
            list(reading.reader.findings(quantized))
            assert {reading.reader.declares(weight.module) for weight in reading.weights.values()} <= {
                True,
                False,
                None,
            }
        for weight in quantized:
            assert 8 * weight.data.tensor.nbytes >= weight.parameters * weight.scheme.element.bits


def test_reading_imports_no_array_library():
    code = "import sys, qconvert.layouts.reading; sys.exit('numpy' in sys.modules or 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
