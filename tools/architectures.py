"""Quantizes real architectures with the defaults, loads each result in transformers, and holds it to its verdict.

python -m tools.architectures [--schemes all] [MODEL_TYPE | FOLDER]...
"""

import argparse
import contextlib
import json
import math
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

import qconvert
from qconvert.errors import InputError
from qconvert.schemes.scheme import SCHEMES
from tools.tiny_models import inputs_for, save_tiny

CORE = ("int8-row", "fp8-tensor", "fp8-token", "fp8-group128", "fp8-block128", "nvfp4")
FAMILIES = {
    "Dense": "llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 olmo2 cohere glm4 starcoder2 gpt_neox gptj opt"
    " bloom falcon gpt_bigcode gpt2",
    "Mixture of experts": "mixtral qwen2_moe qwen3_moe olmoe deepseek_v3 glm4_moe phimoe llama4_text gpt_oss"
    " granitemoe dbrx",
    "Multimodal": "llava paligemma gemma3 qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 mistral3 idefics3 llama4"
    " gemma4 internvl clip",
    "Encoder": "bert roberta distilbert albert deberta-v2 mpnet modernbert nomic_bert vit dinov2 wav2vec2",
    "Encoder-decoder": "t5 mt5 bart marian whisper switch_transformers",
    "State-space, hybrid": "mamba mamba2 falcon_mamba jamba bamba falcon_h1 qwen3_next lfm2 rwkv",
}
# The median token's error. Against our own dequantized copy, only rounded activations may add any to speak of.
FROM_TWIN, FROM_TWIN_WITH_ACTIVATIONS = 0.02, 0.15
FROM_ORIGINAL = {8: 0.3, 4: 0.6}  # by bits; unrelated logits are about 1.4 apart


@dataclass(frozen=True)
class Outcome:
    verdict: bool | None  # what we announced for transformers
    layout: str  # or "refused"
    share: float  # of the parameters of linear layers, those quantized
    problem: str  # what went wrong in transformers, if anything did
    error: float  # of the logits, from the original's; by way of the dense layout if it does not load
    limit: float

    @property
    def sound(self):
        return (not self.problem or not self.verdict) and self.error <= self.limit

    def __str__(self):
        if not self.sound:
            return f"**BROKEN** {self.error:.2f} {self.problem}"
        if not self.verdict:
            word = "refused" if self.layout == "refused" else "announced" if self.problem else "announced, yet loads"
            return f"{word} ({self.error:.3f})" if self.error else word
        return f"{self.error:.3f}" + ("" if self.layout == "compressed-tensors" else f" in `{self.layout}`")


def outputs(folder):
    """Logits or last hidden states, a row for each token. Raises if any tensor is missing or left over."""
    config = json.loads((folder / "config.json").read_text())
    model, info = getattr(transformers, config["architectures"][0]).from_pretrained(folder, output_loading_info=True)
    if astray := [*info["missing_keys"], *info["unexpected_keys"], *info["mismatched_keys"]]:
        astray = [name for name in astray if not str(name).endswith(("attn.bias", "position_ids"))]  # old buffers
        if astray:
            raise ValueError(f"{len(astray)} tensors are missing or left over, such as {min(astray)}")
    inputs = inputs_for(model)
    with torch.no_grad():
        if model.config.is_encoder_decoder and model.can_generate():  # which calls the encoder on its own
            model.generate(inputs[model.main_input_name], max_new_tokens=1)
        result = model(**inputs)
    values = next(result[key] for key in ("logits", "last_hidden_state", "image_embeds") if key in result)
    return values.float().flatten(end_dim=-2)


def distance(found, expected):
    """The median, since a token that a router sends elsewhere is far off in a sound model too."""
    found, expected = found - found.mean(-1, keepdim=True), expected - expected.mean(-1, keepdim=True)
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return errors.median().item() if errors.isfinite().all() else math.inf


def linear_parameters(source):
    """By transformers' own account: linear layers and stacks of experts, less the output head."""
    config = transformers.AutoConfig.from_pretrained(source)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    kinds, head = (torch.nn.Linear, transformers.Conv1D), model.get_output_embeddings()
    plain = sum(module.weight.numel() for module in model.modules() if isinstance(module, kinds) and module is not head)
    stacks = (module for module in model.modules() if type(module).__name__.endswith(("Experts", "ExpertGLU")))
    return plain + sum(part.numel() for module in stacks for part in module.parameters(recurse=False))


def try_scheme(source, original, scheme, work, **options):
    limit = FROM_ORIGINAL[SCHEMES[scheme].element.bits]
    options |= {"scheme": scheme, "device": "cpu"}
    try:
        record = qconvert.quantize(source, output=work / "quantized", **options)
    except InputError as refusal:
        try:
            qconvert.quantize(source, output=work / "dense", **options | {"layout": "dense"})
        except InputError:
            return Outcome(False, "refused", 0.0, str(refusal), 0.0, limit)
        return Outcome(False, "refused", 0.0, str(refusal), distance(outputs(work / "dense"), original), limit)
    verdict = next(entry["loads"] for entry in record["loads"] if entry["engine"] == "transformers")
    share = sum(math.prod(row["shape"]) for row in record["tensors"] if row["scheme"] != "dense") / linear_parameters(
        source
    )
    qconvert.dequantize(work / "quantized", output=work / "dense", device="cpu")
    found = twin = outputs(work / "dense")
    try:
        found = outputs(work / "quantized")
        config = (work / "quantized/config.json").read_text()
        rounds = '"dynamic": true' in config and '"dequantize": true' not in config
        apart = distance(found, twin)
        problem = (
            "" if apart <= (FROM_TWIN_WITH_ACTIVATIONS if rounds else FROM_TWIN) else f"logits are off by {apart:.2f}"
        )
    except Exception as error:
        problem = f"{type(error).__name__}: {error!s:.150}".replace("\n", " ")
    return Outcome(
        verdict, record["summary"]["layout"], share, problem, distance(twin if problem else found, original), limit
    )


def try_model(name, schemes, **options):
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(name) if "/" in name else save_tiny(name, Path(scratch) / "source")
        original = outputs(source)
        return [
            try_scheme(source, original, scheme, Path(tempfile.mkdtemp(dir=scratch)), **options) for scheme in schemes
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=" ".join(FAMILIES.values()).split())
    parser.add_argument("--schemes", default=",".join(CORE), help="separated by commas, or 'all'")
    arguments = parser.parse_args()
    schemes = list(SCHEMES) if arguments.schemes == "all" else arguments.schemes.split(",")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    print(f"| Model | Quantized | {' | '.join(schemes)} |\n|{'---|' * (len(schemes) + 2)}")
    sound = True
    for name in arguments.models:
        with tempfile.TemporaryFile("w") as noise, contextlib.redirect_stderr(noise):  # the loaders' progress bars
            outcomes = try_model(name, schemes)
        sound &= all(outcome.sound for outcome in outcomes)
        print(
            f"| {name} | {min(outcome.share for outcome in outcomes):.0%} | {' | '.join(map(str, outcomes))} |",
            flush=True,
        )
    return 0 if sound else 1


if __name__ == "__main__":
    sys.exit(main())
