"""Whether weights that no index lists are a part of the model, or the same model in another form.

Names, shapes and configs decide. Values are never read.
"""

import json
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Literal

from qconvert.checkpoint.components import component_folders
from qconvert.checkpoint.contents import SUFFIX, Checkpoint, folder_of, has_loader_name, is_weights, read_document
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
_OTHER_FILE = re.compile(r"consolidated|adapter_model|optimizer|.*lora(?![a-z])", re.IGNORECASE)
_OTHER_FOLDER = re.compile(
    r"(?:^|[-_./])(?:original|onnx|openvino|coreml|metal|mlx|gguf|tflite|(?:checkpoint|epoch|step|iter)[-_]?\d+)[-_./]",
    re.IGNORECASE,
)
_TRAINER_FILES = ("trainer_state.json", "optimizer.pt", "optimizer.bin")
_ADAPTER_TENSOR = re.compile(r"(?:^|[._])(?:lora|lokr|hada|ia3)[._]")
_DRAFT = re.compile(r"(?<![a-z])mtp|nextn")
_DRAFT_FILE = re.compile(rf"{_DRAFT.pattern}|draft|eagle|medusa", re.IGNORECASE)
_CODES = ("F8", "F4", "I8", "U8", "I32")
# The first word of a tensor's name, in the modules that hang beside a decoder.
_BRANCH = re.compile(r"vis(?:ion|ual)|audio|projector|^lm_head$")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")

# shard: converted with the model. attached: copied as it is. stray: left out, with a warning.
Kind = Literal["shard", "attached", "stray"]


def names_a_part(name: str) -> bool:
    return bool(_PART.search(name)) and not _OTHER_FILE.match(name)


def is_other_form(folder: str, names: Collection[str]) -> bool:
    """Whether a subfolder with these files is an export, or a trainer's state."""
    is_saved = "checkpoint" in folder.lower() or any(name in names for name in _TRAINER_FILES)
    return bool(_OTHER_FOLDER.search(folder)) or (is_saved and not names_a_part(folder))


def sort_neighbours(
    origin: Origin, shards: Sequence[Shard], config: Json, files: Sequence[str]
) -> tuple[list[Shard], list[str], list[str]]:
    """Of the safetensors files beside a model: its further shards, those attached to it, and the strays."""
    found, attached, strays = list[Shard](), list[str](), list[str]()
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()} if files else {}
    # The plainest name goes first, so that `mtp.safetensors` makes a stray of `mtp.fp16.safetensors`.
    for file in sorted(files, key=len):
        shard = _neighbour(origin, file, files)
        kind = _kind(shard, tensors, config) if shard else "stray"
        if shard and kind == "shard":
            found.append(shard)
            tensors |= shard.tensors
        else:
            (attached if kind == "attached" else strays).append(file)
    return sorted(found, key=lambda shard: shard.file), sorted(attached), sorted(strays)


def _neighbour(origin: Origin, file: str, files: Collection[str]) -> Shard | None:
    """A damaged file, or a gap in its series, is an error only if its name says that the model needs it."""
    name = posixpath.basename(file)
    if _OTHER_FILE.match(name):
        return None
    if names_a_part(name):
        whole_series(origin, file, files)
    try:
        return read_shard(origin, file)
    except InputError:
        if names_a_part(name):
            raise
        return None


