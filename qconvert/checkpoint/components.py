"""The subfolders that a diffusers or sentence-transformers pipeline loads, as its own listing names them."""

import re
from collections.abc import Callable

from qconvert.checkpoint.contents import folder_of, is_weights, read_document
from qconvert.checkpoint.shard_index import missing
from qconvert.io import limits
from qconvert.io.json_documents import Json, parse_json
from qconvert.io.origin import Origin

PIPELINE_FILE = "model_index.json"
USUAL_DENOISERS = ("transformer", "unet")
# A component's name tells for most of diffusers 0.43's pipelines, and its class for `decoder` or `super_res_first`.
_DENOISER_NAME = re.compile(r"(?:^|_)(?:transformer|unet|dit|denoiser)(?:_|\d|$)|(?:^|_)prior$")
_DENOISER_CLASS = re.compile(r"Transformer|U[Nn]et|DiT|DiffNeXt|FilmDecoder")
_OTHER_NAME = re.compile(r"encoder|tokenizer|scheduler|processor|extractor|vae|controlnet|adapter|connector")


def listed_components(origin: Origin) -> dict[str, str]:
    """The class of each component of a diffusers pipeline, by its name. One that is set to null is not loaded."""
    entries = (read_document(origin, PIPELINE_FILE) or {}).items()
    return {
        name: entry[1]
        for name, entry in entries
        if re.fullmatch(r"[^\W_]\w*", name) and isinstance(entry, list) and len(entry) == 2
        if all(isinstance(word, str) for word in entry)
    }


def denoisers(origin: Origin) -> list[str]:
    """The subfolders of a diffusers pipeline that are converted."""
    if origin.size(PIPELINE_FILE) is None:
        return []
    listed = [
        name
        for name, kind in sorted(listed_components(origin).items())
        if (_DENOISER_NAME.search(name) or _DENOISER_CLASS.search(kind)) and not _OTHER_NAME.search(name)
    ]
    usual = [name for name in USUAL_DENOISERS if origin.size(f"{name}/config.json") is not None]
    roots = [f"{name}/" for name in sorted(listed or usual, key=lambda name: name not in USUAL_DENOISERS)]
    with_weights = {folder_of(file) for file in origin.files if is_weights(file)}
    if "" in with_weights and with_weights.isdisjoint(roots):  # one file that was published with a pipeline's configs
        return []
    for root in roots:
        if root not in with_weights:
            raise missing(origin, root, f"{PIPELINE_FILE} lists this denoiser, and its weights are missing")
        if origin.size(f"{root}config.json") is None:
            raise missing(origin, f"{root}config.json", "this denoiser's config is missing")
    return roots


def text_encoders(origin: Origin, wanted: Callable[[str, Json], bool]) -> list[str]:
    """The subfolders of those that are converted too. `wanted` takes a component's name and its config."""
    names = (name for name in sorted(listed_components(origin)) if "text_encoder" in name)
    configs = ((name, read_document(origin, f"{name}/config.json")) for name in names)
    return [f"{name}/" for name, config in configs if config and wanted(name, config)]


def component_folders(origin: Origin) -> set[str]:
    names: list[object] = list(read_document(origin, PIPELINE_FILE) or ())
    if size := origin.size("modules.json"):
        text = origin.read("modules.json", 0, min(size, limits.CONFIG_BYTES))
        if isinstance(modules := parse_json(text, origin.label("modules.json")), list):
            names += [module.get("path") for module in modules if isinstance(module, dict)]
    return {f"{str(name).removeprefix('./').partition('/')[0]}/" for name in names}
