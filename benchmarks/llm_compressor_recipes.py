"""Quantizes a model with one of llm-compressor's recipes, from given tokens, on one thread.

    peer-venv/bin/python -P benchmarks/llm_compressor_recipes.py MODEL_FOLDER RECIPE TOKENS.json OUTPUT

It runs in a Python that has llm-compressor, and imports nothing of qconvert. TOKENS.json is a list of lists of token
ids. OUTPUT becomes a compressed-tensors checkpoint. OUTPUT.json gets the processor seconds of `oneshot`, without
loading or saving, and the process's peak memory in bytes by the time that `oneshot` returned.
"""

import argparse
import json
import re
import time
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer


@dataclass(frozen=True)
class Recipe:
    """GPTQ to one of llm-compressor's preset schemes, and what comes before it. All else has its default."""

    scheme: str
    smoothing_strength: float | None = None  # SmoothQuant's exponent; None leaves SmoothQuant out
    weight_observer: str | None = None  # what chooses the weights' scales; None takes each block's largest value


# llm-compressor's search for NVFP4 scales, with each column weighted by the mean square of its inputs.
IMATRIX = "nvfp4_expanded_imatrix"

# There is none with AWQ, since that of llm-compressor 0.15 fails without an accelerator: it asks for pinned memory.
RECIPES = {
    "w8a8-smoothquant-gptq": Recipe("W8A8", smoothing_strength=0.8),
    "nvfp4-gptq": Recipe("NVFP4"),
    "nvfp4-smoothquant-gptq": Recipe("NVFP4", smoothing_strength=0.5),
    "nvfp4-imatrix-gptq": Recipe("NVFP4", weight_observer=IMATRIX),
    "nvfp4a16-gptq": Recipe("NVFP4A16"),
    "nvfp4a16-imatrix-gptq": Recipe("NVFP4A16", weight_observer=IMATRIX),
}

IGNORED_LAYERS = ["lm_head", "re:.*router$"]

# For architectures that llm-compressor has no mappings for: the layers that read a norm, and then that norm.
# Its default mappings would leave out the router, which would then choose other experts.
SMOOTHQUANT_MAPPINGS = {
    "granitemoe": [
        (["re:.*q_proj$", "re:.*k_proj$", "re:.*v_proj$"], "re:.*input_layernorm$"),
        (["re:.*router$", "re:.*gate_proj$", "re:.*up_proj$"], "re:.*post_attention_layernorm$"),
    ],
}


def modifiers_for(recipe: Recipe, model_type: str) -> list:
    """Returns the recipe as llm-compressor's modifiers, in the order in which they run."""
    modifiers = []
    if recipe.smoothing_strength is not None:
        mappings = SMOOTHQUANT_MAPPINGS.get(model_type)
        modifiers.append(SmoothQuantModifier(smoothing_strength=recipe.smoothing_strength, mappings=mappings))

    scheme = preset_name_to_scheme(recipe.scheme, ["Linear"])
    if recipe.weight_observer is not None:
        scheme.weights.observer = recipe.weight_observer
    modifiers.append(GPTQModifier(config_groups={"group_0": scheme}, ignore=IGNORED_LAYERS))
    return modifiers


def load_model(folder: Path) -> torch.nn.Module:
    """Loads a model with a linear layer for each expert's weight, and in FP32, since most CPUs are slow at BF16."""
    with load_quantizable_moe():
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def restore_dtype(source: Path, output: Path) -> None:
    """Gives the output's config the source's dtype, so that it is served in that and not in FP32."""
    path = output / "config.json"
    config = json.loads(path.read_text())
    config["dtype"] = str(AutoConfig.from_pretrained(source).dtype).removeprefix("torch.")
    path.write_text(json.dumps(config, indent=2) + "\n")


def peak_memory() -> int:
    """Returns this process's peak resident memory in bytes. `getrusage` would count its parent's peak too."""
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument(
        "--routed-tokens-only",
        action="store_true",
        help="fit each expert to the tokens that are routed to it, where llm-compressor's default gives it them all",
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    torch.manual_seed(0)  # `oneshot` shuffles the sequences

    recipe = RECIPES[arguments.recipe]
    all_experts = not arguments.routed_tokens_only
    sequences = json.loads(arguments.tokens.read_text())
    masks = [[1] * len(sequence) for sequence in sequences]
    dataset = Dataset.from_dict({"input_ids": sequences, "attention_mask": masks})
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = load_model(arguments.model)

    started = time.process_time()
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=dataset,
        recipe=modifiers_for(recipe, model.config.model_type),
        num_calibration_samples=len(sequences),
        moe_calibrate_all_experts=all_experts,
    )
    figures = {
        "seconds": time.process_time() - started,
        "peak": peak_memory(),
        "tokens": sum(len(sequence) for sequence in sequences),
        "recipe": asdict(recipe),
        "moe_calibrate_all_experts": all_experts,
        "llmcompressor": version("llmcompressor"),
    }

    model.save_pretrained(arguments.output, save_compressed=True)
    tokenizer.save_pretrained(arguments.output)
    restore_dtype(arguments.model, arguments.output)
    # It is written last, so that it marks a finished run.
    Path(f"{arguments.output}.json").write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
