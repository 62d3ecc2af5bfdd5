import shutil

import pytest
import transformers

import qconvert
from tests.checkpoints import TINY_LLAMA, codes_of, editing_json
from tools.gate.mutations import LFS_POINTER

TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


@pytest.fixture
def source(tmp_path):
    with editing_json(shutil.copytree(TINY_LLAMA, tmp_path / "source") / "tokenizer_config.json") as config:
        config["chat_template"] = TEMPLATE
    return tmp_path / "source"


@pytest.fixture
def release(source, tmp_path):
    return shutil.copytree(source, tmp_path / "release")


def test_a_tokenizer_and_configs_that_were_saved_again_pass(source, release):
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(release)
    transformers.GenerationConfig.from_pretrained(source).save_pretrained(release)
    assert (release / "chat_template.jinja").exists() and qconvert.verify(release, source)["passed"]


def test_files_as_windows_saves_them_pass(source, release):
    for file in release.glob("*.json"):
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert qconvert.verify(release, source)["passed"]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
@pytest.mark.parametrize("fault", ["cut", "pointer", "empty", "link"])
def test_a_broken_file_fails_every_verb(source, tmp_path, cli, name, fault):
    content = {"cut": (source / name).read_text()[:-20], "pointer": LFS_POINTER, "empty": ""}.get(fault)
    (source / name).unlink()
    (source / name).symlink_to("gone") if content is None else (source / name).write_text(content)
    for arguments in ("verify", source), ("quantize", source, "-s", "fp8-token", "-o", tmp_path / "out"):
        status, _, err = cli(*arguments)
        assert status in (1, 2) and name in err.replace("\n", "")
    assert not (tmp_path / "out").exists()


def test_a_template_must_parse_and_be_the_sources(source, release):
    (release / "chat_template.jinja").write_text(TEMPLATE + "!")
    assert codes_of(qconvert.verify(release, source)) == {"side-file-differs"}
    assert qconvert.verify(release, source, waive="side-file-differs:chat_template.jinja")["passed"]
    (release / "chat_template.jinja").write_text(TEMPLATE[:-12])
    assert codes_of(qconvert.verify(release)) == {"broken-file"}


def test_remote_code_must_be_there_parse_and_do_the_same(source, release):
    for folder in source, release:
        with editing_json(folder / "config.json") as config:
            config |= {"model_type": "own", "auto_map": {"AutoModel": "modeling_own.Model"}}
        (folder / "modeling_own.py").write_text("from .layers import SIZE\n")
    (source / "layers.py").write_text("SIZE = 1\n")
    assert codes_of(qconvert.verify(release)) == {"missing-file"}
    for text, codes in (
        ("SIZE=1  # the same\n", set()),
        ("SIZE = 2", {"side-file-differs"}),
        ("SIZE =", {"broken-file"}),
    ):
        (release / "layers.py").write_text(text)
        assert codes_of(qconvert.verify(release, source)) == codes


def test_an_adapter_beside_full_weights_is_refused(source, tmp_path):
    (source / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    shutil.copy(min(source.glob("*.safetensors")), source / "adapter_model.safetensors")
    assert "adapter" in codes_of(qconvert.quantize(source, "fp8-token", output=tmp_path / "out"))
