import json
import shutil
import stat

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA, codes_of, contents, editing_json

LEFTOVERS = ["checkpoint-5/trainer_state.json", "optimizer.pt", "rng_state_0.pth", "runs/May1/events.out.tfevents.1"]
LEFTOVERS += ["scheduler.pt", "trainer_state.json", "training_args.bin"]
PRIVATE = """
    hf_token.txt id_rsa secrets.env .env license_key.txt train.jsonl train.log nohup.out train.py run.sh notes.md
    all_results.json training_config.json ds_config.json config.yaml README_internal.md tokenizer.json.bak loss.png
    train_embeddings.pt requirements.txt data/config.json data/vocab.json data/README.md data/embeddings.safetensors
    logs/today.txt images/1.png src/modeling_old.py backup/tokenizer.json tokens.txt calibration.json embeddings.npy
    train_vocab.txt data_parser.py preprocessing_data.py license_plates.png notice_to_staff.docx templates/email.jinja
""".split()  # noqa: SIM905
USED = """
    LICENSE LICENSE.txt NOTICE USE_POLICY.md MODEL_LICENSE.pdf LICENSES/Apache-2.0.txt README_zh.md CITATION.cff
    spiece.model sentencepiece.bpe.model tokenizer.model.v3 tekken.json qwen.tiktoken source.spm bpe.codes
    prophetnet.tokenizer emoji.json normalizer.json entity_vocab.json vocab-src.json added_tokens.json
    special_tokens_map.json chat_template.jinja additional_chat_templates/tools.jinja SYSTEM_PROMPT.txt
    preprocessor_config.json video_preprocessor_config.json qformer_tokenizer/tokenizer.json params.json
    sentence_bert_config.json config_sentence_transformers.json modeling_x.py image_processing_x.py handler.py
    custom_generate/generate.py speaker_embeddings.npy
""".split()  # noqa: SIM905


def put(folder, files):
    for file, text in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text)


def new_files(record):
    return set(record["output_files"]) - {"qconvert-report.json", *(path.name for path in TINY_LLAMA.iterdir())}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(TINY_LLAMA, tmp_path / "run")


def test_a_trainers_files_are_left_out_and_listed(run):
    put(run, dict.fromkeys(LEFTOVERS, "{}"))
    record = qconvert.convert(run)
    assert record["left_out"] == LEFTOVERS and not new_files(record)
    assert "training: checkpoint-5/, runs/, optimizer.pt" in record["notes"][0]
    assert qconvert.verify(record["run"]["output"], run)["passed"]


def test_private_files_stay_behind_and_are_named_only_to_the_user(run, tmp_path, cli):
    put(run, dict.fromkeys(PRIVATE, "confidential"))
    record = qconvert.quantize(run, "fp8-token", output=tmp_path / "out")
    assert record["left_out"] == sorted(PRIVATE) and not new_files(record)
    release = b"".join(contents(tmp_path / "out").values())
    assert b"confidential" not in release and b"hf_token" not in release
    summary = cli("convert", run, "--dry-run")[1]
    assert all(name in summary for name in ("hf_token.txt", "id_rsa", "secrets.env", "data/", "--include"))
    assert qconvert.verify(tmp_path / "out", run)["passed"]
    assert qconvert.verify(TINY_LLAMA, run)["passed"]


def test_what_loaders_and_readers_use_travels(run):
    put(run, dict.fromkeys(USED, "{}"))
    record = qconvert.convert(run)
    assert new_files(record) == set(USED) and not record["left_out"]


def test_code_travels_with_what_it_imports_and_opens(run):
    code = """
import os, secrets, helpers
from . import rope
from .layers.attention import Attention
def load(folder, name):
    from .eval_utils import score
    open(os.path.join(folder, "assets", "mel.npz")), open(f"{folder}/voices/{name}.wav"), open("stats.pt")
    return open("hf_token.txt"), open("train.jsonl"), {"images": name + ".png"}
"""
    needed = ["helpers.py", "rope.py", "layers/__init__.py", "shared.py", "eval_utils.py", "assets/mel.npz"]
    needed += ["voices/a.wav", "stats.pt", "requirements.txt", "pieces.dat"]
    others = ["secrets.py", "unused.py", "layers/old.py", "assets/x.npz", "hf_token.txt", "train.jsonl", "images/1.png"]
    put(run, dict.fromkeys([*needed, *others, "rows.csv"], ""))
    put(run, {"net.py": code, "layers/attention.py": "from ..shared import x"})
    with editing_json(run / "config.json") as config:
        config |= {"auto_map": {"AutoModel": "net.Net"}, "table": "pieces.dat", "train_file": "rows.csv"}
    record = qconvert.convert(run)
    assert new_files(record) == {*needed, "net.py", "layers/attention.py"}
    assert qconvert.verify(record["run"]["output"], run)["passed"]


def test_a_card_brings_its_pictures_and_pages(run):
    card = """---\nthumbnail: logo.svg\n---
![a](./figures/a%20b.png?raw=true "Title") <img alt="" src='figures/c d.jpg'> [more](docs/usage.md#top)
[rows](train.jsonl) ![e][e] ![outside](../x.png)

[e]: figures/e.webp
"""
    shown = ["logo.svg", "figures/a b.png", "figures/c d.jpg", "figures/e.webp", "docs/f.gif"]
    put(run, dict.fromkeys([*shown, "figures/draft.png", "train.jsonl"], "x"))
    put(run, {"README.md": card, "docs/usage.md": "![](f.gif)"})
    record = qconvert.convert(run)
    assert new_files(record) == {*shown, "README.md", "docs/usage.md"}
    assert (run.with_name("run-converted") / "README.md").read_text() == card


