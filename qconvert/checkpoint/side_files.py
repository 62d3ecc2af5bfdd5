"""Side files: what travels with the weights, such as tokenizers, templates, remote code and submodels."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from qconvert.checkpoint.allow_list import is_data, is_used, lies_among_data, links_to_private_file
from qconvert.checkpoint.components import component_folders
from qconvert.checkpoint.contents import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.checkpoint.file_references import referenced
from qconvert.checkpoint.training_leftovers import is_leftover
from qconvert.checkpoint.unindexed_files import is_other_form, names_a_part, parameters

REPORT_FILE = "qconvert-report.json"
CARD_FILE = "README.md"
RECIPE_FILE = "qconvert-recipe.toml"
# These describe the source's encoding, so they would be wrong beside any other.
QUANTIZATION_FILES = (
    *(REPORT_FILE, RECIPE_FILE, "recipe.yaml"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"),
)
_TORCH_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_USUAL_NAME = re.compile(r"model|training_args|optimizer")  # what every library calls its own form of one model
_CONFIG_NAME = re.compile(r"(?:config|params)\.(?:json|ya?ml)$")
UNMENTIONED = (".gitattributes", ".gitignore", ".gitkeep", ".DS_Store")  # too common to be worth a mention


class SortedFiles(NamedTuple):
    """A folder's files, other than the model's own shards, index and config."""

    copies: list[str]  # a link to nothing is listed like a file, so that weights which should travel are missed
    left_out: list[str]
    unused: list[str]  # those of `left_out` that are neither a trainer's files nor another form of the model


def side_files(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """The files to copy, and those left out."""
    copies, left_out, _ = sort_files(checkpoint)
    return copies, left_out


def sort_files(checkpoint: Checkpoint) -> SortedFiles:
    """Only what loaders and readers of a model use is copied."""
    if checkpoint.is_file:
        return SortedFiles([], [], [])
    origin = checkpoint.origin
    own = own_files(checkpoint)
    listed = [file for file in (*origin.files, *origin.dangling) if file not in own]
    visible = [file for file in listed if "/." not in f"/{file}"]
    candidates = _candidates(checkpoint, visible, own)
    linked = {file for file in visible if links_to_private_file(origin, file)}
    used = _used_by_name(checkpoint, [file for file in candidates if file not in linked], own)
    # Code may open a pickle that is no form of the model, such as a table of statistics.
    pickles = [file for file in visible if file.endswith(_TORCH_SUFFIXES) and not _USUAL_NAME.search(file)]
    others = {*candidates, *(file for file in pickles if not is_leftover(file))} - used - linked - checkpoint.excluded
    configs = [part.config_file for part in checkpoint.parts if part.config_file]
    used |= referenced(origin, [*configs, *sorted(used)], others)
    present = [file for file in listed if file in origin.files and posixpath.basename(file) not in UNMENTIONED]
    left_out = [file for file in present if file not in used]
    hidden = set(listed) - set(visible)
    unused = {*candidates, *linked, *hidden}
    return SortedFiles(
        [file for file in visible if file in used], left_out, [file for file in left_out if file in unused]
    )


def own_files(checkpoint: Checkpoint) -> set[str]:
    """The files that a conversion writes anew, or that describe the source's encoding."""
    own = {REPORT_FILE, RECIPE_FILE}
    for part in checkpoint.parts:
        own |= {file for file in (part.index_file, part.config_file) if file} | {shard.file for shard in part.shards}
        own |= {part.root + name for name in QUANTIZATION_FILES}
    return own


def _used_by_name(checkpoint: Checkpoint, files: Collection[str], own: Collection[str]) -> set[str]:
    """The submodels' weights, and what the allow-list names in the folders of the model and its submodels."""
    components = component_folders(checkpoint.origin)
    configured = {folder_of(file) for file in files if _CONFIG_NAME.search(file)}

    def is_submodel(file: str) -> bool:
        name = posixpath.basename(file)
        if _top(file) in components:
            return True
        if lies_among_data(file) or is_data(name):
            return False
        return not folder_of(file) or folder_of(file) in configured or names_a_part(file) or "model" in name

    weights = {file for file in files if is_weights(file) and is_submodel(file)}
    tops = {_top(file) for file in (*weights, *own)} | components | {""}
    return weights | {file for file in files if not is_weights(file) and is_used(file, _top(file) in tops)}


def _candidates(checkpoint: Checkpoint, files: Collection[str], own: Collection[str]) -> list[str]:
    """All but a trainer's files, and weights in other forms with their subfolders."""
    origin = checkpoint.origin
    folders = defaultdict[str, list[str]](list)
    for file in files:
        folders[folder_of(file)].append(posixpath.basename(file))
    roots = {"", *(part.root for part in checkpoint.parts)}
    components = component_folders(origin) - roots
    with_safetensors = {_top(file) for file in files if file.endswith(SUFFIX)}
    wanted = {folder + name for folder, names in folders.items() for name in _wanted(checkpoint, folder, names, roots)}
    in_use = {folder_of(file) for file in (*wanted, *own)} | roots
    unused = {folder_of(file) for file in files if is_weights(file)} - in_use
    # A folder goes whole, unless something that is needed lies in it too.
    needed = {_top(folder) for folder in in_use}
    dropped = tuple(folder if _top(folder) in needed else _top(folder) for folder in unused)

    def travels(file: str) -> bool:
        if file in checkpoint.excluded or is_leftover(file):
            return False
        if _top(file) in components:
            return not is_weights(file) or SUFFIX in file or _top(file) not in with_safetensors
        return file in wanted if is_weights(file) else folder_of(file) in in_use or not file.startswith(dropped)

    return list(filter(travels, files))


def _wanted(checkpoint: Checkpoint, folder: str, names: Collection[str], roots: Collection[str]) -> list[str]:
    """The weights in one folder that are neither the model's own nor another form of them."""
    weights = list(filter(is_weights, names))
    pickles = [name for name in weights if name.partition(".index.")[0].endswith(_TORCH_SUFFIXES)]
    pickles = [name for name in pickles if not name.startswith(("openvino", "training_args"))]
    extras = list(filter(names_a_part, pickles))
    if folder in roots:
        attached = {file for part in checkpoint.parts for file in part.attached}
        stems = {name.removesuffix(SUFFIX) for name in weights}
        extras = [name for name in extras if posixpath.splitext(name)[0] not in stems]
        if extras:  # the whole model, pickled under a name such as `small-vision.pt`, takes two bytes a parameter
            whole = 2 * parameters(checkpoint.tensors.values())
            extras = [name for name in extras if checkpoint.origin.files.get(folder + name, whole) < whole]
        return [name for name in weights if folder + name in attached or name in extras]
    if folder.startswith(tuple(checkpoint.duplicates)) or is_other_form(folder, names):
        return []
    is_part = names_a_part(folder)
    safe = [name for name in weights if SUFFIX in name and (is_part or not name.startswith("consolidated"))]
    if is_part and not checkpoint.root:  # it may hold several models, each in a form of its own
        best = safe or pickles or weights
        stems = {name.partition(".")[0] for name in best}
        extras += [name for name in weights if name.partition(".")[0] not in stems and not _USUAL_NAME.search(name)]
    if safe or any(folder_of(shard.file) == folder for shard in checkpoint.shards):
        return safe + extras
    if is_part and (pickles or not checkpoint.root):  # pipelines keep exports in folders such as vae_decoder/
        return (pickles or weights) + extras
    return pickles if "config.json" in names or "adapter_config.json" in names else extras


def _top(file: str) -> str:
    return file[: file.find("/") + 1]
