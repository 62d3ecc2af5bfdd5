"""Whether an output may be written where the user asks."""

import os
import posixpath
from collections.abc import Collection, Iterable
from pathlib import Path

from qconvert.checkpoint import gguf
from qconvert.checkpoint.contents import INDEX_SUFFIX, SUFFIX, Checkpoint, has_loader_name
from qconvert.checkpoint.side_files import REPORT_FILE
from qconvert.errors import InputError
from qconvert.inputs.locate import Source, path_of
from qconvert.io.origin import Folder
from qconvert.output.overwrite import CONFIGS, added_files

STAGE_SUFFIX = ".qconvert-partial"


def output_for(source: Checkpoint, asked: Source | None, suffix: str) -> Path:
    if asked is None:
        return _default_output(source, suffix)
    output = path_of(asked)
    if gguf.is_gguf(output.name):
        raise gguf.unwritten(str(output))
    if output.suffix == SUFFIX and not source.is_file:
        raise InputError(f"{source.label} is a whole model, so the output is a folder. Drop {SUFFIX} from -o {output}.")
    into_folder = source.is_file and (os.fspath(asked).endswith("/") or output.is_dir())
    return output / _default_output(source, suffix).name if into_folder else output


def _default_output(source: Checkpoint, suffix: str) -> Path:
    """A sibling named after the result. For a Hub id, or in the Hub's cache, which prunes it, in the current folder."""
    origin = source.origin
    if source.is_file:
        name = f"{posixpath.basename(source.shards[0].file).removesuffix(SUFFIX)}-{suffix}{SUFFIX}"
    else:
        name = f"{origin.name.rpartition('/')[2]}-{origin.subfolder.replace('/', '-')}{suffix}"
    if isinstance(origin, Folder):
        folder = origin.path if origin.shown.name in ("", "..") else origin.shown
        sibling = origin.shown / name if source.is_file else folder.parent / f"{folder.name}-{suffix}"
        if not _is_in_cache(sibling.parent):
            return sibling
    if _is_in_cache(Path.cwd()):
        raise InputError("The current folder is in the Hub's cache, which prunes what it does not know. Give -o.")
    return Path(name)


def _is_in_cache(folder: Path) -> bool:
    real = folder.resolve()
    return any("--" in each.name and (each / "snapshots").is_dir() for each in (real, *real.parents))


def inputs_of(checkpoint: Checkpoint) -> set[Path]:
    """The local paths that reading a checkpoint touches, before and after links."""
    origin = checkpoint.origin
    if not isinstance(origin, Folder):
        return set()
    if checkpoint.is_file:
        paths = {origin.path / file for file in (checkpoint.shards[0].file, checkpoint.config_file) if file}
    else:
        paths = {
            origin.path,
            *(path for file in origin.files if (path := origin.path / origin.real(file)).is_symlink()),
        }
    return paths | {path.resolve() for path in paths}


def refuse_overlap(output: Path, inputs: Iterable[Path]) -> None:
    real = Path(os.path.realpath(output))
    for path in sorted(inputs):
        inside, around = real.is_relative_to(path), path.is_relative_to(real)
        if inside or around or (real.exists() and real.samefile(path)):
            relation = "the same as" if inside == around else "inside" if inside else "around"
            raise InputError(
                f"The output {output} is {relation} the input {path}, which is never written to. Choose another place."
            )


def existing_parent(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if parent.exists())


def contents(folder: Path) -> list[str]:
    """Without what a fresh volume holds, and our own stage."""
    return sorted(set(os.listdir(folder)) - {STAGE_SUFFIX, "lost+found", ".gitkeep"})


def refuse_occupied(output: Path, is_file: bool, overwrite: bool, files: Collection[str] = ()) -> None:
    """`files` are the new output's. Weights in a subfolder that it has too are a submodel, and may be replaced."""
    if not output.exists():
        if not existing_parent(output).is_dir():
            raise InputError(f"The output {output} lies under a file. Choose another place.")
        return
    if not (output.is_file() if is_file else output.is_dir()):
        raise InputError(
            f"{output} exists, and is not a {'file' if is_file else 'folder'} as the output will be. Choose another -o."
        )
    names = [output.name] if is_file else contents(output)
    if names and not (_is_shard(output) if is_file else _is_checkpoint(output, names, files)):
        why = "holds a Git repository" if ".git" in names else "is not a checkpoint"
        raise InputError(
            f"{output} exists and {why}, so even --overwrite will not delete it. Move that away, or choose another -o."
        )
    if names and not overwrite:
        raise InputError(f"{output} exists already. Pass --overwrite to replace it, or choose another -o.")
    if names and not is_file:
        added_files(output, files, STAGE_SUFFIX)


def _is_shard(path: Path) -> bool:
    with path.open("rb") as file:
        return path.name.endswith(SUFFIX) or file.read(10)[4:] == b'\0\0\0\0{"'


def _is_checkpoint(folder: Path, names: list[str], files: Collection[str]) -> bool:
    """One model and its side files: not a collection of weights, nor a project or a training run that holds some."""
    if ".git" in names:
        return False
    if "model_index.json" in names:
        return True
    weights = [name for name in names if name.endswith((SUFFIX, INDEX_SUFFIX))]
    is_model = any(has_loader_name(name) or name.endswith(INDEX_SUFFIX) for name in weights) or (
        bool(weights) and REPORT_FILE in names
    )
    submodels = {posixpath.dirname(file) for file in files if file.endswith(SUFFIX)}
    inner = {path.parent.name for path in folder.glob(f"[!.]*/*{SUFFIX}")}
    nested = "modules.json" not in names and not inner <= submodels
    return is_model and not nested and (weights == names or not {*CONFIGS, REPORT_FILE}.isdisjoint(names))