def test_a_submodel_travels_without_what_lies_beside_it(run):
    put(run, {"codec/config.json": "{}", "codec/secrets.env": "x", "dump/x.txt": "x"})
    for file in ("codec/model.safetensors", "dump/layer3.safetensors"):
        save_file({"w": torch.ones(2, 2)}, run / file)
    assert new_files(qconvert.convert(run)) == {"codec/config.json", "codec/model.safetensors"}


@pytest.mark.parametrize("target", ["run/.env", "secrets.env", ".ssh/config", "train.jsonl"])
def test_a_link_gives_a_private_file_no_better_name(run, tmp_path, target):
    put(tmp_path, {target: "confidential", "terms.txt": "terms"})
    (run / "NOTICE").symlink_to(tmp_path / target)
    (run / "LICENSE").symlink_to(tmp_path / "terms.txt")
    record = qconvert.convert(run)
    assert new_files(record) == {"LICENSE"} and "NOTICE" in record["left_out"]


def test_a_copy_is_no_more_readable_than_its_source(run, tmp_path):
    (run / "tokenizer.json").chmod(0o600)
    (run / "generation_config.json").chmod(0o444)
    qconvert.convert(run, output=tmp_path / "out")
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "out").iterdir()}
    assert modes["tokenizer.json"] == 0o600 and modes["generation_config.json"] == modes["config.json"] & 0o644


@pytest.mark.parametrize(
    ("glob", "count"), [("notes", 2), ("notes/", 2), ("*.png", 1), ("deep", 1), ("./notes/*.txt", 1)]
)
def test_include_copies_more_and_exclude_wins(run, tmp_path, glob, count):
    put(run, dict.fromkeys(["notes/plan.txt", "notes/deep/loss.png", "notes/.env"], "x"))
    assert len(new_files(qconvert.convert(run, include=glob, output=tmp_path / "a"))) == count
    assert len(new_files(qconvert.convert(run, include="*", exclude=glob, output=tmp_path / "b"))) == 2 - count


def test_include_takes_a_hidden_file_only_by_name_and_no_stale_weights(run):
    put(run, {".gitattributes": "x", ".env": "x"})
    save_file({"other": torch.ones(1)}, run / "consolidated.safetensors")
    assert new_files(qconvert.convert(run, include=["*", ".gitattributes"])) == {".gitattributes"}
    with pytest.raises(InputError, match="loaders would take"):
        qconvert.convert(run, include="consolidated*")


def test_what_a_loader_needs_is_missed_and_a_glob_must_match(run):
    assert codes_of(qconvert.convert(run, exclude=["tokenizer.json"])) == {"missing-file"}
    for flag in ("exclude", "include"):
        with pytest.raises(InputError, match="matches no side file"):
            qconvert.convert(run, **{flag: ["*.safetensors"]})


def test_configs_lose_their_local_paths_and_still_match_the_source(run, tmp_path):
    snapshot = "/home/ann/.cache/huggingface/hub/models--org--clip/snapshots/0123abc"
    labels = {"0": "/m/09x0r", "1": "/data/center"}
    token = "hf_" + "aB3" * 11 + "x"
    with editing_json(run / "config.json") as config:
        config |= {"_name_or_path": "/home/ann/runs/x", "cache_dir": "/srv/ann/cache", "id2label": labels}
        config |= {"mm_vision_tower": snapshot, "extra": {"_name_or_path": "C:\\Users\\ann\\x", "stop": "/think"}}
    with editing_json(run / "tokenizer_config.json") as config:
        config |= {"name_or_path": "../ann/x", "tokenizer_file": "/home/ann/tokenizer.json", "use_auth_token": token}
    with editing_json(run / "generation_config.json") as config:
        config["assistant"] = "/mnt/ann/draft"
    put(run, {"preprocessor_config.json": '{"_name_or_path": "/home/ann/x"}', "README_zh.md": "见 /home/ann/x。"})
    assert qconvert.quantize(run, "fp8-token", output=tmp_path / "out")["passed"]
    documents = {
        file: text for file, text in contents(tmp_path / "out").items() if file.endswith(("config.json", "md"))
    }
    assert [file for file, text in documents.items() if b"ann/" in text or b"ann\\" in text or b"hf_a" in text] == []
    config = json.loads(documents["config.json"])
    assert (config["mm_vision_tower"], config["id2label"], config["extra"]["stop"]) == ("org/clip", labels, "/think")
    assert qconvert.verify(tmp_path / "out", run)["passed"]


def test_a_local_path_that_loaders_follow_is_neither_cut_nor_published_unasked(run, tmp_path):
    with editing_json(run / "config.json") as config:
        config["mm_vision_tower"] = "/data/clip"
    assert codes_of(qconvert.convert(run, output=tmp_path / "out")) == {"local-path"}
    assert qconvert.convert(run, output=tmp_path / "out", waive="local-path")["passed"]
    assert json.loads((tmp_path / "out/config.json").read_text())["mm_vision_tower"] == "/data/clip"


def test_a_shards_header_loses_its_local_paths(tmp_path):
    source = tmp_path / "one.safetensors"
    save_file({"w": torch.ones(2, 2)}, source, {"resumed_from": "/srv/ann/run/last.bin", "license": "mit"})
    qconvert.convert(source, dtype="bfloat16", output=tmp_path / "out.safetensors")
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert (file.metadata()["resumed_from"], file.metadata()["license"]) == ("last.bin", "mit")
