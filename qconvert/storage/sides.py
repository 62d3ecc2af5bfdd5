"""Side files: what travels with the weights, such as tokenizers, templates, remote code and submodels."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection

from qconvert.storage.belonging import is_other_form, names_a_part, parameters
from qconvert.storage.checkpoint import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.storage.components import component_folders
from qconvert.storage.leftovers import is_leftover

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


def side_files(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """The files to copy, and those left out: a trainer's, and weights in other forms with their subfolders.

    A link to nothing is listed like a file, so that weights which should travel are missed.
    """
    if checkpoint.is_file:
        return [], []
    origin, own = checkpoint.origin, {REPORT_FILE, RECIPE_FILE}
    for part in checkpoint.parts:
        own |= {file for file in (part.index_file, part.config_file) if file} | {shard.file for shard in part.shards}
        own |= {part.root + name for name in QUANTIZATION_FILES}
    files = [file for file in (*origin.files, *origin.dangling) if file not in own and "/." not in f"/{file}"]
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

    copies = {file: None for file in files if travels(file)}
    return list(copies), [file for file in files if file not in copies and file in origin.files]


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