def _kind(shard: Shard, model: dict[str, Tensor], config: Json) -> Kind:
    file, names = posixpath.basename(shard.file), shard.tensors.keys()
    if not names or any(map(_ADAPTER_TENSOR.search, names)):
        return "stray"
    is_new, modules, own = names.isdisjoint(model), _modules(names), _modules(model)
    size, whole = parameters(shard.tensors.values()), parameters(model.values())
    is_renamed, is_draft_file = math.isclose(size, whole, rel_tol=0.02), bool(_DRAFT_FILE.search(file))
    if 2 * len(modules & own) >= len(modules):
        # The same layers again, unless it only adds their biases or scales, or is a draft model that uses their names.
        if is_new and all(len(tensor.shape) < 2 for tensor in shard.tensors.values()):
            return "shard" if _are_parameters(shard, model) else "stray"
        return "attached" if is_draft_file and not modules <= own else "stray"
    levels = [config, *(level for level in config.values() if isinstance(level, dict))]
    count = _layer_count(config)
    beyond = {name for name in names if (layer := _LAYER.search(name)) and int(layer[1]) >= count}
    has_draft = _DRAFT.search(file) or any(_DRAFT.search(key) and level[key] for level in levels for key in level)
    roots = {name.partition(".")[0] for name in model}
    inside = {name for name in names if name.partition(".")[0] in roots}
    drafts = {name for name in names if _DRAFT.search(name)} | (beyond & inside if has_draft else set())
    # A renamed copy of the whole model has its draft layer too.
    if drafts and (is_draft_file or not is_renamed or 2 * len(drafts) > len(names)):
        return "shard" if is_new else "attached"
    if is_renamed or has_loader_name(file):  # the latter was left by an earlier save
        return "stray"
    is_wanted = names_a_part(file) or json.dumps(file) in json.dumps(config)
    is_cut_off = any(not _BRANCH.search(name) for name in beyond)  # layers that the config no longer has
    fits = is_new and all(name in inside or _BRANCH.search(name.partition(".")[0]) for name in names)
    if fits and (is_wanted or (not is_cut_off and _are_parameters(shard, model))):
        return "shard"
    return "attached" if is_wanted else "stray"


def _are_parameters(shard: Shard, model: dict[str, Tensor]) -> bool:
    """Calibration statistics go by the names of the model's layers too, and a dense model has no use for scales."""
    endings = {"weight", "bias", *(name.rpartition(".")[2] for name in model)}
    has_codes = any(tensor.dtype.startswith(_CODES) for tensor in (*model.values(), *shard.tensors.values()))
    count = sum(
        (last := name.rpartition(".")[2]) in endings or len(tensor.shape) > 2 or (has_codes and "scale" in last)
        for name, tensor in shard.tensors.items()
    )
    return 2 * count >= len(shard.tensors)


def _layer_count(config: Json) -> float:
    counts = (
        level.get("num_hidden_layers") for level in (config, config.get("text_config")) if isinstance(level, dict)
    )
    return next((count for count in counts if isinstance(count, int)), math.inf)


def _modules(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[0] or name for name in names}


def parameters(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


def duplicate_folders(checkpoint: Checkpoint) -> list[str]:
    """Subfolders that hold the model itself again, as a backup or another precision does."""
    origin, folders = checkpoint.origin, defaultdict[str, list[str]](list)
    for file in origin.files:
        folders[folder_of(file)].append(posixpath.basename(file))
    taken = {"", *component_folders(origin), *(folder_of(shard.file) for shard in checkpoint.shards)}
    return [
        folder
        for folder, names in folders.items()
        if folder not in taken and any(map(is_weights, names))
        if not (names_a_part(folder) or is_other_form(folder, names)) and _is_duplicate(checkpoint, folder, names)
    ]


def _is_duplicate(checkpoint: Checkpoint, folder: str, names: Sequence[str]) -> bool:
    try:
        config = read_document(checkpoint.origin, f"{folder}config.json")
    except InputError:  # it is reported as a submodel's
        return False
    alike = [part for part in checkpoint.parts if config is None or _same_sizes(config, part.config)]
    if alike and (files := [folder + name for name in names if name.endswith(SUFFIX)]):
        with suppress(InputError):
            held = _modules(name for shard in read_shards(checkpoint.origin, files) for name in shard.tensors)
            return any(2 * len(held & own) > len(own) for own in (_modules(part.tensors) for part in alike))
    # With no header to read, the config decides, or else the usual name of a model's weights.
    return bool(alike) and (config is not None or any(map(has_loader_name, names)))


def _same_sizes(first: Json, second: Json) -> bool:
    sizes = (key for key in first.keys() & second.keys() if type(first[key]) is int and not key.endswith("_id"))
    return all(first.get(key) == second.get(key) for key in ("model_type", "_class_name", *sizes))
