"""Whether weights that no index lists are a part of the model, or the same model in another form.

Names, shapes and configs decide. Values are never read.
"""

import json
import math
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from qconvert.checkpoint.components import component_folders
from qconvert.checkpoint.contents import (
    SUFFIX,
    Checkpoint,
    folder_of,
    has_loader_name,
    is_weights,
    names_by_folder,
    read_document,
)
from qconvert.checkpoint.shard_index import read_shard, read_shards, whole_series
from qconvert.errors import InputError
from qconvert.io.header import Shard, Tensor
from qconvert.io.json_documents import Json
from qconvert.io.origin import Origin

# In the name of a file or folder: what a model has beside its main weights.
_PART = re.compile(
    r"tokenizer|codec|(?:en|de|vo)coder|projector|vision|visual|audio|speech|voice|speaker|embed|draft|eagle|medusa"
    r"|nextn|readout|classifier|talker|(?<![a-z])(?:mtp|vae|vit|spk|wav|heads?|linear|proj|pooler|score)(?![a-z])",
    re.IGNORECASE,
)
_OTHER_FORM_FILE = re.compile(r"consolidated|adapter_model|optimizer|.*lora(?![a-z])", re.IGNORECASE)
_OTHER_FORM_FOLDER = re.compile(
    r"(?:^|[-_./])(?:original|onnx|openvino|coreml|metal|mlx|gguf|tflite|(?:checkpoint|epoch|step|iter)[-_]?\d+)[-_./]",
    re.IGNORECASE,
)
_TRAINER_FILES = ("trainer_state.json", "optimizer.pt", "optimizer.bin")
_ADAPTER_TENSOR = re.compile(r"(?:^|[._])(?:lora|lokr|hada|ia3)[._]")
_DRAFT = re.compile(r"(?<![a-z])mtp|nextn")
_DRAFT_FILE = re.compile(rf"{_DRAFT.pattern}|draft|eagle|medusa", re.IGNORECASE)
_CODE_DTYPES = ("F8", "F4", "I8", "U8", "I32")  # how the dtypes of quantized weights begin
# The first word of a tensor's name, in the modules that hang beside a decoder.
_BRANCH = re.compile(r"vis(?:ion|ual)|audio|projector|^lm_head$")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
_SAME_SIZE_TOLERANCE = 0.02  # a file whose parameters are this near the model's count is a renamed copy of it

_Relation = Literal["shard", "attached", "stray"]


class Neighbours(NamedTuple):
    """The safetensors files beside a model that its index does not list, by what is done with them."""

    shards: list[Shard]  # converted with the model
    attached: list[str]  # copied as they are
    strays: list[str]  # left out, with a warning


def names_a_part(name: str) -> bool:
    """Returns whether a file's or folder's name is that of something beside the main weights, such as a draft model."""
    return bool(_PART.search(name)) and not _OTHER_FORM_FILE.match(name)


def is_other_form(folder: str, names: Collection[str]) -> bool:
    """Returns whether a subfolder with these files is an export of the model, or a trainer's state."""
    if _OTHER_FORM_FOLDER.search(folder):
        return True
    is_trainer_state = "checkpoint" in folder.lower() or any(name in names for name in _TRAINER_FILES)
    return is_trainer_state and not names_a_part(folder)


