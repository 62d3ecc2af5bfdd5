"""How an engine is told to find a checkpoint. It imports no torch."""

from qconvert.errors import InputError
from qconvert.storage.checkpoint import INDEX_SUFFIX, SUFFIX, WEIGHTS_KEY, Checkpoint
from qconvert.storage.components import PIPELINE_FILE
from qconvert.storage.documents import Json
from qconvert.storage.origin import Folder

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def pretrained(checkpoint: Checkpoint, trust_remote_code: bool, engine: str = "transformers") -> Json:
    """The arguments by which `from_pretrained` finds this very checkpoint."""
    origin, entry = checkpoint.origin, checkpoint.index_file or checkpoint.shards[0].file
    named = checkpoint.config.get(WEIGHTS_KEY) if engine == "transformers" else None
    if engine == "diffusers":
        if not checkpoint.root:
            raise InputError(
                f"diffusers cannot run {checkpoint.label}. Name a pipeline's folder, with {PIPELINE_FILE}."
            )
    elif checkpoint.config_file != "config.json" or entry not in (f"model{SUFFIX}", f"model{INDEX_SUFFIX}", named):
        raise InputError(f"{engine} cannot run {checkpoint.label}. Name a folder with config.json and model{SUFFIX}.")
    if origin.subfolder and engine != "transformers":
        raise InputError(f"{engine} cannot run a subfolder of a repository. Download {checkpoint.label} first.")
    local = isinstance(origin, Folder) and str(origin.path)
    return {
        "pretrained_model_name_or_path": local or origin.name,
        "revision": None if local else origin.revision,
        **({"subfolder": origin.subfolder.rstrip("/")} if origin.subfolder else {}),
        "trust_remote_code": bool(trust_remote_code),  # None would have transformers ask at the terminal
    }


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.origin.size(file) is not None for file in _TOKENIZER_FILES)
