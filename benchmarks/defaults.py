"""Each scheme's default activations and scale rule beside the alternatives, in KL divergence on a trained model.

    python -m benchmarks.defaults WORK HuggingFaceTB/SmolLM2-1.7B-Instruct

Weights come from `--layout dense`. Inputs are rounded here, as the compressed-tensors config of the same conversion
tells an engine to, so a mixture of experts that only vLLM loads is measured like any other model.
Each figure is kept in the work folder, so a run that is stopped carries on where it was.
"""

import argparse
import json
import shutil
from pathlib import Path

import torch
import transformers

import qconvert
from benchmarks.predictions import MultiplyingInFp32, downloaded, held_out_tokens, kl_divergence, log_probabilities
from qconvert.pipeline import read
from qconvert.plan.quantize.default_scale_rule import gains_from_search
from qconvert.plan.quantize.layout_choice import choose_layout
from qconvert.plan.recipe import make_recipe
from qconvert.plan.request import Request
from qconvert.schemes.scaling import ScaleRule
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES

AFFINE = tuple(f"int{bits}-group64-affine" for bits in (3, 4, 6, 8))
SEARCHED_IN_8_BITS = ("int8-row", "int8-group128", "fp8-token", "fp8-block128", "mxfp8")


class RoundingInputs(MultiplyingInFp32):
    """Rounds the inputs of every linear layer but the head and the routers, which stay unquantized."""

    def __init__(self, spec, config):
        super().__init__()
        self.spec = spec
        self.unquantized_heights = {config.vocab_size, getattr(config, "num_local_experts", None)}

    def inputs(self, x, weight):
        if len(weight) in self.unquantized_heights or not x.numel():
            return x
        width = {"tensor": x.numel(), "token": x.shape[-1], "group": self.spec.get("group_size")}
        groups = x.reshape(-1, width[self.spec["strategy"]])
        largest = 127 if self.spec["type"] == "int" else 448
        scales = (groups.abs().amax(-1, keepdim=True) / largest).clamp(min=1e-12)
        scaled = groups / scales
        rounded = scaled.round() if self.spec["type"] == "int" else scaled.to(torch.float8_e4m3fn).float()
        return (rounded * scales).reshape(x.shape)


def input_spec(source, scheme, activations):
    """The `input_activations` of the conversion's compressed-tensors config, or None if inputs are not rounded."""
    if scheme in MLX_SCHEMES:
        return None
    request = Request(make_recipe(scheme), ScaleRule(), "compressed-tensors", activations=activations)
    config = choose_layout(read(source, {})[0], request).described_config
    return config["quantization_config"]["config_groups"]["group_0"]["input_activations"]


def settings():
    """Each is a scheme, a scale rule and activations, where None stands for the default."""
    yield "int8-row", None, "dynamic"
    yield "fp8-token", None, "none"
    for name in (*SCHEMES, *AFFINE):
        yield name, None, None
        scheme = (SCHEMES | MLX_SCHEMES)[name]
        if gains_from_search(scheme):
            yield name, "max", None
        elif scheme.element.bits < 8 or name in SEARCHED_IN_8_BITS:
            yield name, "search", None


def measure(source, output, tokens, wanted, scheme, rule, activations):
    spec = input_spec(source, scheme, activations)
    record = qconvert.quantize(source, scheme, scale_rule=rule, layout="dense", output=output, overwrite=True)
    if not record["passed"]:
        raise SystemExit(f"{scheme} fails its own checks: {record['findings'][0]}")
    mode = spec and RoundingInputs(spec, transformers.AutoConfig.from_pretrained(source))
    kl = kl_divergence(wanted, log_probabilities(output, tokens, mode))
    inputs = f"{spec['type']}{spec['num_bits']} by {spec['strategy']}" if spec else "none"
    return {"rule": record["options"]["scale_rule"], "inputs": inputs, "kl": kl}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the figures, and for one output at a time")
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--tokens", type=int, default=512, help="a multiple of 256, up to 2,048")
    parser.add_argument("--only", nargs="+", metavar="SCHEME", help="measure these schemes alone")
    parser.add_argument("--no-alternatives", action="store_true", help="measure the defaults alone")
    arguments = parser.parse_args()
    source = downloaded(arguments.model)
    work = arguments.work / f"{Path(arguments.model).name}-{arguments.tokens}"
    work.mkdir(parents=True, exist_ok=True)
    tokens = held_out_tokens(source, arguments.tokens)
    wanted = log_probabilities(source, tokens)
    print("| Scheme | Scale rule | Inputs | Default | KL |\n|---|---|---|---|--:|")
    for scheme, rule, activations in settings():
        if arguments.only and scheme not in arguments.only:
            continue
        if arguments.no_alternatives and (rule or activations):
            continue
        kept = work / f"{scheme}.{rule}.{activations}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure(source, work / "output", tokens, wanted, scheme, rule, activations)))
        found = json.loads(kept.read_text())
        is_default = "no" if rule or activations else "yes"
        print(f"| {scheme} | {found['rule']} | {found['inputs']} | {is_default} | {found['kl']:.4f} |", flush=True)
    shutil.rmtree(work / "output", ignore_errors=True)


if __name__ == "__main__":
    main()
