"""`--method gptq` on tiny models of transformers' own classes."""

import json
import shutil

import jsonschema
import peft
import pytest
import torch
from transformers import AutoTokenizer

import qconvert
from qconvert.inference import sampling
from qconvert.inference.layered_model import LayeredModel
from qconvert.methods.gptq import decoder_layer, layer_pass
from qconvert.methods.gptq.replay import Replay
from tests import adapters
from tests.checkpoints import DOWN, TINY_LLAMA, UP, codes_of, editing, editing_json, load, shard_bytes
from tests.inference import models
from tests.report.test_reports import SCHEMA
from tests.sweeps import sample, some
from tools.tiny_models import save_tiny


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    return models.write_text(tmp_path_factory.mktemp("long") / "text.txt", models.token_ids(1024))


@pytest.fixture
def run(llama, long_text, tmp_path):
    def quantize(scheme="nvfp4", source=llama, name="out", **options):
        options = {"method": "gptq", "transform": "none", "text": long_text, "output": tmp_path / name} | options
        return qconvert.quantize(source, scheme, **options)

    return quantize


def headers(folder):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in load(folder).items()}


def assert_better(record):
    method = record["summary"]["method"]
    assert record["passed"] and method["output_error"] < method["rtn_output_error"], record["findings"]


def test_one_command_beats_the_search(tmp_path, cli):
    flags = "-s", "nvfp4", "--method", "gptq", "--tokens", "1024"
    status, out, _ = cli("quantize", TINY_LLAMA, *flags, "-o", tmp_path / "gptq")
    assert status == 0 and "GPTQ on 1,024 tokens" in out
    record = json.loads((tmp_path / "gptq/qconvert-report.json").read_text())
    jsonschema.validate(record, SCHEMA)
    assert all(row["output_error"] < row["rtn_output_error"] for row in record["tensors"] if row["quantized"])
    qconvert.quantize(TINY_LLAMA, "nvfp4", scale_rule="search", output=tmp_path / "search")
    ours, search = (qconvert.verify(tmp_path / name, TINY_LLAMA, logits=True) for name in ("gptq", "search"))
    assert ours["passed"] and ours["summary"]["logits"]["kl"] < 0.9 * search["summary"]["logits"]["kl"]


FORMS = [
    *((name, None) for name in ("int8-row", "fp8-tensor", "fp8-token", "mxfp4", "mxfp8", "int4-group32-asym")),
    *(("nvfp4", "modelopt"), ("nvfp4", "dense"), ("fp8-block128", "fp8"), ("fp8-group128", None)),
]


@pytest.mark.parametrize(("scheme", "layout"), some(FORMS, 3, "forms"))
def test_the_file_has_the_form_of_any_other(run, long_text, tmp_path, scheme, layout):
    source = models.save(models.build("llama", hidden_size=128, intermediate_size=256, head_dim=64), tmp_path / "m")
    assert_better(run(scheme, source, layout=layout))
    qconvert.quantize(source, scheme, layout=layout, output=tmp_path / "plain")
    assert headers(tmp_path / "out") == headers(tmp_path / "plain")
    assert qconvert.verify(tmp_path / "out", source)["passed"]


def test_skip_set_and_budget_apply(run):
    record = run(skip=["*o_proj"], set={"*down_proj": "fp8-token"})
    schemes = {row["name"].split(".")[-2]: row["scheme"] for row in record["tensors"] if row.get("output_error")}
    assert "o_proj" not in schemes and (schemes["down_proj"], schemes["up_proj"]) == ("fp8-token", "nvfp4")
    assert_better(record := run(name="budget", budget=6))
    assert len({row["scheme"] for row in record["tensors"] if row.get("output_error")}) == 2


@pytest.mark.parametrize("scheme", ["fp8-tensor", "nvfp4"])
def test_static_activations_come_from_the_same_pass(run, llama, long_text, tmp_path, scheme):
    assert_better(run(scheme, activations="static"))
    qconvert.calibrate(llama, stats := tmp_path / "stats.safetensors", text=long_text)
    qconvert.quantize(llama, scheme, activations="static", calibration=stats, output=tmp_path / "plain")
    ours, theirs = ({k: v.float() for k, v in load(tmp_path / n).items() if ".input_" in k} for n in ("out", "plain"))
    assert ours.keys() == theirs.keys() and any("scale" in name for name in ours)
    for name in ours:  # the search moves a scale by two octaves at most, and here no outlier calls for clipping
        reach = theirs[name] / ours[name] if name.endswith("global_scale") else ours[name] / theirs[name]
        assert 0.65 < reach.min() <= reach.max() < 4 * 1.35


@pytest.mark.parametrize(
    "model_type",
    [
        *some(["gpt_neox", "phi3", "gemma3_text", "opt"], 1, 0),
        *some(["mixtral", "qwen3_moe", "deepseek_v3", "llama4_text"], 1, 0),
    ],
)
def test_architectures(run, tmp_path, model_type):
    source = models.save(models.build(model_type), tmp_path / "source")
    assert_better(record := run(source=source))
    assert record["summary"]["method"]["weights"] >= 0.9 * sum(row["quantized"] for row in record["tensors"])
    assert qconvert.verify(tmp_path / "out", source)["passed"]


