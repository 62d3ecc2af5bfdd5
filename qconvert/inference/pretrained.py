"""How transformers, or another engine, is told to find a checkpoint. This module imports no torch."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from qconvert.checkpoint.allow_list import is_used
from qconvert.checkpoint.components import PIPELINE_FILE
from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, WEIGHTS_KEY, Checkpoint
from qconvert.errors import InputError
from qconvert.io.json_documents import Json, dump_json
from qconvert.io.origin import Folder, Origin

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


def pretrained(checkpoint: Checkpoint, trust_remote_code: bool, engine: str = "transformers") -> Json:
    """Returns the arguments by which `from_pretrained` finds this very checkpoint. Raises if there are none."""
    _require_findable(checkpoint, engine)
    return _location(checkpoint, trust_remote_code)


def _location(checkpoint: Checkpoint, trust_remote_code: bool) -> Json:
    origin = checkpoint.origin
    arguments: Json
    if isinstance(origin, Folder):
        arguments = {"pretrained_model_name_or_path": str(origin.path), "revision": None}
    else:
        arguments = {"pretrained_model_name_or_path": origin.name, "revision": origin.revision}
    if origin.subfolder:
        arguments["subfolder"] = origin.subfolder.rstrip("/")
    # None would have transformers ask at the terminal.
    arguments["trust_remote_code"] = bool(trust_remote_code)
    return arguments


def _require_findable(checkpoint: Checkpoint, engine: str) -> None:
    """Raises if the engine, given the checkpoint's folder, would load other files or none."""
    if engine == "diffusers":
        if not checkpoint.root:
            raise InputError(
                f"diffusers cannot run {checkpoint.label}. Name a pipeline's folder, with {PIPELINE_FILE}."
            )
    elif not _has_usual_names(checkpoint, engine):
        raise InputError(f"{engine} cannot run {checkpoint.label}. Name a folder with config.json and model{SUFFIX}.")
    if checkpoint.origin.subfolder and engine != "transformers":
        raise InputError(f"{engine} cannot run a subfolder of a repository. Download {checkpoint.label} first.")


def _has_usual_names(checkpoint: Checkpoint, engine: str) -> bool:
    """Whether the config and the weights have the names that an engine looks for."""
    if checkpoint.config_file != "config.json":
        return False
    entry_file = checkpoint.index_file or checkpoint.shards[0].file
    if entry_file in (f"model{SUFFIX}", f"model{INDEX_SUFFIX}"):
        return True
    # Only transformers lets a config name its weights.
    return engine == "transformers" and entry_file == checkpoint.config.get(WEIGHTS_KEY)


def require_config(checkpoint: Checkpoint) -> None:
    """Raises unless the checkpoint is a whole model, with a config from which transformers could build it."""
    is_one_of_several = checkpoint.is_file and not _has_usual_names(checkpoint, "transformers")
    if checkpoint.config_file != "config.json" or is_one_of_several:
        raise InputError(f"{checkpoint.label} cannot be run. Name a folder with config.json, of a transformers model.")


@contextmanager
def without_weights(checkpoint: Checkpoint, trust_remote_code: bool) -> Generator[Json]:
    """Yields the arguments by which `from_pretrained` finds the checkpoint's config and tokenizer.

    With an adapter, no folder holds those of the merged model, so they are written to a temporary one.
    """
    require_config(checkpoint)
    arguments = _location(checkpoint, trust_remote_code)
    if not checkpoint.overlay:
        yield arguments
        return
    with TemporaryDirectory(prefix="qconvert-merged-") as folder:
        _copy_loader_files(checkpoint.origin, Path(folder))
        Path(folder, "config.json").write_bytes(dump_json(checkpoint.config))
        yield {"pretrained_model_name_or_path": folder, "trust_remote_code": arguments["trust_remote_code"]}


def _copy_loader_files(origin: Origin, folder: Path) -> None:
    """Copies the side files that a loader uses, and the checkpoint's own Python code."""
    for file in origin.files:
        is_at_top = "/" not in file
        if is_used(file, is_at_top) or (is_at_top and file.endswith(".py")):
            destination = folder / file
            destination.parent.mkdir(parents=True, exist_ok=True)
            origin.copy(file, destination)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has any file from which transformers could make a tokenizer."""
    return any(checkpoint.origin.size(file) is not None for file in _TOKENIZER_FILES)
