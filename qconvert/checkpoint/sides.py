"""Side files: what travels with the weights, such as tokenizers, templates and remote code."""

import posixpath

from qconvert.checkpoint import limits
from qconvert.checkpoint.checkpoint import SUFFIX, WEIGHT_SUFFIXES, Checkpoint, read_document
from qconvert.checkpoint.documents import parse_json

REPORT_FILE = "qconvert-report.json"
RECIPE_FILE = "qconvert-recipe.toml"
# These describe the source's encoding, so they would be wrong beside any other.
QUANTIZATION_FILES = (
    *(REPORT_FILE, RECIPE_FILE, "recipe.yaml"),
    *("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json"),
)


def side_files(checkpoint: Checkpoint) -> tuple[list[str], list[str]]:
    """The files to copy, and those left out: weights in other forms, with any subfolder that exists to hold them."""
    if checkpoint.is_file:
        return [], []
    own = {checkpoint.index_file, checkpoint.config_file, *(shard.file for shard in checkpoint.shards)}
    own |= {checkpoint.root + name for name in QUANTIZATION_FILES} | {REPORT_FILE, RECIPE_FILE}
    files = [file for file in checkpoint.origin.files if file not in own and "/." not in f"/{file}"]
    components = _components(checkpoint)
    with_safetensors = {_top(file) for file in files if file.endswith(SUFFIX)}
    other_forms = {_top(file) for file in files if is_weights(file)} - components - {"", checkpoint.root}

    def travels(file: str) -> bool:
        if _top(file) in components and _top(file) != checkpoint.root:
            return not is_weights(file) or SUFFIX in file or _top(file) not in with_safetensors
        return not is_weights(file) and _top(file) not in other_forms

    return [file for file in files if travels(file)], [file for file in files if not travels(file)]


def _top(file: str) -> str:
    return file[: file.find("/") + 1]


def is_weights(file: str) -> bool:
    """Weights in any form, or their index."""
    name = posixpath.basename(file)
    return name.endswith(WEIGHT_SUFFIXES) or name.partition(".index.")[0].endswith(WEIGHT_SUFFIXES)


def _components(checkpoint: Checkpoint) -> set[str]:
    """Subfolders that a diffusers or sentence-transformers pipeline loads."""
    origin = checkpoint.origin
    names: list[object] = list(read_document(origin, "model_index.json") or ())
    if size := origin.size("modules.json"):
        text = origin.read("modules.json", 0, min(size, limits.CONFIG_BYTES))
        if isinstance(modules := parse_json(text, origin.label("modules.json")), list):
            names += [module.get("path") for module in modules if isinstance(module, dict)]
    return {f"{name}/" for name in names}
