import math
import shutil

import pytest
import torch

import qconvert
from tests import checkpoints
from tests.checkpoints import CORE, DOWN, GATE, K, Q, codes_of, editing, editing_json, normal
from tests.sweeps import sample

SCHEMES = [*CORE, "int4-group32", "int4-group128-asym", "int8-row-asym", "mxfp4", "mxfp8", "fp8-e5m2-block128"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.llama(tmp_path_factory.mktemp("verify") / "model", hidden=256, inner=1024)


@pytest.fixture
def quantized(source, tmp_path):
    def copy(scheme):
        made = source.with_name(scheme)
        if not made.exists():
            qconvert.quantize(source, scheme, output=made)
        return shutil.copytree(made, tmp_path / scheme)

    return copy


def code_bytes(tensors):
    return tensors.get(f"{DOWN}.weight_packed", tensors.get(f"{DOWN}.weight")).view(torch.uint8)


def times(tensors, factor, where=...):
    """Exponent-only scales can but double."""
    scale = tensors[f"{DOWN}.weight_scale"]
    if where is ... and f"{DOWN}.weight_global_scale" in tensors:
        tensors[f"{DOWN}.weight_global_scale"] /= factor
    elif scale.dtype == torch.uint8:
        scale[where] += 1 if factor > 1 else 255
    else:
        scale[where] = (scale[where].float() * factor).to(scale.dtype)


def swap_nibbles(tensors):
    codes = code_bytes(tensors)
    codes.copy_(codes << 4 | codes >> 4)


def one_wild_code(tensors):
    """The sign of one of a row's largest values is lost."""
    codes = code_bytes(tensors)
    column = normal(256, 1024, seed=7)[100].abs().argmax().item()
    if codes.shape[1] == 1024:
        codes[100, column] ^= 0x80
    else:
        codes[100, column // 2] ^= 0x08 << 4 * (column % 2)


def swap_rows(tensors):
    codes = code_bytes(tensors)
    codes[[3, 4]] = codes[[4, 3]]


CORRUPTIONS = {
    "swapped nibbles": swap_nibbles,
    "scales doubled": lambda t: times(t, 2),
    "scales 6% high": lambda t: times(t, 1.06),
    "scales 6% low": lambda t: times(t, 0.94),
    "one scale a quarter": lambda t: (
        times(t, 0.25, (0,) * t[f"{DOWN}.weight_scale"].ndim) or times(t, 0.5, (0,) * t[f"{DOWN}.weight_scale"].ndim)
    ),
    "zeroed tile": lambda t: code_bytes(t)[16:20, 32:48].zero_(),
    "one wild code": one_wild_code,
    "swapped rows": swap_rows,
    "copy altered by one bit": lambda t: t["model.embed_tokens.weight"].view(torch.int16)[9, 9:10].bitwise_xor_(1),
    "copy missing": lambda t: t.pop("model.norm.weight"),
    "copy reshaped": lambda t: t.update({"model.norm.weight": t["model.norm.weight"].reshape(2, -1)}),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sound_output_passes_alone_and_against_its_source(source, quantized, scheme):
    made = quantized(scheme)
    for record in (qconvert.verify(made), qconvert.verify(made, source)):
        assert record["passed"] and not record["findings"]


@sample(44)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_every_corruption_is_caught_and_named(source, quantized, scheme, corruption):
    made = quantized(scheme)
    with editing(made) as tensors:
        CORRUPTIONS[corruption](tensors)
    record = qconvert.verify(made, source)
    assert not record["passed"]
    assert all(
        finding["subject"].startswith("model." if "copy" in corruption else DOWN) for finding in record["findings"]
    )


def set_byte(tensors, suffix, value):
    tensors[f"{DOWN}.{suffix}"].view(torch.uint8).view(-1)[7] = value


DAMAGE = [
    ("fp8-token", "non-finite", lambda t: set_byte(t, "weight", 0x7F)),
    ("fp8-e5m2-block128", "non-finite", lambda t: set_byte(t, "weight", 0xFC)),
    ("nvfp4", "bad-scale", lambda t: set_byte(t, "weight_scale", 0x7F)),
    ("nvfp4", "bad-scale", lambda t: set_byte(t, "weight_scale", 0xC0)),
    ("mxfp4", "bad-scale", lambda t: set_byte(t, "weight_scale", 0xFF)),
    ("int8-row", "bad-scale", lambda t: t[f"{DOWN}.weight_scale"][3].fill_(math.inf)),
    ("fp8-block128", "bad-scale", lambda t: t[f"{DOWN}.weight_scale"][1, 1].zero_()),
    ("nvfp4", "bad-scale", lambda t: t[f"{DOWN}.weight_scale"].view(torch.uint8).zero_()),
    ("nvfp4", "bad-scale", lambda t: t[f"{DOWN}.weight_global_scale"].zero_()),
    ("nvfp4", "fused-scale", lambda t: t[f"{K}.weight_global_scale"].mul_(2)),
    ("nvfp4", "missing-part", lambda t: t.pop(f"{DOWN}.weight_global_scale")),
    ("fp8-token", "missing-part", lambda t: t.pop(f"{DOWN}.weight_scale")),
    ("fp8-token", "missing-part", lambda t: t.pop(f"{DOWN}.weight")),
    ("fp8-token", "orphan-part", lambda t: t.update({"stray.weight_scale_inv": torch.ones(1)})),
    ("fp8-token", "misfit-part", lambda t: t.update({f"{DOWN}.weight_scale": t[f"{DOWN}.weight_scale"][:, 0]})),
    ("fp8-block128", "misfit-part", lambda t: t.update({f"{DOWN}.weight_scale": t[f"{DOWN}.weight_scale"].T})),
    ("int4-group32", "misfit-part", lambda t: t[f"{DOWN}.weight_shape"].add_(1)),
    (
        "fp8-token",
        "not-ignored",
        lambda t: (t.pop(f"{DOWN}.weight_scale"), t.update({f"{DOWN}.weight": normal(256, 1024)})),
    ),
    ("fp8-token", "fused-scheme", lambda t: (t.pop(f"{Q}.weight_scale"), t.update({f"{Q}.weight": normal(256, 256)}))),
    ("fp8-token", "non-finite", lambda t: t["model.embed_tokens.weight"][1, 1].fill_(math.inf)),
]


@pytest.mark.parametrize(("scheme", "code", "damage"), DAMAGE)
def test_the_audit_finds_damaged_tensors_with_no_source(quantized, scheme, code, damage):
    made = quantized(scheme)
    with editing(made) as tensors:
        damage(tensors)
    record = qconvert.verify(made)
    assert code in codes_of(record)
    assert all(finding["subject"] and finding["effect"] and finding["mend"] for finding in record["findings"])


W4A4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "dynamic": "local"}


@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("not-ignored", lambda config: config["ignore"].clear()),
        ("not-declared", lambda config: config["ignore"].append("re:.*down_proj$")),
        ("missing-input-scale", lambda config: config["config_groups"]["group_0"].update(input_activations=W4A4)),
        ("bad-config", lambda config: config.pop("quantization_status")),
        ("missing-part", lambda config: config["config_groups"]["group_0"]["weights"].update(num_bits=8)),
    ],
)
def test_the_audit_holds_config_and_tensors_to_each_other(quantized, code, damage):
    made = quantized("nvfp4")
    with editing_json(made / "config.json") as config:
        damage(config["quantization_config"])
    assert code in codes_of(qconvert.verify(made))