@sample(1)
@pytest.mark.parametrize("model_type", ["llava", "gemma3"])
def test_the_text_side_of_a_multimodal_model(run, tmp_path, model_type):
    record = run(source=save_tiny(model_type, tmp_path / "source"), text=None, tokens=256)
    measured = [row["name"] for row in record["tensors"] if row.get("output_error")]
    assert record["passed"] and measured and not any("vision" in name for name in measured)


def test_an_expert_that_no_token_reaches_gets_the_search(run, tmp_path):
    source = models.save(models.build("qwen3_moe", num_experts=16), tmp_path / "source")
    (text := tmp_path / "few.txt").write_text("7 " * 16)
    record = run(source=source, text=text, tokens=16, activations="static")
    assert record["passed"] and record["summary"]["method"]["searched"] > 0
    qconvert.quantize(source, "nvfp4", scale_rule="search", output=tmp_path / "search")
    ours, search = load(tmp_path / "out"), load(tmp_path / "search")
    same = [name for name in search if name.endswith("packed") and torch.equal(ours[name], search[name])]
    assert len(same) >= record["summary"]["method"]["searched"]


def test_a_seed_gives_the_same_bytes_and_another_seed_others(run, tmp_path):
    for name, seed in ("first", 3), ("again", 3), ("other", 4):
        run(name=name, text=None, tokens=256, seed=seed)
    assert shard_bytes(tmp_path / "first") == shard_bytes(tmp_path / "again") != shard_bytes(tmp_path / "other")


def test_replaying_changes_no_byte(run, tmp_path, monkeypatch):
    run(name="replayed")
    monkeypatch.setattr(Replay, "run", lambda self, call, *_, **__: call.run(self.layer))
    run()
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "replayed")


@pytest.fixture
def run_until_killed(run, monkeypatch):
    """The run finishes one layer."""

    def killed(model, number, *others):
        if number == 1:
            raise KeyboardInterrupt
        return decoder_layer.compensate_layer(model, number, *others)

    def start(**options):
        with monkeypatch.context() as patched:
            patched.setattr(layer_pass, "compensate_layer", killed)
            with pytest.raises(KeyboardInterrupt):
                run(**options)

    return start


def test_it_resumes_at_the_last_finished_layer(run, run_until_killed, tmp_path):
    run(name="whole")
    run_until_killed()
    assert run()["run"]["resumed_layers"] == 1
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "whole")


def edit_config(source):
    with editing_json(source / "config.json") as config:
        config["rms_norm_eps"] = 0.01


def edit_tokenizer(source):
    with editing_json(source / "tokenizer.json") as tokenizer:
        tokenizer["model"]["vocab"] |= {"1": 2, "2": 1}


def edit_chat_template(source):
    (source / "chat_template.jinja").write_text("2 {{ messages[0].content }}")


@pytest.mark.parametrize("edit", [edit_config, edit_tokenizer, edit_chat_template])
def test_it_starts_again_if_what_shapes_the_codes_was_edited(run, run_until_killed, llama, tmp_path, edit):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "chat_template.jinja").write_text("1 {{ messages[0].content }}")
    text = tmp_path / "chat.json"
    text.write_text(json.dumps([{"instruction": " ".join(map(str, range(3, 103)))}]))
    options = {"scheme": "int8-row", "source": source, "text": text}
    run_until_killed(**options)
    edit(source)
    assert run(**options)["run"]["resumed_layers"] == 0


def test_an_adapter_is_run_with_its_own_vocabulary_and_chat_template(run, tmp_path):
    base = models.save(models.build("llama").float(), tmp_path / "base")  # so that a stored merge is not rounded
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["<turn>"])
    tokenizer.chat_template = "<turn> {{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path / "adapter")
    model = adapters.load(base)
    model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)
    lora = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    text = tmp_path / "chat.json"
    text.write_text(json.dumps([{"instruction": " ".join(map(str, range(3, 103)))}]))

    record = run("int8-row", base, adapter=tmp_path / "adapter", text=text)
    assert record["passed"] and record["summary"]["method"]["tokens"] == 101
    qconvert.convert(base, adapter=tmp_path / "adapter", output=tmp_path / "merged")
    run("int8-row", source=tmp_path / "merged", text=text, name="after")
    together = load(tmp_path / "out")
    assert all(torch.equal(together[name], tensor) for name, tensor in load(tmp_path / "after").items())


def test_too_few_tokens_are_refused_with_their_count(run, tmp_path):
    with pytest.raises(qconvert.InputError, match="too few tokens to calibrate on: 8, and it takes at least 64"):
        run(text=models.write_text(tmp_path / "short.txt", models.token_ids(8)))
    assert not (tmp_path / "out").exists()


