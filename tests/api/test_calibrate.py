import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import qconvert
from qconvert import InputError
from qconvert.inference import architecture
from qconvert.inputs.calibration_file import KEY, MAXIMA, SQUARES
from tests import checkpoints
from tests.checkpoints import DOWN, GATE, UP, K, Q, V
from tests.inference import models
from tests.sweeps import sample


def inputs_to(folder, module, ids):
    """By a plain hook on the model as transformers loads it."""
    model, seen = AutoModelForCausalLM.from_pretrained(folder), []
    model.get_submodule(module).register_forward_pre_hook(lambda _, args: seen.append(args))
    with torch.no_grad():
        model(ids)
    return model, seen[0]


def test_it_records_each_columns_mean_square_and_each_sequences_maximum(llama, stats):
    _, (x,) = inputs_to(llama, DOWN, models.token_ids(128).view(2, 64))
    found = load_file(stats)
    assert len(found) == 2 * (2 * 7 + 1) + 2 * 2
    torch.testing.assert_close(found[DOWN + SQUARES], x.float().square().mean((0, 1)), rtol=0.03, atol=0)
    torch.testing.assert_close(found[DOWN + MAXIMA], x.float().abs().amax((1, 2)), rtol=0.03, atol=0)


def test_sampled_text_follows_the_seed_and_leaves_the_callers_generator_alone(llama, tmp_path, capfd):
    state, steps = torch.get_rng_state(), []
    paths = [tmp_path / f"{number}.safetensors" for number in range(3)]
    for path, seed in zip(paths, (0, 1, 0), strict=True):
        record = qconvert.calibrate(llama, path, tokens=20, seed=seed, progress=lambda *step: steps.append(step))
    assert paths[0].read_bytes() == paths[2].read_bytes()
    assert not load_file(paths[0])[DOWN + SQUARES].equal(load_file(paths[1])[DOWN + SQUARES])
    assert state.equal(torch.get_rng_state())
    assert (record["passed"], record["summary"], steps[-1]) == (True, {"modules": 15, "tokens": 20}, (40, 40))
    assert capfd.readouterr().out == ""


def test_a_model_larger_than_memory_is_read_for_each_token_and_gives_the_same_file(tmp_path, monkeypatch):
    source = models.save(models.build("mixtral"), tmp_path / "model")
    qconvert.calibrate(source, tmp_path / "whole.safetensors", tokens=16)
    monkeypatch.setattr("qconvert.inference.sampling.RESIDENT_BYTES", 0)
    qconvert.calibrate(source, tmp_path / "reread.safetensors", tokens=16)
    assert (tmp_path / "whole.safetensors").read_bytes() == (tmp_path / "reread.safetensors").read_bytes()
    monkeypatch.setattr("qconvert.inference.sampling.REREAD_BYTES", 0)
    record = qconvert.calibrate(checkpoints.TINY_LLAMA, tmp_path / "built-in.safetensors", tokens=16)
    assert any("Python's language reference" in note for note in record["notes"])


@sample(3)
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "llama4_text", "gpt_oss", "gpt_neox", "granitemoe"])
def test_statistics_go_by_the_names_that_quantize_writes(model_type, tmp_path):
    source, stats = models.save(models.build(model_type), tmp_path / "model"), tmp_path / "stats.safetensors"
    assert qconvert.calibrate(source, stats, tokens=16)["findings"] == []
    for layout in ("compressed-tensors", "dense"):
        record = qconvert.quantize(source, "nvfp4", scale_rule="search", calibration=stats, layout=layout, dry_run=True)
        assert (
            f"The search weighed columns by the calibration in {record['summary']['schemes']['nvfp4']} layers."
            in record["notes"]
        )


def test_an_expert_has_its_own_tokens_and_an_idle_one_has_sound_values(tmp_path):
    source = models.save(models.build("mixtral", num_local_experts=8, num_experts_per_tok=1), tmp_path / "model")
    ids = torch.tensor([5, 6, 7, 8] * 16)
    record = qconvert.calibrate(source, tmp_path / "s.safetensors", text=models.write_text(tmp_path / "text", ids))
    _, (x, routes, _) = inputs_to(source, "model.layers.0.mlp.experts", ids[None])
    found, squares, counts = (
        load_file(tmp_path / "s.safetensors"),
        x.float().square(),
        routes[:, 0].bincount(minlength=8),
    )
    assert counts.min() == 0
    assert any("No token was routed" in note for note in record["notes"])
    for expert, count in enumerate(counts):
        name = f"model.layers.0.block_sparse_moe.experts.{expert}"
        wanted = (squares[routes[:, 0] == expert].sum(0) + 8 * squares.mean(0)) / (count + 8)
        torch.testing.assert_close(found[f"{name}.w3{SQUARES}"], wanted, rtol=0.05, atol=1e-3)
        assert found[f"{name}.w1{MAXIMA}"].item() == pytest.approx(x.abs().max().item(), rel=0.02)
        assert found[f"{name}.w2{SQUARES}"].min() > 0 < found[f"{name}.w2{MAXIMA}"].min()