def test_broken_files_are_findings(quantized, cli):
    made = quantized("nvfp4")
    shard = next(made.glob("*.safetensors"))
    shutil.copy(shard, made / "model.safetensors")
    assert codes_of(qconvert.verify(made)) == {"stray-file"}
    shard.write_bytes(shard.read_bytes()[:-100])
    status, _, err = cli("verify", made)
    assert status == 1 and shard.name in err and "100 bytes shorter" in err


@pytest.mark.parametrize("lost", ["config.json", "quantization_config"])
def test_a_folder_that_lost_its_config_fails(quantized, lost):
    made = quantized("fp8-token")
    with editing_json(made / "config.json") as config:
        config.pop(lost, None)
    (made / lost).unlink(missing_ok=True)
    assert not qconvert.verify(made)["passed"]


def test_an_expert_that_lacks_a_weight_fails(tmp_path):
    names = [f"model.layers.0.mlp.experts.{n}.{leaf}_proj" for n in range(3) for leaf in ("gate", "up", "down")]
    model = checkpoints.save_folder(tmp_path / "model", [{f"{name}.weight": normal(32, 32) for name in names}])
    qconvert.quantize(model, "fp8-token", output=tmp_path / "q")
    with editing(tmp_path / "q") as tensors:
        del tensors[f"{names[4]}.weight"], tensors[f"{names[4]}.weight_scale"]
    assert [finding["subject"] for finding in qconvert.verify(tmp_path / "q")["findings"]] == [f"{names[4]}.weight"]


def without(prefix):
    return lambda tensors, _: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]


