"""Planning what is copied beside the converted shards."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from qconvert.errors import BrokenCheckpointError, Finding
from qconvert.storage.checkpoint import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.storage.components import component_folders
from qconvert.storage.sides import side_files
from qconvert.storage.submodels import open_submodels


@dataclass(frozen=True)
class SideFiles:
    copies: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()


def plan_sides(source: Checkpoint, written: Collection[str]) -> SideFiles:
    """`written` names the output's shards. A damaged submodel is refused, since `verify` would fail on its copy."""
    if source.is_file:
        return SideFiles()
    origin, (copies, left_out) = source.origin, side_files(source)
    for finding in open_submodels(origin, copies).broken.values():
        raise BrokenCheckpointError(finding)
    # Where the model's shards leave a subfolder, an index of that subfolder's own would name files that are gone.
    emptied = {folder_of(shard.file) for shard in source.shards if shard.file not in written} - {source.root}
    untrue = [file for file in copies if folder_of(file) in emptied and f"{SUFFIX}.index." in file]
    copies = [file for file in copies if file in origin.files and file not in untrue]
    components = tuple(component_folders(origin))
    lists = {
        "Not copied": [*left_out, *untrue],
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
    return SideFiles(copies, findings, [f"{words}: {_some(files)}." for words, files in lists.items() if files])


def _some(files: list[str]) -> str:
    return ", ".join(files[:5]) + (f" and {len(files) - 5} more" if len(files) > 5 else "")