def test_the_output_has_the_sources_tokenizer_and_the_screen_only_our_words(llama, text, tmp_path, cli):
    source = shutil.copytree(llama, tmp_path / "source")
    with editing_json(source / "config.json") as config:
        config["eos_token_id"] = 999  # transformers logs that it is past the vocabulary
    flags = "-s", "int8-row", "--method", "gptq", "--text", text, "--max-kl", "1", "--quiet"
    assert cli("quantize", source, *flags, "-o", tmp_path / "out") == (0, "", "")
    for file in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "out" / file).read_bytes() == (llama / file).read_bytes()
    assert json.loads((tmp_path / "out/tokenizer.json").read_text())["truncation"] is None


def test_one_layer_is_held_at_a_time_even_while_sampling(run, tmp_path, monkeypatch):
    run(name="resident", text=None, tokens=32)
    held, require = [], LayeredModel.require

    def counting(model, module):
        held.append(sum(not hasattr(next(layer.parameters()), "released") for layer in model.layers))
        require(model, module)

    monkeypatch.setattr(LayeredModel, "require", counting)
    monkeypatch.setattr(sampling, "RESIDENT_BYTES", 0)
    run(text=None, tokens=32)
    assert max(held) == 1 and shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "resident")
    monkeypatch.setattr(sampling, "REREAD_BYTES", 0)
    with pytest.raises(qconvert.InputError, match="Give --text"):
        run(name="large", text=None)


@pytest.mark.parametrize("keep_digests", [True, False])
def test_damage_is_caught(run, llama, tmp_path, keep_digests):
    run("int4-group32")
    with editing(tmp_path / "out", keep_digests):
        pass
    assert qconvert.verify(tmp_path / "out", llama)["passed"]
    for number, (name, factor) in enumerate([("weight_scale", 1.12), ("weight_scale", 0.88), ("weight_packed", 0)]):
        with editing(broken := shutil.copytree(tmp_path / "out", tmp_path / str(number)), keep_digests) as tensors:
            tensors[f"{UP}.{name}"][: None if factor else 5] *= factor
        assert codes_of(qconvert.verify(broken, llama)) & {"scale-bias", "channel-error", "max-error", "digest"}


def test_json_lines_of_text_and_of_messages(run, llama, tmp_path):
    words = " ".join(map(str, models.token_ids(100).tolist()))
    lines = [{"text": words}, {"messages": [{"role": "user", "content": words}]}]
    (text := tmp_path / "chat.jsonl").write_text("\ufeff" + "".join(json.dumps(line) + "\r\n" for line in lines))
    with pytest.raises(qconvert.InputError, match=r"line 2 of .* no chat template"):
        run(text=text)
    source = shutil.copytree(llama, tmp_path / "chat")
    (source / "chat_template.jinja").write_text("{% for m in messages %}1 {{ m.content }}{% endfor %}")
    assert run(source=source, text=text)["summary"]["method"]["tokens"] == 201


@pytest.mark.parametrize(
    ("content", "words"), [("{", "line 1 .* not valid JSON"), ('{"title": "a"}', "only 'title'"), ("\n", "is empty")]
)
def test_a_bad_line_is_named(run, tmp_path, content, words):
    (text := tmp_path / "bad.jsonl").write_text(content)
    with pytest.raises(qconvert.InputError, match=words):
        run(text=text)


@sample(3)
@pytest.mark.parametrize(
    "tensor", [f"{DOWN}.weight", "model.embed_tokens.weight", "model.layers.1.input_layernorm.weight"]
)
@pytest.mark.parametrize("sampled", [False, True])
def test_a_nan_gives_a_named_error(run, llama, tmp_path, tensor, sampled):
    with editing(source := shutil.copytree(llama, tmp_path / "nan")) as tensors:
        tensors[tensor][..., 3] = torch.nan
    with pytest.raises(qconvert.InputError, match=r"model\.(layers|embed).* (finite|NaN)"):
        run(source=source, **({"text": None, "tokens": 64} if sampled else {}))
    assert not (tmp_path / "out").exists()


@sample(1)
@pytest.mark.parametrize("model_type", ["t5", "bert", "vit"])
def test_what_is_no_decoder_is_refused(run, tmp_path, model_type):
    with pytest.raises(qconvert.InputError, match="not a decoder-only"):
        run(source=save_tiny(model_type, tmp_path / "source"), text=None, tokens=64)


def test_other_refusals(run, llama, tmp_path):
    with pytest.raises(qconvert.InputError, match="need --method gptq"):
        run(method="rtn")
    with pytest.raises(qconvert.InputError, match="Name a folder"):
        run(source=min(TINY_LLAMA.glob("*.safetensors")), name="shard.safetensors", text=None, tokens=16)
    with editing_json((source := shutil.copytree(llama, tmp_path / "new")) / "config.json") as config:
        config |= {"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"]}
    with pytest.raises(qconvert.InputError, match="unheard_of"):
        run(source=source)
    assert run(dry_run=True)["passed"] and not (tmp_path / "out").exists()