@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("missing-tensor", without("model.layers.2.")),
        ("missing-tensor", without("model.layers.1.mlp.down_proj")),
        ("missing-tensor", without("model.embed_tokens")),
        ("missing-tensor", lambda _, config: config.update(tie_word_embeddings=False)),
        ("misfit-part", lambda _, config: config.update(intermediate_size=768)),
        (
            "bad-config",
            lambda _, config: config["quantization_config"]["config_groups"]["group_0"].update(format="pack-quantized"),
        ),
        ("target", lambda _, config: config["quantization_config"].update(quantization_status="frozen")),
        ("orphan-part", lambda tensors, _: tensors.update({"model.layers.7.mlp.up_proj.input_scale": torch.ones(1)})),
        ("non-finite", lambda tensors, _: tensors.update({"model.layers.0.self_attn.k_scale": torch.tensor(math.nan)})),
    ],
)
def test_a_whole_decoder_is_held_to_its_config(tmp_path, code, damage):
    qconvert.quantize(checkpoints.TINY_LLAMA, "nvfp4", output=tmp_path / "q")
    with editing(tmp_path / "q") as tensors, editing_json(tmp_path / "q/config.json") as config:
        damage(tensors, config)
    assert codes_of(qconvert.verify(tmp_path / "q", target="transformers")) == {code}


def test_each_shard_of_a_sound_checkpoint_passes_alone(tmp_path):
    qconvert.quantize(checkpoints.TINY_LLAMA, "nvfp4", output=tmp_path / "q")
    assert [qconvert.verify(shard)["passed"] for shard in (tmp_path / "q").glob("*.safetensors")] == [True, True]


@pytest.mark.parametrize(("name", "code"), [(DOWN, "scale-bias"), (checkpoints.OUT, "copy-differs")])
def test_a_rounded_checkpoint_says_which_weights_may_differ(source, tmp_path, name, code):
    qconvert.quantize(source, "nvfp4", layout="dense", skip=["*.o_proj"], output=tmp_path / "rounded")
    with editing(tmp_path / "rounded") as tensors:
        tensors[f"{name}.weight"] *= 1.1
    assert codes_of(qconvert.verify(tmp_path / "rounded", source)) == {code}


def test_two_conversions_in_a_row_pass_against_the_original(source, quantized, tmp_path):
    qconvert.quantize(quantized("int8-row"), "fp8-tensor", skip=["*.down_proj"], output=tmp_path / "twice")
    assert qconvert.verify(tmp_path / "twice", source)["passed"]


def test_a_copy_may_change_dtype_but_not_value(source, quantized):
    made = quantized("fp8-token")
    for factor, passed in ((1, True), (1.002, False)):
        with editing(made) as tensors:
            tensors["model.norm.weight"] = tensors["model.norm.weight"].float() * factor
        assert qconvert.verify(made, source)["passed"] is passed


def test_either_side_may_be_quantized_or_sharded_otherwise(source, quantized, tmp_path):
    fp8, back = quantized("fp8-block128"), tmp_path / "back"
    qconvert.dequantize(fp8, output=back, max_shard_size="600KB")
    qconvert.quantize(fp8, "nvfp4", output=tmp_path / "fp4")
    assert len(list(back.glob("*.safetensors"))) > 2
    pairs = [
        (back, fp8, 0.002),
        (fp8, back, 0.002),
        (back, source, 0.03),
        (tmp_path / "fp4", fp8, 0.1),
        (source, source, 0),
        (source, fp8, 0.03),
        (quantized("int8-row"), fp8, 0.03),
    ]
    for candidate, reference, most in pairs:
        record = qconvert.verify(candidate, reference)
        assert record["passed"] and most / 2 <= record["summary"]["relative_error"] <= most


def test_a_dense_checkpoint_is_held_to_the_grid_of_a_quantized_reference(source, quantized, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    with editing(other) as tensors:
        tensors[f"{DOWN}.weight"][5, 5] += 0.05
    assert codes_of(qconvert.verify(other, quantized("fp8-token"))) == {"block-error"}


def test_a_dense_layer_that_differs_fails_unless_a_limit_allows_it(source, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    with editing(other) as tensors:
        tensors[f"{GATE}.weight"] *= 1.02
    assert codes_of(qconvert.verify(other, source)) == {"copy-differs"}
    assert codes_of(qconvert.verify(other, source, max_error=0.01)) == {"max-error"}
    assert qconvert.verify(other, source, max_error=0.03)["passed"]


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (["--max-error", "0.05"], 1),
        (["--max-error", "11%"], 0),
        (["--max-error", "nan"], 2),
        (["--min-quantized", "99.9%"], 1),
        (["--min-quantized", "0.9"], 0),
        (["--min-quantized", "90"], 2),
        (["--max-size", "100KB"], 1),
        (["--max-size", "1 MiB"], 0),
        (["--max-size", "big"], 2),
        (["--target", "comfyui"], 1),
        (["--target", "transformers"], 0),
    ],
)
def test_gates_set_the_exit_status(source, quantized, cli, flags, status):
    assert cli("verify", quantized("nvfp4"), "--against", source, *flags)[0] == status


def test_nan_passes_no_limit(source, quantized):
    made = quantized("fp8-token")
    with editing(made) as tensors:
        set_byte(tensors, "weight", 0xFF)
    record = qconvert.verify(made, source, max_error=1e30, max_block_error=1e30)
    assert not record["passed"] and record["summary"]["relative_error"] is None
