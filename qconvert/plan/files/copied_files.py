"""Planning what is copied beside the converted shards."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from qconvert.checkpoint.allow_list import is_secret
from qconvert.checkpoint.components import component_folders
from qconvert.checkpoint.contents import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.checkpoint.side_files import UNMENTIONED, sort_files
from qconvert.checkpoint.submodels import open_submodels
from qconvert.checkpoint.training_leftovers import is_leftover
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.finding_codes import FindingCode

MOST_NAMED = 20  # in one note
UNUSED_NOTE = "Left out, as no loader or reader of the model uses them (--include copies more)"


@dataclass(frozen=True)
class SideFiles:
    """The files that are copied beside the output's shards, and those that stay behind."""

    copies: Sequence[str] = ()
    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()  # for any reason
    excluded: frozenset[str] = frozenset()  # by the user
    included: frozenset[str] = frozenset()  # by the user, and copied as they are
    unused: frozenset[str] = frozenset()  # left out as unknown, and so possibly private


def plan_sides(
    source: Checkpoint, written: Collection[str], exclude: Sequence[str] = (), include: Sequence[str] = ()
) -> SideFiles:
    """Decides which of the source's side files are copied, and writes the notes that name the rest.

    `written` names the output's shards. A damaged submodel is refused, since `verify` would fail on its copy.
    """
    if source.is_file and not (exclude or include):
        return SideFiles()
    origin = source.origin
    usual, others, unknown = sort_files(source)
    included = _included(source, include, usual, others)
    copies = [*usual, *sorted(included)]
    excluded = _excluded(exclude, [*copies, *others]).intersection(copies)
    copies = [file for file in copies if file not in excluded]
    for finding in open_submodels(origin, copies).broken.values():
        raise BrokenCheckpointError(finding)
    # Where the model's shards leave a subfolder, an index of that subfolder's own would name files that are gone.
    emptied = {folder_of(shard.file) for shard in source.shards if shard.file not in written} - {source.root}
    untrue = [file for file in copies if folder_of(file) in emptied and f"{SUFFIX}.index." in file]
    copies = [file for file in copies if file in origin.files and file not in untrue]
    left_out = [file for file in others if file not in included]
    unused = frozenset(unknown) - included
    components = tuple(component_folders(origin))
    lists = {
        "Left out, as left over from training": _folded(filter(is_leftover, left_out), copies),
        UNUSED_NOTE: _folded(unused, copies),
        "Left out by --exclude": sorted(excluded),
        "Not copied": [file for file in (*left_out, *untrue) if not is_leftover(file) and file not in unused],
        "Copied by --include": sorted(included - excluded),
        "Copied, and not converted": [file for file in copies if is_weights(file) and not file.startswith(components)],
        "The shards of these subfolders are now beside the index": sorted(
            folder for folder in emptied if f"{folder}config.json" in copies
        ),
    }
    problem = "it is a link to a file outside the folder, whose content is copied"
    findings = [
        Finding(FindingCode.LINKED_FILE, file, problem, "It ships with the model", "Check that it should")
        for file in filter(origin.leads_outside, copies)
    ]
    return SideFiles(
        copies=copies,
        findings=findings,
        notes=[f"{words}: {_some(files)}." for words, files in lists.items() if files],
        left_out=sorted({*left_out, *untrue, *excluded}),
        excluded=frozenset(excluded),
        included=frozenset(included),
        unused=unused,
    )


def _excluded(patterns: Sequence[str], files: Sequence[str]) -> set[str]:
    """Returns the files that --exclude matches. Raises InputError for a pattern that matches none."""
    excluded = set()
    for pattern in patterns:
        found = _matches(pattern, files)
        if not found:
            raise InputError(
                f"--exclude {pattern!r} matches no side file. The model's own weights and config cannot be left out."
            )
        excluded.update(found)
    return excluded


def _included(source: Checkpoint, patterns: Sequence[str], copies: Sequence[str], left_out: Sequence[str]) -> set[str]:
    """The files that --include adds. As in a shell, only a name that starts with a dot matches a hidden file."""
    roots = {part.root for part in source.parts}
    left_out = [*left_out, *(file for file in UNMENTIONED if file in source.origin.files)]
    # Loaders would take these for the output's weights, or merge an adapter again.
    barred = {file for file in left_out if folder_of(file) in roots and SUFFIX in file} | source.excluded
    included = set()
    for pattern in patterns:
        found = set(_matches(pattern, [*copies, *left_out]))
        if not pattern.strip().rpartition("/")[2].startswith("."):
            found = {file for file in found if "/." not in f"/{file}"}
        if not found:
            raise InputError(f"--include {pattern!r} matches no side file of {source.label}. Check the pattern.")
        if found <= barred:
            raise InputError(
                f"--include {pattern!r} matches only {min(found)}, which loaders would take for a part of the model."
            )
        included |= found - barred
    return included.intersection(left_out)


def _matches(pattern: str, files: Sequence[str]) -> list[str]:
    """A glob takes the paths that it names and all inside them. One with no slash takes such names at any depth."""
    glob = pattern.strip().removeprefix("./").rstrip("/")
    globs = [glob, f"{glob}/*"]
    if "/" not in glob:
        globs += [f"*/{glob}", f"*/{glob}/*"]
    return [file for file in files if any(fnmatchcase(file, form) for form in globs)]


def _folded(files: Iterable[str], copies: Iterable[str]) -> list[str]:
    """The files, with a folder's name in place of its files if nothing in it is copied.

    A note names only so many, so keys and folders come first.
    """
    partly_copied = {file.partition("/")[0] for file in copies}
    names = set()
    for file in files:
        top, slash, _ = file.partition("/")
        names.add(file if top in partly_copied else top + slash)
    return sorted(names, key=lambda name: (not (is_secret(name) or name.endswith("/")), name))


def _some(files: list[str]) -> str:
    """Lists the first few files for a note, and counts the rest."""
    named = ", ".join(files[:MOST_NAMED])
    return f"{named} and {len(files) - MOST_NAMED:,} more" if len(files) > MOST_NAMED else named
