import pytest

import qconvert
from qconvert.plan.recipe import make_recipe, read_recipe
from tests.checkpoints import DOWN, GATE, OUT, UP, K, Q, V, editing, editing_json, normal

RECIPE = """version = 1
scheme = "nvfp4"
skip = ["*.o_proj"]

[set]
"*.mlp.*" = "fp8-row"  # the last match wins
"*.down_proj" = "int8-row"
"""


def decisions(model, *arguments, **options):
    record = qconvert.quantize(model, *arguments, dry_run=True, **options)
    return {row["name"].removesuffix(".weight"): row["scheme"] for row in record["tensors"] if row["scheme"] != "dense"}


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE,
        "\ufeff" + RECIPE.replace("\n", "\r\n"),
        RECIPE.replace("nvfp4", " NVFP4").replace('["*.o_proj"]', '"*.o_proj"'),
    ],
)
def test_a_recipe_gives_mixed_precision(tmp_path, model, saved):
    (tmp_path / "recipe.toml").write_bytes(saved.encode())
    assert decisions(model, recipe=tmp_path / "recipe.toml") == {
        Q: "nvfp4",
        K: "nvfp4",
        V: "nvfp4",
        GATE: "fp8-token",
        UP: "fp8-token",
        DOWN: "int8-row",
    }


def test_flags_override_a_recipe(tmp_path, model):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    found = decisions(model, "mxfp4", recipe=tmp_path / "recipe.toml", set={"*.down_proj": "dense"})
    assert found[Q] == "mxfp4" and DOWN not in found


@pytest.mark.parametrize(
    ("skipped", "flags", "quantized"),
    [
        (["*.down_proj"], {"set": {"*.down_proj": "int8-row"}}, {Q, K, V, OUT, GATE, UP, DOWN}),
        (["*.layers.0.*", "lm_head"], {"set": {"*.down_proj": "int8-row"}}, {DOWN}),
        (["*.layers.0.*"], {"set": {"*.up_proj": "int8-row"}}, {GATE, UP}),
        (["*.k_proj"], {"set": {"*.down_proj": "int8-row"}}, {OUT, GATE, UP, DOWN}),
        (["*.layers.0.*"], {"set": {"*.mlp.*": "int8-row"}, "skip": ["*.up_proj"]}, {DOWN}),
    ],
    ids=["the same pattern", "the others stay", "fused partners follow", "the file's own rules lose", "--skip wins"],
)
def test_the_set_flag_wins_over_a_recipes_skip_and_a_saved_recipe_repeats_that(
    skipped, flags, quantized, tmp_path, model
):
    file = tmp_path / "recipe.toml"
    file.write_text(make_recipe("fp8-token", skipped, {"*.q_proj": "mxfp8"}).toml())
    found = decisions(model, recipe=file, **flags)
    assert set(found) == quantized
    assert "int8-row" in found.values()
    file.write_text(read_recipe(file).then(make_recipe(**flags)).toml())
    assert decisions(model, recipe=file) == found


def test_a_skipped_layer_is_not_quantized_along_with_its_fused_partner(model):
    assert decisions(model, set={"*.q_proj": "fp8-token", "*.o_proj": "fp8-token"}, skip=[K]) == {OUT: "fp8-token"}


def test_a_saved_recipe_decides_as_it_did_when_a_flag_repeats_one_of_its_patterns(tmp_path, model):
    first = make_recipe(set={"*.down_proj": "int8-row", "*.mlp.*": "fp8-token"})
    (tmp_path / "recipe.toml").write_text(first.then(make_recipe(set={"*.down_proj": "mxfp8"})).toml())
    assert decisions(model, recipe=tmp_path / "recipe.toml")[DOWN] == "mxfp8"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "recipe is empty"),
        ("# scheme = 'nvfp4'\n", "recipe is empty"),
        ('sceme = "nvfp4"', "no setting 'sceme'"),
        ("version = 2", "version 2"),
        ('scheme = "fp9"', "no scheme 'fp9'"),
        ("skip = [1]", "wrong kind"),
        ("scheme = nvfp4", "not a TOML file"),
        ('[set]\nmlp.up = "nvfp4"', "Quote each pattern"),
    ],
)
def test_a_bad_recipe_is_named_with_its_cause(tmp_path, text, cause):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(qconvert.InputError, match=rf"recipe.toml: .*{cause}"):
        read_recipe(tmp_path / "recipe.toml")


def test_a_saved_recipe_reads_back(tmp_path):
    recipe = make_recipe("nvfp4", ['a"b'], {"é\\\x7f😀": "dense", "*": "int8-row"}, "search", 2)
    (tmp_path / "recipe.toml").write_text(recipe.toml())
    assert read_recipe(tmp_path / "recipe.toml") == recipe


@pytest.mark.parametrize("pattern", ["*.k_proj", f"{K}.weight", "*.[qk]_proj"])
def test_a_skip_takes_the_fused_partners_along(model, pattern):
    assert set(decisions(model, "fp8-token", skip=[pattern])) == {OUT, GATE, UP, DOWN}


def test_a_skip_may_name_a_parent_or_a_tied_head(model):
    assert set(decisions(model, "fp8-token", skip=["*.self_attn", "lm_head"])) == {GATE, UP, DOWN}


def test_a_set_takes_the_fused_partners_along(model):
    assert decisions(model, set={"*.up_proj": "int8-row"}) == {GATE: "int8-row", UP: "int8-row"}


def test_only_a_pattern_that_names_the_head_quantizes_it(model):
    with editing(model) as tensors, editing_json(model / "config.json") as config:
        tensors["lm_head.weight"], config["tie_word_embeddings"] = normal(64, 128), False
    assert "lm_head" not in decisions(model, set={"*": "fp8-token"})
    assert "lm_head" in decisions(model, "fp8-token", set={"lm_head": "fp8-token"})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"skip": ["down_proj"]}, r"matches no module.*\*down_proj\*"),
        ({"set": {"*.nothing": "nvfp4"}}, "matches no module"),
        ({"skip": ["*"]}, "Nothing in .* would be quantized"),
        ({"set": {"*.q_proj": "int8-row", "*.v_proj": "nvfp4"}}, "need one scheme"),
        ({"set": {"*embed_tokens": "int8-row"}}, "cannot be quantized: embedding"),
        ({"layout": "fp8"}, "does not fit"),
        ({"activations": "static"}, "no --calibration"),
        ({"target": "comfyui", "layout": "compressed-tensors"}, "--target comfyui is not met"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(model, options, cause):
    with pytest.raises(qconvert.InputError, match=cause):
        decisions(model, "nvfp4", **options)
