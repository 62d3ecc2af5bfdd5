import json
import shutil

import pytest
import torch
import transformers

import qconvert
from qconvert import InputError
from tests.checkpoints import TINY_LLAMA
from tools.tiny_models import save_tiny, tiny_config


def figures(source, scheme, **options):
    qconvert.quantize(source, scheme, output=(out := source.with_name(scheme)), layout="dense")
    return qconvert.verify(out, source, logits=True, **options)["summary"]["logits"]


def saved(folder, class_name, **settings):
    torch.manual_seed(0)
    config = tiny_config("bert", vocab_size=258, initializer_range=0.1, **settings)
    getattr(transformers, class_name)(config).save_pretrained(folder)
    for file in TINY_LLAMA.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


@pytest.mark.parametrize("kind", ["t5", "whisper", "BertForMaskedLM", "BertForSequenceClassification"])
def test_a_coarser_scheme_has_more_kl(tmp_path, kind):
    saved(tmp_path / "model", kind, num_labels=1) if "For" in kind else save_tiny(kind, tmp_path / "model")
    fine, coarse = (figures(tmp_path / "model", scheme) for scheme in ("int8-row", "mxfp4"))
    assert 0 <= fine["kl"] < coarse["kl"] and coarse["perplexity"] is None


def test_a_sentence_model_gets_the_cosine_of_its_embeddings(tmp_path):
    (text := tmp_path / "text.txt").write_text("One passage.\n\nAnd another, which is longer.\n")
    (saved(source := tmp_path / "model", "BertModel") / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    modules = [
        {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
        {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
    ]
    (source / "modules.json").write_text(json.dumps(modules))
    found, tokenizer = figures(source, "nvfp4", text=text), transformers.AutoTokenizer.from_pretrained(source)
    models = [transformers.BertModel.from_pretrained(each) for each in (source, tmp_path / "nvfp4")]
    inputs = [tokenizer(line, return_tensors="pt").input_ids for line in text.read_text().splitlines() if line]
    cosines = torch.cat(
        [torch.cosine_similarity(*(model(ids)[0][:, 0] for model in models)) for ids in inputs]
    ).detach()
    assert [1 - found["cosine"], 1 - found["min_cosine"]] == pytest.approx(
        [1 - cosines.mean().item(), 1 - cosines.min().item()], rel=0.01
    )
    with pytest.raises(InputError, match="gives embeddings"):
        qconvert.quantize(source, "nvfp4", max_kl=0.1)
