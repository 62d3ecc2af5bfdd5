"""Choosing an output's path, and refusing one where writing would harm an input or the user's files."""

import os
import posixpath
from collections.abc import Collection, Iterable
from pathlib import Path

from qconvert.checkpoint import gguf
from qconvert.checkpoint.components import MODULES_FILE, PIPELINE_FILE
from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, Checkpoint, has_loader_name
from qconvert.checkpoint.side_files import REPORT_FILE
from qconvert.errors import InputError
from qconvert.inputs.locate import Source, path_of
from qconvert.io.origin import Folder
from qconvert.io.paths import is_same, lies_in, names_in
from qconvert.output.overwrite import added_files
from qconvert.output.reserved_names import CONFIGS, STAGE_SUFFIX, VOLUME_FOLDERS

# Bytes 4 to 9 of a safetensors file: the high half of its header's length, and the start of the header.
_SAFETENSORS_SIGNATURE = b'\0\0\0\0{"'


def output_for(source: Checkpoint, asked: Source | None, suffix: str) -> Path:
    """Returns the output's path, given the value of -o. A default name is the source's, a hyphen and `suffix`."""
    if asked is None:
        return _default_output(source, suffix)
    output = path_of(asked)
    if gguf.is_gguf(output.name):
        raise gguf.output_error(str(output))
    if output.suffix == SUFFIX and not source.is_file:
        raise InputError(f"{source.label} is a whole model, so the output is a folder. Drop {SUFFIX} from -o {output}.")
    if source.is_file and (os.fspath(asked).endswith("/") or output.is_dir()):
        return output / _default_output(source, suffix).name
    return output


def _default_output(source: Checkpoint, suffix: str) -> Path:
    """Returns a path beside the source, or in the current folder for a source on the Hub or in the Hub's cache."""
    origin = source.origin
    name = _default_name(source, suffix)
    if isinstance(origin, Folder):
        if source.is_file:
            sibling = origin.shown / name
        else:
            # A path such as "." or ".." has no name of its own to add to.
            folder = origin.path if origin.shown.name in ("", "..") else origin.shown
            sibling = folder.parent / f"{folder.name}-{suffix}"
        if not _is_in_hub_cache(sibling.parent):
            return sibling
    if _is_in_hub_cache(Path.cwd()):
        raise InputError("The current folder is in the Hub's cache, which prunes what it does not know. Give -o.")
    return Path(name)


def _default_name(source: Checkpoint, suffix: str) -> str:
    if source.is_file:
        stem = posixpath.basename(source.shards[0].file).removesuffix(SUFFIX)
        return f"{stem}-{suffix}{SUFFIX}"
    model = source.origin.name.rpartition("/")[2]
    subfolder = source.origin.subfolder.replace("/", "-")  # empty, or with a closing hyphen
    return f"{model}-{subfolder}{suffix}"


def _is_in_hub_cache(folder: Path) -> bool:
    real = folder.resolve()
    return any("--" in ancestor.name and (ancestor / "snapshots").is_dir() for ancestor in (real, *real.parents))


def inputs_of(checkpoint: Checkpoint) -> set[Path]:
    """Returns the local paths that reading a checkpoint touches, both before and after links are followed."""
    origin = checkpoint.origin
    if not isinstance(origin, Folder):
        return set()
    if checkpoint.is_file:
        paths = {origin.path / checkpoint.shards[0].file}
        if checkpoint.config_file:
            paths.add(origin.path / checkpoint.config_file)
    else:
        paths = {origin.path}
        for file in origin.files:
            path = origin.path / origin.real(file)
            if path.is_symlink():
                paths.add(path)
    return paths | {path.resolve() for path in paths}


def refuse_overlap(output: Path, inputs: Iterable[Path]) -> None:
    """Raises if the output is one of the inputs, lies inside one, or holds one."""
    real_output = Path(os.path.realpath(output))
    for path in sorted(inputs):
        relation = _overlap(real_output, path)
        if relation:
            raise InputError(
                f"The output {output} is {relation} the input {path}, which is never written to. Choose another place."
            )


def _overlap(output: Path, input_path: Path) -> str | None:
    """Returns in words how the output overlaps an input, or None if it does not."""
    if is_same(output, input_path):
        return "the same as"
    if lies_in(output, input_path):
        return "inside"
    if lies_in(input_path, output):
        return "around"
    return None


def existing_parent(path: Path) -> Path:
    """Returns the nearest path above this one that exists."""
    return next(parent for parent in path.absolute().parents if parent.exists())


def occupants(folder: Path) -> list[str]:
    """Returns the names in a folder, without our own stage and what a fresh volume holds."""
    return sorted(set(names_in(folder)) - {STAGE_SUFFIX, *VOLUME_FOLDERS, ".gitkeep"})


def refuse_occupied(output: Path, is_file: bool, overwrite: bool, files: Collection[str] = ()) -> None:
    """Raises unless the output's place is free, or holds a checkpoint that --overwrite may replace with no loss.

    `files` are the new output's.
    """
    if not output.exists():
        if not existing_parent(output).is_dir():
            raise InputError(f"The output {output} lies under a file. Choose another place.")
        return
    is_same_kind = output.is_file() if is_file else output.is_dir()
    if not is_same_kind:
        kind = "file" if is_file else "folder"
        raise InputError(f"{output} exists, and is not a {kind} as the output will be. Choose another -o.")
    names = [output.name] if is_file else occupants(output)
    if not names:
        return
    is_replaceable = _is_safetensors(output) if is_file else _is_checkpoint(output, names, files)
    if not is_replaceable:
        why = "holds a Git repository" if ".git" in names else "is not a checkpoint"
        raise InputError(
            f"{output} exists and {why}, so even --overwrite will not delete it. Move that away, or choose another -o."
        )
    if not overwrite:
        raise InputError(f"{output} exists already. Pass --overwrite to replace it, or choose another -o.")
    if not is_file:
        added_files(output, files)  # raises if a file of the user's would be lost


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return path.name.endswith(SUFFIX) or file.read(10)[4:] == _SAFETENSORS_SIGNATURE


def _is_checkpoint(folder: Path, names: list[str], new_files: Collection[str]) -> bool:
    """Returns whether a folder with these names holds one model and its side files.

    A collection of weights does not, nor does a project or a training run that holds some.
    """
    if ".git" in names:
        return False
    if PIPELINE_FILE in names:
        return True
    weights = [name for name in names if name.endswith((SUFFIX, INDEX_SUFFIX))]
    has_loadable_weights = any(has_loader_name(name) or name.endswith(INDEX_SUFFIX) for name in weights)
    is_our_output = bool(weights) and REPORT_FILE in names
    # Weights in a subfolder that the new output has too are a submodel, and may be replaced.
    submodels = {posixpath.dirname(file) for file in new_files if file.endswith(SUFFIX)}
    folders_with_weights = {path.parent.name for path in folder.glob(f"[!.]*/*{SUFFIX}")}
    holds_other_models = MODULES_FILE not in names and not folders_with_weights <= submodels
    if holds_other_models or not (has_loadable_weights or is_our_output):
        return False
    is_described = any(name in names for name in (*CONFIGS, REPORT_FILE))
    return is_described or weights == names
