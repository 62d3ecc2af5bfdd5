"""How an engine is told to find a checkpoint. It imports no torch."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from qconvert.checkpoint.allow_list import is_used
from qconvert.checkpoint.components import PIPELINE_FILE
from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, WEIGHTS_KEY, Checkpoint
from qconvert.errors import InputError
from qconvert.io.json_documents import Json, dump_json
from qconvert.io.origin import Folder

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


@contextmanager
def without_weights(checkpoint: Checkpoint, trust_remote_code: bool) -> Generator[Json]:
    """`pretrained`, for loading a config or a tokenizer.

    With an adapter, no folder holds those of the merged model, so they are written to a temporary one.
    """
    arguments = pretrained(checkpoint, trust_remote_code)
    if not checkpoint.overlay:
        yield arguments
        return
    with TemporaryDirectory(prefix="qconvert-merged-") as folder:
        for file in checkpoint.origin.files:
            is_at_top = "/" not in file
            if is_used(file, is_at_top) or (is_at_top and file.endswith(".py")):
                Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
                checkpoint.origin.copy(file, Path(folder, file))
        Path(folder, "config.json").write_bytes(dump_json(checkpoint.config))
        yield {"pretrained_model_name_or_path": folder, "trust_remote_code": arguments["trust_remote_code"]}


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any(checkpoint.origin.size(file) is not None for file in _TOKENIZER_FILES)
