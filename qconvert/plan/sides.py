"""Planning what is copied beside the converted shards."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.storage.checkpoint import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.storage.components import component_folders
from qconvert.storage.leftovers import is_leftover
from qconvert.storage.sides import side_files
from qconvert.storage.submodels import open_submodels


@dataclass(frozen=True)
class SideFiles:
    copies: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()  # for any reason
    excluded: frozenset[str] = frozenset()  # by the user


def plan_sides(source: Checkpoint, written: Collection[str], exclude: Sequence[str] = ()) -> SideFiles:
    """`written` names the output's shards. A damaged submodel is refused, since `verify` would fail on its copy."""
    if source.is_file and not exclude:
        return SideFiles()
    origin, (copies, left_out) = source.origin, side_files(source)
    excluded = {file for pattern in exclude for file in _matches(pattern, [*copies, *left_out])}.intersection(copies)
    copies = [file for file in copies if file not in excluded]
    for finding in open_submodels(origin, copies).broken.values():
        raise BrokenCheckpointError(finding)
    # Where the model's shards leave a subfolder, an index of that subfolder's own would name files that are gone.
    emptied = {folder_of(shard.file) for shard in source.shards if shard.file not in written} - {source.root}
    untrue = [file for file in copies if folder_of(file) in emptied and f"{SUFFIX}.index." in file]
    copies = [file for file in copies if file in origin.files and file not in untrue]
    components = tuple(component_folders(origin))
    lists = {
        "Left out, as left over from training": _folded(file for file in left_out if is_leftover(file)),
        "Left out by --exclude": sorted(excluded),
        "Not copied": [file for file in (*left_out, *untrue) if not is_leftover(file)],
        "Copied, and not converted": [file for file in copies if is_weights(file) and not file.startswith(components)],
        "The shards of these subfolders are now beside the index": sorted(
            folder for folder in emptied if f"{folder}config.json" in copies
        ),
    }
    problem = "it is a link to a file outside the folder, whose content is copied"
    findings = [
        Finding("linked-file", file, problem, "It ships with the model", "Check that it should", "warning")
        for file in filter(origin.leads_outside, copies)
    ]
    notes = [f"{words}: {_some(files)}." for words, files in lists.items() if files]
    return SideFiles(copies, findings, notes, sorted({*left_out, *untrue, *excluded}), frozenset(excluded))


def _matches(pattern: str, files: Sequence[str]) -> list[str]:
    """A glob takes the paths that it names and all inside them. One with no slash takes such names at any depth."""
    glob = pattern.strip().removeprefix("./").rstrip("/")
    globs = [front + glob + back for front in ("", "*/")[: 2 - ("/" in glob)] for back in ("", "/*")]
    if found := [file for file in files if any(fnmatchcase(file, each) for each in globs)]:
        return found
    raise InputError(
        f"--exclude {pattern!r} matches no side file. The model's own weights and config cannot be left out."
    )


def _folded(files: Iterable[str]) -> list[str]:
    return sorted({"".join(file.partition("/")[:2]) for file in files})


def _some(files: list[str]) -> str:
    return ", ".join(files[:5]) + (f" and {len(files) - 5} more" if len(files) > 5 else "")
