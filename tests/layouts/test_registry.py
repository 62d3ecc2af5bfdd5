"""Whatever a writer plans, the readers find again."""

import itertools

import pytest

from qconvert import InputError
from qconvert.layouts.common.reader_and_writer import Catalog, WriterOptions
from qconvert.layouts.reading import read_catalog
from qconvert.layouts.registry import WRITERS
from qconvert.models.model import Model
from qconvert.schemes.formats import BF16
from qconvert.schemes.scheme import SCHEMES
from tests.sweeps import sample

SHAPES = [(256, 384), (64, 128), (130, 576), (32, 32), (3, 7)]


def read_back(writer, weights):
    description = writer.describe(weights, [(weight.module, weight) for weight in weights], ["lm_head"])
    tensors = {tensor.name: tensor for weight in weights for tensor in weight.tensors}
    constants = {extra.tensor.name: extra.content for weight in weights for extra in weight.extras}
    quantization = description.quantization or {}
    metadata = {**description.metadata, **writer.metadata((weight.name, weight) for weight in weights)}
    catalog = Catalog(tensors, quantization, {}, metadata, description.documents.get, constants.get)
    return read_catalog(catalog).whole()


@sample(8)
@pytest.mark.parametrize("layout", [name for name, writer in WRITERS.items() if not writer.only_stacks])
@pytest.mark.parametrize("activations", [None, "none", "dynamic", "static"])
def test_every_scheme_and_every_pair_of_them_reads_back_equal(layout, activations):
    kind, count = WRITERS[layout], 0
    for schemes, shape in itertools.product(
        itertools.combinations_with_replacement(map(kind.stored, SCHEMES.values()), 2), SHAPES
    ):
        if kind.cannot_hold(schemes) or any(kind.cannot_shape(scheme, *shape) for scheme in schemes):
            continue
        if layout == "torchao" and any(scheme.block[1] == shape[1] for scheme in schemes):
            continue  # its header cannot tell one group from a whole row
        ragged = any(scheme.is_ragged(shape[1]) for scheme in schemes)
        writer = kind(WriterOptions(Model({}, {}), activations, ragged, experts=False))
        try:
            weights = [
                writer.weight(f"layers.{n}.o_proj", shape, scheme, scheme.scale_format or writer.scale_format(BF16))
                for n, scheme in enumerate(schemes)
            ]
        except InputError:
            assert layout == "modelopt"
            assert activations != "static"
            continue
        reading = read_back(writer, weights)
        assert (reading.layout, list(reading.weights.values())) == (layout, weights)
        assert not list(reading.reader.findings(weights))
        goes_by_tensors = layout in ("mlx", "torchao")
        assert goes_by_tensors or all(reading.reader.declares(weight.module) for weight in weights)
        assert not reading.reader.declares("lm_head")
        count += 1
    assert count > 10
