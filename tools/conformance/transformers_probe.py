"""Loads checkpoints with transformers. It runs in any venv that has it."""

import contextlib
import json
import warnings
from pathlib import Path

import torch
import transformers

from qconvert.probe.loader import NotLoadedError
from tools.conformance.decoding import error_of
from tools.tiny_models import inputs_for

warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()


def _load(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    name = config["architectures"][0].replace("PhiMoE", "Phimoe")
    # Its MXFP4 kernels would come from the Hub.
    is_mxfp4 = config.get("quantization_config", {}).get("quant_method") == "mxfp4"
    settings = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_mxfp4 else {}
    model, found = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **settings)
    return model, {str(key) for kind in ("missing", "unexpected", "mismatched") for key in found[f"{kind}_keys"]}


def _run(model):
    """Whether its output is finite. The first call is also what decodes a compressed-tensors model."""
    inputs = inputs_for(model)
    with torch.no_grad():
        if model.config.is_encoder_decoder and model.can_generate():  # which calls the encoder on its own
            model.generate(inputs[model.main_input_name], max_new_tokens=1)
        return bool(next(filter(torch.is_tensor, model(**inputs).values())).isfinite().all())


def _weights(model):
    """By name. Experts that are held one by one are stacked, as the unquantized model holds them."""
    held = {name: parameter.data for name, parameter in model.named_parameters(remove_duplicate=False)}
    held |= {name: tensor.dequantize() for name, tensor in held.items() if hasattr(tensor, "qdata")}  # torchao's
    for name, module in model.named_modules():
        if name.endswith(".experts") and isinstance(module, torch.nn.ModuleList) and hasattr(module[0], "gate_proj"):
            pairs = (torch.cat((expert.gate_proj.weight, expert.up_proj.weight)).T for expert in module)
            held[f"{name}.gate_up_proj"] = torch.stack(list(pairs))
            held[f"{name}.down_proj"] = torch.stack([expert.down_proj.weight.T for expert in module])
    return held


class Control:
    """The unquantized source as transformers holds it."""

    def __init__(self, folder, ranks):
        model, self.astray = _load(folder)
        self.parameters, self.runs = _weights(model), False
        with contextlib.suppress(Exception):  # some models need inputs of their own; their weights are still checked
            self.runs = _run(model)

    def check(self, folder, limit, static):
        model, astray = _load(folder)
        if astray := astray - self.astray:
            raise NotLoadedError(f"{min(astray)} is missing or left over")
        with contextlib.nullcontext() if self.runs else contextlib.suppress(Exception):
            if not _run(model):
                raise NotLoadedError("its output is not finite")
        held = _weights(model)
        for name, expected in self.parameters.items():
            found = held.get(name)
            if found is None or found.shape != expected.shape:
                raise NotLoadedError(f"{name} is not decoded")
            is_same = found.dtype == expected.dtype and torch.equal(found, expected)
            if not (is_same or name in self.astray or error_of(*torch.atleast_2d(found, expected)) <= limit):
                raise NotLoadedError(f"{name} holds other values than the source's")
