"""Varies what the releases of one architecture vary in their configs, and holds mlx-lm's logits to transformers'.

    python -m tools.conformance.mlx_variations [--only MODEL_TYPE]...

It covers the architectures of `qconvert/layouts/mlx/names.tsv`, so run `tools.conformance.others mlx` first.
"""

import argparse
import copy
import json
import tempfile
import warnings
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from qconvert.engines.mlx.rules import UNVARIED, VARIATIONS
from qconvert.layouts.mlx import config_keys as mlx_config
from qconvert.layouts.mlx.config_keys import PARTIAL_ROPE, ROPE, SCALING, TIES, TRAINED_LENGTH, text_level
from qconvert.layouts.mlx.names import mlx_model
from qconvert.models.layer_table import rows_of
from qconvert.models.model import Model
from tools.conformance import mlx_probe, others
from tools.conformance.sources import Source

# The text is longer than the trained length, since LongRoPE changes its factors only there.
TOKENS = np.random.default_rng(0).integers(3, 100, (1, 24))
LENGTH = 16
FACTOR = 8.0
LIMIT = 0.02  # of the output error, for the model as it is: the libraries differ in small ways, such as in GELU's form
NOISE = 2e-5  # FP32's share of that error. A variation may add little more, since some change a small model little
OTHER_LOGITS = "it runs, and gives other logits than transformers"
YARN = {"rope_type": "yarn", "factor": FACTOR, TRAINED_LENGTH: 256}  # long enough for its ramp to have a slope
SCALINGS = (
    {"rope_type": "linear", "factor": FACTOR},
    {"rope_type": "dynamic", "factor": FACTOR},
    {"rope_type": "llama3", "factor": FACTOR, TRAINED_LENGTH: LENGTH, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "longrope", TRAINED_LENGTH: LENGTH},
    YARN,
    YARN | {"attention_factor": 1.6},
    YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    YARN | {"truncate": False},
)
# By model type: settings that its releases have, and that only its own code reads.
OWN_SCALINGS = {
    "hunyuan_v1_dense": [{"rope_type": "dynamic", "factor": 1.0, "alpha": 1000.0}],
    "phimoe": [{"rope_type": "longrope", TRAINED_LENGTH: LENGTH, "short_mscale": 1.25, "long_mscale": 1.25}],
}
# Which way round a square stack of experts lies is for each library to guess, and no release has one.
NOT_SQUARE = {"Qwen3VLMoeForConditionalGeneration": {"text_config": {"moe_intermediate_size": 64}}}

# Sharing a cache changes which tensors there are, so these are models of their own.
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
SHARING_SOURCES = (
    Source("Gemma4ForCausalLM+shared", SHARING),
    Source("Gemma4ForConditionalGeneration+shared", {"text_config": SHARING}),
)


def _with_rope(config, settings, frequencies):
    """A copy of the config in which full attention has these RoPE settings, as transformers 5 would save them."""
    config = copy.deepcopy(config)
    level = text_level(config)
    level.pop(SCALING, None)
    rope = level[ROPE].get("full_attention", level[ROPE])
    length = settings.get(TRAINED_LENGTH, LENGTH)
    if "rope_type" in settings:
        for key in ("type", "mscale", "mscale_all_dim", "attention_factor"):
            rope.pop(key, None)
        # Dynamic scaling starts only past the model's whole length.
        level["max_position_embeddings"] = LENGTH if settings["rope_type"] == "dynamic" else int(length * FACTOR)
    rope |= settings
    if TRAINED_LENGTH in level:
        level[TRAINED_LENGTH] = length
    if settings.get("rope_type") == "longrope":
        rope["short_factor"] = [1.0] * frequencies
        rope["long_factor"] = np.linspace(2, FACTOR, frequencies).tolist()
    return config


