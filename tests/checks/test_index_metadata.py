"""An index with no `metadata` object, which transformers cannot load."""

import pytest
from transformers.utils.hub import get_checkpoint_shard_files

import qconvert
from tests import checkpoints
from tests.checkpoints import INDEX, codes_of, editing_json


@pytest.mark.parametrize("entries", [{}, {"metadata": None}, {"metadata": []}])
def test_it_fails_verify_and_a_conversion_mends_it(tmp_path, entries):
    source = checkpoints.llama(tmp_path / "source")
    with editing_json(source / INDEX) as index:
        del index["metadata"]
        index.update(entries)
    with pytest.raises((KeyError, TypeError)):
        get_checkpoint_shard_files(str(source), str(source / INDEX))
    assert codes_of(qconvert.verify(source)) == {"index-metadata"}

    output = tmp_path / "output"
    record = qconvert.quantize(source, "fp8-token", output=output)
    assert [(finding["code"], finding["severity"]) for finding in record["findings"]] == [("index-metadata", "warning")]
    assert not qconvert.verify(output, source)["findings"]
    shard_files, _ = get_checkpoint_shard_files(str(output), str(output / INDEX))
    assert len(shard_files) == 2
