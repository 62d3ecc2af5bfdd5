"""The sweep for gradients, against autograd through a whole model of transformers'."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from qconvert.inference import sensitivity
from qconvert.inference.layered_model import build_layered_model
from qconvert.pipeline import read
from tests.inference import models


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "granitemoe"])
def test_the_gradients_are_those_of_the_whole_model(tmp_path, model_type):
    folder = models.save(models.build(model_type).float(), tmp_path / "model")
    ids = models.token_ids(24).view(2, 12)
    (source,) = read(folder, {})
    model = build_layered_model(source, torch.device("cpu"), trust_remote_code=False)
    uses = []
    sensitivity.sweep_gradients(model, [ids], tmp_path, 5, lambda _layer, _batch, matrices: uses.extend(matrices))
    assert sensitivity.has_gradients(tmp_path, range(len(model.layers)))
    assert not list(tmp_path.glob("*.inputs"))

    whole = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    logits = whole(ids).logits.flatten(0, 1)
    logits.backward(sensitivity.fisher_sample(logits.detach(), torch.Generator().manual_seed(5)))
    in_layers = {name for name, parameter in whole.named_parameters() if parameter.ndim > 1 and ".0." in name}
    assert in_layers <= {key.parameter for key, _, _ in uses}
    for key, inputs, gradients in uses:
        expected = whole.get_parameter(key.parameter).grad
        expected = expected if key.expert is None else expected[key.expert]
        found = inputs.T @ gradients if model_type == "gpt2" else gradients.T @ inputs
        assert (found - expected).norm() < 1e-3 * expected.norm()


def test_the_samples_have_the_fisher_information_as_their_covariance():
    logits = torch.tensor([2.0, 0.0, -1.0, 1.0])
    samples = sensitivity.fisher_sample(logits.repeat(20000, 1), torch.Generator().manual_seed(0))
    p = logits.softmax(0)
    assert torch.allclose(samples.T @ samples / len(samples), p.diag() - p.outer(p), atol=0.005)