def _with_other_tying(config, tensors):
    """The config and tensors of the same model with its head tied if it was not, and the other way round."""
    model = Model(config, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
    config = copy.deepcopy(config)
    config[TIES] = text_level(config)[TIES] = not model.is_tied
    if not model.is_tied:
        return config, {
            name: t for name, t in tensors.items() if not name.endswith(("lm_head.weight", "embed_out.weight"))
        }
    embedding = next(name for name in model.embeddings if "vision" not in name and "per_layer" not in name)
    prefix = "language_model." if embedding.startswith("language_model.") else ""
    return config, tensors | {f"{prefix}lm_head.weight": tensors[embedding].flip(0)}


class Trial:
    """One model folder, whose config is rewritten for each variation."""

    def __init__(self, model_class, folder):
        self.model_class = model_class
        self.folder = folder
        self.frequencies = 1
        self.error = None  # in the last run that gave logits
        self.limit = LIMIT

    def _save(self, config):
        (self.folder / "config.json").write_text(json.dumps(config))

    def _in_transformers(self):
        model, loading = self.model_class.from_pretrained(self.folder, dtype=torch.float32, output_loading_info=True)
        if loading["missing_keys"]:
            raise ValueError(f"transformers misses {min(loading['missing_keys'])}")
        tables = [each for name, each in model.named_buffers() if name.endswith("inv_freq") and "vis" not in name]
        self.frequencies = max(map(len, tables), default=1)
        with torch.no_grad():
            return model(input_ids=torch.tensor(TOKENS), use_cache=False).logits.flatten(0, 1).numpy()

    def problem(self, config):
        """What goes wrong in mlx-lm under the config that our outputs get, or "". None if transformers refuses it."""
        self._save(config)
        try:
            wanted = self._in_transformers()
        except Exception:
            return None
        self._save(config | mlx_config.additions(Model(config, {})))
        try:
            found = mlx_probe.logits_of(self.folder, mx.array(TOKENS))
        except Exception as error:
            return " ".join(f"{type(error).__name__}: {error}".split())[:60].rstrip(". ")
        self.error = mlx_probe.output_error(wanted, found)
        return "" if self.error <= self.limit else OTHER_LOGITS


def with_live_routers(folder):
    """Fills routers that start as zeros, whose ties the libraries break differently. Returns the folder's tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for tensor in tensors.values():
        if tensor.ndim == 2 and tensor.is_floating_point() and not tensor.any():
            tensor.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def outcomes_for(source, folder):
    """Each variation's problem or "", by its name in `mlx_config.variations`. The model is built in the folder.

    If the two libraries already differ on the model as it is, that is all, since a variation then shows nothing.
    """
    others.save_for_mlx(replace(source, changes=source.changes | NOT_SQUARE.get(source.name, {})), folder)
    config = json.loads((folder / "config.json").read_text())
    tensors = with_live_routers(folder)
    trial = Trial(getattr(transformers, source.model_class), folder)
    if (problem := trial.problem(config)) != "":
        return {UNVARIED: problem or "transformers refuses it"}
    trial.limit = 2 * trial.error + NOISE
    frequencies = trial.frequencies
    usual = mlx_config.variations(Model(config, {}))
    # Its own kind of RoPE is tried again below, since its factor may be too small to show anything.
    found = {name: "" for name in usual if "RoPE" not in name}

    def vary(changed):
        untried = [name for name in mlx_config.variations(Model(changed, {})) if name not in found]
        if untried and (problem := trial.problem(changed)) is not None:
            found.update(dict.fromkeys(untried, problem))

    has_rope = isinstance(text_level(config).get(ROPE), dict)
    if has_rope:
        for settings in (*SCALINGS, *OWN_SCALINGS.get(config["model_type"], ())):
            vary(_with_rope(config, settings, frequencies))
    for name in usual:
        found.setdefault(name, "")
    if has_rope:
        vary(_with_rope(config, {PARTIAL_ROPE: 0.5}, frequencies))
    retied, tensors = _with_other_tying(config, tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    vary(retied)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", help="a model type; the others keep their rows")
    only = parser.parse_args().only
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    rows = {name: json.loads(row) for name, row in rows_of(VARIATIONS).items() if only and name not in only}
    for source in (*others.sources_of("mlx").values(), *SHARING_SOURCES):
        model_class = getattr(transformers, source.model_class)
        name = model_class.config_class.model_type
        if not mlx_model(name) or not model_class.can_generate() or (only and name not in only):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            found = outcomes_for(source, Path(scratch) / "source")
        row = rows.setdefault(name, {})
        for variation, problem in found.items():
            row[variation] = row.get(variation) or problem
        print(source.name, "".join("n" if problem else "y" for problem in found.values()), flush=True)
    lines = [f"{name}\t{json.dumps(row, separators=(',', ':'), sort_keys=True)}" for name, row in sorted(rows.items())]
    heading = f"# Written by `make engines` with mlx-lm {version('mlx-lm')} and transformers {version('transformers')}."
    VARIATIONS.write_text("\n".join([heading, *lines]) + "\n")


if __name__ == "__main__":
    main()