def count_parameters(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def sort_neighbours(origin: Origin, shards: Sequence[Shard], config: Json, files: Sequence[str]) -> Neighbours:
    """Decides what each of `files` is to the model that has these shards and this config."""
    if not files:
        return Neighbours([], [], [])
    model: dict[str, Tensor] = {}
    for shard in shards:
        model.update(shard.tensors)
    further_shards = []
    attached = []
    strays = []
    # The plainest name goes first, so that `mtp.safetensors` makes a stray of `mtp.fp16.safetensors`.
    for file in sorted(files, key=len):
        neighbour = _read_neighbour(origin, file, files)
        if neighbour is None:
            strays.append(file)
            continue
        relation = _relation_to_model(neighbour, model, config)
        if relation == "shard":
            further_shards.append(neighbour)
            model.update(neighbour.tensors)
        elif relation == "attached":
            attached.append(file)
        else:
            strays.append(file)
    further_shards.sort(key=lambda shard: shard.file)
    return Neighbours(further_shards, sorted(attached), sorted(strays))


def _read_neighbour(origin: Origin, file: str, files: Collection[str]) -> Shard | None:
    """Returns a file's header, or None if the file is damaged or is named as another form of the model.

    Damage, or a gap in the file's series, is an error only if its name says that the model needs it.
    """
    name = posixpath.basename(file)
    if _OTHER_FORM_FILE.match(name):
        return None
    if names_a_part(name):
        whole_series(origin, file, files)
        return read_shard(origin, file)
    try:
        return read_shard(origin, file)
    except InputError:
        return None


def _relation_to_model(shard: Shard, model: Mapping[str, Tensor], config: Json) -> _Relation:
    """Decides whether one file holds more of the model, something that is loaded by itself, or neither."""
    names = shard.tensors.keys()
    if not names or any(_ADAPTER_TENSOR.search(name) for name in names):
        return "stray"
    file = posixpath.basename(shard.file)
    is_draft_file = _DRAFT_FILE.search(file) is not None
    has_only_new_names = names.isdisjoint(model)

    modules = _modules(names)
    model_modules = _modules(model)
    if 2 * len(modules & model_modules) >= len(modules):
        # The same layers again, unless it only adds their biases or scales, or is a draft model that uses their names.
        if has_only_new_names and all(len(tensor.shape) < 2 for tensor in shard.tensors.values()):
            return "shard" if _are_parameters(shard, model) else "stray"
        return "attached" if is_draft_file and not modules <= model_modules else "stray"

    model_roots = {_first_word(name) for name in model}
    inside_model = {name for name in names if _first_word(name) in model_roots}
    past_last_layer = _past_last_layer(names, config)
    drafts = {name for name in names if _DRAFT.search(name)}
    if _DRAFT.search(file) or _config_has_draft(config):
        drafts |= past_last_layer & inside_model

    parameters = count_parameters(shard.tensors.values())
    is_renamed_copy = math.isclose(parameters, count_parameters(model.values()), rel_tol=_SAME_SIZE_TOLERANCE)
    # A renamed copy of the whole model has its draft layer too.
    if drafts and (is_draft_file or not is_renamed_copy or 2 * len(drafts) > len(names)):
        return "shard" if has_only_new_names else "attached"
    if is_renamed_copy or has_loader_name(file):  # the latter was left by an earlier save
        return "stray"

    is_asked_for = names_a_part(file) or json.dumps(file) in json.dumps(config)
    has_removed_layers = any(not _BRANCH.search(name) for name in past_last_layer)  # the config no longer has them
    fits_model = has_only_new_names and all(name in inside_model or _BRANCH.search(_first_word(name)) for name in names)
    if is_asked_for:
        return "shard" if fits_model else "attached"
    if fits_model and not has_removed_layers and _are_parameters(shard, model):
        return "shard"
    return "stray"


def _are_parameters(shard: Shard, model: Mapping[str, Tensor]) -> bool:
    """Returns whether at least half of a file's tensors could be parameters of the model.

    Calibration statistics go by the names of the model's layers too, and a dense model has no use for scales.
    """
    usual_endings = {"weight", "bias"} | {_last_word(name) for name in model}
    all_tensors = [*model.values(), *shard.tensors.values()]
    is_quantized = any(tensor.dtype.startswith(_CODE_DTYPES) for tensor in all_tensors)
    count = 0
    for name, tensor in shard.tensors.items():
        ending = _last_word(name)
        if ending in usual_endings or len(tensor.shape) > 2 or (is_quantized and "scale" in ending):
            count += 1
    return 2 * count >= len(shard.tensors)


def _config_has_draft(config: Json) -> bool:
    """Returns whether the config, or one directly inside it, turns a draft layer on."""
    settings = list(config.items())
    for value in config.values():
        if isinstance(value, dict):
            settings += value.items()
    return any(_DRAFT.search(key) for key, value in settings if value)


def _past_last_layer(names: Iterable[str], config: Json) -> set[str]:
    """Returns the tensors whose layer number is beyond the layers that the config has."""
    layer_count = _layer_count(config)
    beyond = set()
    for name in names:
        layer = _LAYER.search(name)
        if layer and int(layer[1]) >= layer_count:
            beyond.add(name)
    return beyond


def _layer_count(config: Json) -> float:
    """Returns the number of layers in the config, or infinity if it does not say."""
    for level in (config, config.get("text_config")):
        count = level.get("num_hidden_layers") if isinstance(level, dict) else None
        if isinstance(count, int):
            return count
    return math.inf


def _first_word(name: str) -> str:
    return name.partition(".")[0]


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _modules(names: Iterable[str]) -> set[str]:
    """Returns the modules that own these tensors. A tensor with no dot in its name stands for itself."""
    return {name.rpartition(".")[0] or name for name in names}


def duplicate_folders(checkpoint: Checkpoint) -> list[str]:
    """Returns the subfolders that hold the model itself again, as a backup or another precision does."""
    folders = names_by_folder(checkpoint.origin.files)
    in_use = {""} | component_folders(checkpoint.origin) | {folder_of(shard.file) for shard in checkpoint.shards}
    duplicates = []
    for folder, names in folders.items():
        if folder in in_use or not any(is_weights(name) for name in names):
            continue
        if names_a_part(folder) or is_other_form(folder, names):
            continue
        if _is_duplicate(checkpoint, folder, names):
            duplicates.append(folder)
    return duplicates


def _is_duplicate(checkpoint: Checkpoint, folder: str, names: Sequence[str]) -> bool:
    """Returns whether a subfolder has the sizes of one of the checkpoint's parts, and most of its modules."""
    try:
        config = read_document(checkpoint.origin, f"{folder}config.json")
    except InputError:  # it is reported as a submodel's
        return False
    similar_parts = [part for part in checkpoint.parts if config is None or _have_same_sizes(config, part.config)]
    if not similar_parts:
        return False
    files = [folder + name for name in names if name.endswith(SUFFIX)]
    if files:
        with suppress(InputError):
            modules: set[str] = set()
            for shard in read_shards(checkpoint.origin, files):
                modules |= _modules(shard.tensors)
            return any(_has_most_of(modules, _modules(part.tensors)) for part in similar_parts)
    # With no header to read, the config decides, or else the usual name of a model's weights.
    return config is not None or any(has_loader_name(name) for name in names)


def _has_most_of(modules: set[str], model_modules: set[str]) -> bool:
    return 2 * len(modules & model_modules) > len(model_modules)


def _have_same_sizes(first: Json, second: Json) -> bool:
    """Returns whether two configs are of one architecture, and agree on every integer but the ids of tokens."""
    shared_keys = first.keys() & second.keys()
    size_keys = [key for key in shared_keys if type(first[key]) is int and not key.endswith("_id")]
    return all(first.get(key) == second.get(key) for key in ("model_type", "_class_name", *size_keys))
