"""The subfolders that a diffusers or sentence-transformers pipeline loads, as its own listing names them."""

import re
from collections.abc import Callable
from typing import Any

from qconvert.checkpoint.contents import folder_of, is_weights, read_document
from qconvert.checkpoint.shard_index import missing_file
from qconvert.io import limits
from qconvert.io.json_documents import Json, parse_json
from qconvert.io.origin import Origin

PIPELINE_FILE = "model_index.json"  # diffusers' listing
MODULES_FILE = "modules.json"  # sentence-transformers' listing
USUAL_DENOISERS = ("transformer", "unet")
_COMPONENT_NAME = re.compile(r"[^\W_]\w*")  # a key that starts with an underscore is a setting
# A component's name tells for most of diffusers 0.43's pipelines, and its class for `decoder` or `super_res_first`.
_DENOISER_NAME = re.compile(r"(?:^|_)(?:transformer|unet|dit|denoiser)(?:_|\d|$)|(?:^|_)prior$")
_DENOISER_CLASS = re.compile(r"Transformer|U[Nn]et|DiT|DiffNeXt|FilmDecoder")
_NOT_A_DENOISER = re.compile(r"encoder|tokenizer|scheduler|processor|extractor|vae|controlnet|adapter|connector")


def listed_components(origin: Origin) -> dict[str, str]:
    """Returns the class of each component of a diffusers pipeline, by its name. One set to null is not loaded."""
    listing = read_document(origin, PIPELINE_FILE) or {}
    classes = {}
    for name, entry in listing.items():
        if _COMPONENT_NAME.fullmatch(name) and _is_library_and_class(entry):
            classes[name] = entry[1]
    return classes


def _is_library_and_class(entry: Any) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and all(isinstance(word, str) for word in entry)


def denoisers(origin: Origin) -> list[str]:
    """Returns the subfolders of a diffusers pipeline that are converted, or none if this is no pipeline."""
    if origin.size(PIPELINE_FILE) is None:
        return []
    components = sorted(listed_components(origin).items())
    names = [name for name, class_name in components if _is_denoiser(name, class_name)]
    if not names:
        names = [name for name in USUAL_DENOISERS if origin.size(f"{name}/config.json") is not None]
    names.sort(key=lambda name: name not in USUAL_DENOISERS)
    roots = [f"{name}/" for name in names]

    with_weights = {folder_of(file) for file in origin.files if is_weights(file)}
    if "" in with_weights and with_weights.isdisjoint(roots):  # one file that was published with a pipeline's configs
        return []
    for root in roots:
        if root not in with_weights:
            raise missing_file(origin, root, f"{PIPELINE_FILE} lists this denoiser, and its weights are missing")
        if origin.size(f"{root}config.json") is None:
            raise missing_file(origin, f"{root}config.json", "this denoiser's config is missing")
    return roots


def _is_denoiser(name: str, class_name: str) -> bool:
    if _NOT_A_DENOISER.search(name):
        return False
    return bool(_DENOISER_NAME.search(name) or _DENOISER_CLASS.search(class_name))


def text_encoders(origin: Origin, wanted: Callable[[str, Json], bool]) -> list[str]:
    """Returns the subfolders of the text encoders that `wanted` accepts, given each one's name and config."""
    roots = []
    for name in sorted(listed_components(origin)):
        if "text_encoder" not in name:
            continue
        config = read_document(origin, f"{name}/config.json")
        if config and wanted(name, config):
            roots.append(f"{name}/")
    return roots


def component_folders(origin: Origin) -> set[str]:
    """Returns every top-level folder that either kind of listing may name, with a closing slash."""
    paths = list(read_document(origin, PIPELINE_FILE) or ())
    paths += _module_paths(origin)
    return {path.removeprefix("./").partition("/")[0] + "/" for path in paths}


def _module_paths(origin: Origin) -> list[str]:
    """Returns the path of each module of a sentence-transformers model."""
    size = origin.size(MODULES_FILE)
    if not size:
        return []
    text = origin.read(MODULES_FILE, 0, min(size, limits.CONFIG_BYTES))
    modules = parse_json(text, origin.label(MODULES_FILE))
    if not isinstance(modules, list):
        return []
    return [str(module.get("path")) for module in modules if isinstance(module, dict)]
