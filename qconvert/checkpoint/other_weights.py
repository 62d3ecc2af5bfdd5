"""Telling the weights that a model needs beside its own from those that are the same model in another form."""

import posixpath
import re
from collections.abc import Collection

from qconvert.checkpoint.contents import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.checkpoint.unindexed_files import count_parameters, is_other_form, names_a_part

TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
USUAL_NAME = re.compile(r"model|training_args|optimizer")  # what every library calls its own form of one model
_BYTES_A_PARAMETER = 2  # the least that a pickle of the whole model takes


def needed_weights(checkpoint: Checkpoint, folder: str, names: Collection[str]) -> list[str]:
    """Returns those of a folder's files that are weights, and neither the model's own nor another form of them."""
    weights = [name for name in names if is_weights(name)]
    if not folder or any(folder == part.root for part in checkpoint.parts):
        return _needed_beside_model(checkpoint, folder, weights)
    if folder.startswith(tuple(checkpoint.duplicates)) or is_other_form(folder, names):
        return []
    return _needed_in_subfolder(checkpoint, folder, names, weights)


def _needed_beside_model(checkpoint: Checkpoint, folder: str, weights: list[str]) -> list[str]:
    """Returns the attached files, and the pickles that are named as a part and have no safetensors twin."""
    attached: set[str] = set()
    for part in checkpoint.parts:
        attached.update(part.attached)
    safetensors_stems = {name.removesuffix(SUFFIX) for name in weights}
    parts = [name for name in _pickles(weights) if names_a_part(name)]
    parts = [name for name in parts if posixpath.splitext(name)[0] not in safetensors_stems]
    if parts:  # the whole model may be pickled under a name such as `small-vision.pt`
        model_size = _BYTES_A_PARAMETER * count_parameters(checkpoint.tensors.values())
        parts = [name for name in parts if checkpoint.origin.files.get(folder + name, model_size) < model_size]
    return [name for name in weights if folder + name in attached or name in parts]


def _needed_in_subfolder(checkpoint: Checkpoint, folder: str, names: Collection[str], weights: list[str]) -> list[str]:
    """Returns a submodel's weights in their best form, safetensors or else a pickle, and any further parts."""
    is_part = names_a_part(folder)
    is_pipeline = bool(checkpoint.root)
    safetensors = [name for name in weights if SUFFIX in name]
    if not is_part:
        safetensors = [name for name in safetensors if not name.startswith("consolidated")]
    pickles = _pickles(weights)

    further_parts = [name for name in pickles if names_a_part(name)]
    if is_part and not is_pipeline:  # it may hold several models, each in a form of its own
        best_form = safetensors or pickles or weights
        stems = {_stem(name) for name in best_form}
        further_parts += [name for name in weights if _stem(name) not in stems and not USUAL_NAME.search(name)]

    if safetensors or any(folder_of(shard.file) == folder for shard in checkpoint.shards):
        return safetensors + further_parts
    if is_part and pickles:
        return pickles + further_parts
    if is_part and not is_pipeline:  # pipelines keep mere exports in folders such as vae_decoder/
        return weights + further_parts
    if "config.json" in names or "adapter_config.json" in names:
        return pickles
    return further_parts


def _pickles(weights: list[str]) -> list[str]:
    """Returns the weights that torch saved, and their indexes."""
    pickles = [name for name in weights if name.partition(".index.")[0].endswith(TORCH_SUFFIXES)]
    return [name for name in pickles if not name.startswith(("openvino", "training_args"))]


def _stem(name: str) -> str:
    return name.partition(".")[0]
