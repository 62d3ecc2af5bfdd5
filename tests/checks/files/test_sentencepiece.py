"""A SentencePiece model that the library trained, whole and damaged."""

import io

import pytest
import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto

import qconvert
from tests import checkpoints
from tests.checkpoints import codes_of

SENTENCES = ["the quick brown fox jumps over the lazy dog", "pack my box with five dozen liquor jugs"]


@pytest.fixture(scope="module")
def trained():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_writer=model, model_type="bpe", vocab_size=40, minloglevel=2
    )
    return model.getvalue()


def release(folder, tokenizer):
    checkpoints.llama(folder)
    (folder / "tokenizer.model").write_bytes(tokenizer)
    return folder


def test_a_model_that_is_cut_short_or_garbled_fails(tmp_path, trained):
    folder = release(tmp_path / "release", trained)
    assert not qconvert.verify(folder)["findings"]
    between_pieces = ModelProto(pieces=ModelProto.FromString(trained).pieces[:20]).SerializeToString()
    assert trained.startswith(between_pieces)
    for damaged in (trained[:-1], between_pieces, trained.replace(b"<unk>", b"<\xffnk>", 1)):
        (folder / "tokenizer.model").write_bytes(damaged)
        assert codes_of(qconvert.verify(folder)) == {"broken-file"}


def test_exchanged_pieces_are_named(tmp_path, trained):
    model = ModelProto.FromString(trained)
    first, second = model.pieces[10:12]
    token = first.piece
    first.piece = second.piece
    second.piece = token
    changed = release(tmp_path / "changed", model.SerializeToString())
    (finding,) = qconvert.verify(changed, release(tmp_path / "source", trained))["findings"]
    assert finding["problem"] == f'the token "{token}" is 11, and in the source 10'