@pytest.mark.parametrize(("scheme", "most"), [("fp8-tensor", 0.01), ("int8-row", 0.01), ("nvfp4", 0.1)])
def test_static_activations_run_in_transformers_and_fused_layers_share_a_scale(
    scheme, most, llama, stats, text, tmp_path
):
    qconvert.quantize(llama, scheme, calibration=stats, activations="static", transform="none", output=tmp_path / "out")
    record = qconvert.verify(tmp_path / "out", llama, logits=True, text=text, max_kl=most)
    assert record["findings"] == []
    written, suffix = checkpoints.load(tmp_path / "out"), ".input_global_scale" if scheme == "nvfp4" else ".input_scale"
    assert written[Q + suffix] == written[K + suffix] == written[V + suffix] != written[UP + suffix]
    assert written[GATE + suffix] == written[UP + suffix]
    amax = load_file(stats)[DOWN + MAXIMA].max().item()
    wanted = {"fp8-tensor": amax / 448, "int8-row": amax / 127, "nvfp4": 2688 / amax}[scheme]
    assert written[DOWN + suffix].item() == pytest.approx(wanted, rel=2**-8)


def test_margin_leaves_headroom_above_the_recorded_maximum(llama, stats, tmp_path):
    for margin in (0, 2):
        qconvert.quantize(
            llama, "fp8-tensor", calibration=stats, activations="static", margin=margin, output=tmp_path / str(margin)
        )
    tight, roomy = (checkpoints.load(tmp_path / name)[f"{DOWN}.input_scale"] for name in "02")
    assert roomy == 4 * tight


def test_text_saved_with_a_byte_order_mark_and_crlf_gives_the_same_file(llama, text, stats, tmp_path):
    (tmp_path / text.name).write_bytes(b"\xef\xbb\xbf" + text.read_bytes() + b"\r\n")
    qconvert.calibrate(llama, tmp_path / "stats.safetensors", text=tmp_path / text.name)
    assert (tmp_path / "stats.safetensors").read_bytes() == stats.read_bytes()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "cannot be read"), (b" \n", "empty"), (b"\xff\xfe5", "UTF-8"), (b"5", "too few tokens")],
)
def test_unusable_text_is_refused(content, cause, llama, tmp_path):
    if content:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        qconvert.calibrate(llama, tmp_path / "stats.safetensors", text=tmp_path / "text")


def test_nothing_but_an_earlier_calibration_is_ever_replaced(llama, stats, tmp_path):
    earlier, weights = shutil.copy(stats, tmp_path), shutil.copy(llama / "model.safetensors", tmp_path)
    for output, overwrite, cause in (
        (llama / "model.safetensors", True, "never written to"),
        (llama / "stats.safetensors", False, "never written to"),
        (weights, True, "not a calibration file"),
        (earlier, False, "--overwrite"),
        (tmp_path / "stats.json", False, "ends in .safetensors"),
    ):
        with pytest.raises(InputError, match=cause):
            qconvert.calibrate(llama, output, overwrite=overwrite)
    assert qconvert.calibrate(llama, earlier, tokens=16, overwrite=True)["passed"]


def test_a_failed_write_leaves_the_earlier_file_whole(llama, stats, text, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    earlier = shutil.copy(stats, tmp_path)
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(qconvert.ResourceError, match="No space"):
        qconvert.calibrate(llama, earlier, text=text, tokens=16, overwrite=True)
    assert checkpoints.contents(tmp_path) == {stats.name: stats.read_bytes()}
    assert len(list(tmp_path.iterdir())) == 1


def test_without_the_extra_the_error_names_it(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(architecture, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"qconvert\[eval\]"):
        qconvert.calibrate(llama, tmp_path / "stats.safetensors")
    with pytest.raises(InputError, match=r"qconvert\[eval\]"):
        qconvert.verify(llama, llama, logits=True)


@pytest.mark.parametrize(
    ("tensors", "version", "cause"),
    [
        ({DOWN + SQUARES: torch.ones(96)}, 2, "version 2"),
        ({DOWN + SQUARES: torch.full((96,), torch.nan)}, 1, "finite"),
        ({DOWN + SQUARES: -torch.ones(96)}, 1, "negative"),
        ({DOWN + SQUARES: torch.ones(97)}, 1, "another model"),
        ({"other" + SQUARES: torch.ones(96)}, 1, "none of this model's layers"),
        ({DOWN + SQUARES: torch.ones(96), DOWN + MAXIMA: torch.ones(1)}, 1, "has no inputs of"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tensors, version, cause, llama, tmp_path):
    save_file(tensors, tmp_path / "s.safetensors", {KEY: f'{{"version": {version}}}'})
    with pytest.raises(InputError, match=cause):
        qconvert.quantize(
            llama, "fp8-tensor", calibration=tmp_path / "s.safetensors", activations="static", dry_run=True
        )


def test_a_calibration_that_nothing_uses_is_pointed_out(llama, stats):
    record = qconvert.quantize(llama, "fp8-token", calibration=stats, dry_run=True)
    assert any("no effect" in note for note in record["notes"])
