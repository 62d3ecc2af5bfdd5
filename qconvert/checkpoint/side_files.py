"""Side files: what travels with the weights, such as tokenizers, templates, remote code and submodels."""

import posixpath
import re
from collections.abc import Collection
from typing import NamedTuple

from qconvert.checkpoint.allow_list import is_data, is_used, lies_among_data, links_to_private_file
from qconvert.checkpoint.components import component_folders
from qconvert.checkpoint.contents import SUFFIX, Checkpoint, folder_of, is_weights, names_by_folder
from qconvert.checkpoint.file_references import referenced_files
from qconvert.checkpoint.other_weights import TORCH_SUFFIXES, USUAL_NAME, needed_weights
from qconvert.checkpoint.training_leftovers import is_leftover
from qconvert.checkpoint.unindexed_files import names_a_part

REPORT_FILE = "qconvert-report.json"
CARD_FILE = "README.md"
RECIPE_FILE = "qconvert-recipe.toml"
TRANSFORM_FILE = "qconvert-transform.json"
# These describe the source's encoding, so they would be wrong beside any other.
QUANTIZATION_FILES = (
    REPORT_FILE,
    RECIPE_FILE,
    "recipe.yaml",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
)
UNMENTIONED = (".gitattributes", ".gitignore", ".gitkeep", ".DS_Store")  # too common to be worth a mention
_CONFIG_NAME = re.compile(r"(?:config|params)\.(?:json|ya?ml)$")


class SortedFiles(NamedTuple):
    """A folder's files, other than the model's own shards, index and config."""

    copies: list[str]  # a link to nothing is listed like a file, so that weights which should travel are missed
    left_out: list[str]
    unused: list[str]  # those of `left_out` that are neither a trainer's files nor another form of the model


def side_files(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """Returns the files to copy, and those that are left out."""
    files = sort_files(checkpoint)
    return files.copies, files.left_out


def sort_files(checkpoint: Checkpoint) -> SortedFiles:
    """Decides which of a checkpoint's other files are copied: only those that loaders and readers of a model use."""
    if checkpoint.is_file:
        return SortedFiles([], [], [])
    origin = checkpoint.origin
    model_files = _model_files(checkpoint)
    listed = [file for file in (*origin.files, *origin.dangling) if file not in model_files]
    visible = [file for file in listed if not _is_hidden(file)]
    candidates = _candidates(checkpoint, visible, model_files)
    private_links = {file for file in visible if links_to_private_file(origin, file)}

    public_candidates = [file for file in candidates if file not in private_links]
    used = _used_by_name(checkpoint, public_candidates, model_files)
    nameable = set(candidates) | {file for file in visible if _may_be_opened_by_code(file)}
    undecided = nameable - used - private_links - checkpoint.excluded
    configs = [part.config_file for part in checkpoint.parts if part.config_file]
    used |= referenced_files(origin, [*configs, *sorted(used)], undecided)

    mentioned = [file for file in listed if file in origin.files and posixpath.basename(file) not in UNMENTIONED]
    left_out = [file for file in mentioned if file not in used]
    unexplained = set(candidates) | private_links
    return SortedFiles(
        copies=[file for file in visible if file in used],
        left_out=left_out,
        unused=[file for file in left_out if file in unexplained or _is_hidden(file)],
    )


def _model_files(checkpoint: Checkpoint) -> set[str]:
    """Returns the files that a conversion writes anew, or that describe the source's encoding."""
    files = {REPORT_FILE, RECIPE_FILE}
    for part in checkpoint.parts:
        files.update(file for file in (part.index_file, part.config_file) if file)
        files.update(shard.file for shard in part.shards)
        files.update(part.root + name for name in QUANTIZATION_FILES)
    return files


def _candidates(checkpoint: Checkpoint, files: Collection[str], model_files: Collection[str]) -> list[str]:
    """Returns the files that may be copied: all but a trainer's, and other forms of the model with their subfolders."""
    roots = {""} | {part.root for part in checkpoint.parts}
    components = component_folders(checkpoint.origin) - roots
    tops_with_safetensors = {_top_folder(file) for file in files if file.endswith(SUFFIX)}
    weights: set[str] = set()
    for folder, names in names_by_folder(files).items():
        weights.update(folder + name for name in needed_weights(checkpoint, folder, names))
    folders_in_use = roots | {folder_of(file) for file in (*weights, *model_files)}
    dropped_folders = _dropped_folders(files, folders_in_use)

    def is_candidate(file: str) -> bool:
        if file in checkpoint.excluded or is_leftover(file):
            return False
        top = _top_folder(file)
        if top in components:  # a component keeps everything but a second form of its weights
            return not is_weights(file) or SUFFIX in file or top not in tops_with_safetensors
        if is_weights(file):
            return file in weights
        return folder_of(file) in folders_in_use or not file.startswith(dropped_folders)

    return [file for file in files if is_candidate(file)]


def _dropped_folders(files: Collection[str], folders_in_use: set[str]) -> tuple[str, ...]:
    """Returns the folders of unneeded weights. A top-level folder goes whole, unless something in it is needed."""
    unneeded = {folder_of(file) for file in files if is_weights(file)} - folders_in_use
    tops_in_use = {_top_folder(folder) for folder in folders_in_use}
    dropped = []
    for folder in unneeded:
        top = _top_folder(folder)
        dropped.append(folder if top in tops_in_use else top)
    return tuple(dropped)


def _used_by_name(checkpoint: Checkpoint, files: Collection[str], model_files: Collection[str]) -> set[str]:
    """Returns the submodels' weights, and what the allow-list names in the folders of the model and its submodels."""
    components = component_folders(checkpoint.origin)
    folders_with_config = {folder_of(file) for file in files if _CONFIG_NAME.search(file)}

    def is_submodel(file: str) -> bool:
        if _top_folder(file) in components:
            return True
        folder = folder_of(file)
        name = posixpath.basename(file)
        if lies_among_data(file) or is_data(name):
            return False
        return not folder or folder in folders_with_config or names_a_part(file) or "model" in name

    used = {file for file in files if is_weights(file) and is_submodel(file)}
    model_folders = {""} | components | {_top_folder(file) for file in (*used, *model_files)}
    for file in files:
        if not is_weights(file) and is_used(file, in_model_folder=_top_folder(file) in model_folders):
            used.add(file)
    return used


def _may_be_opened_by_code(file: str) -> bool:
    """Returns whether a file is a pickle that is no form of the model, such as a table of statistics."""
    return file.endswith(TORCH_SUFFIXES) and not USUAL_NAME.search(file) and not is_leftover(file)


def _is_hidden(file: str) -> bool:
    return file.startswith(".") or "/." in file


def _top_folder(file: str) -> str:
    """Returns the first folder of a path with its closing slash, or "" for a file at the top."""
    return file[: file.find("/") + 1]
