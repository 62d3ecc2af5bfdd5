"""Opening what a Hub id names: on the Hub, or in its local cache when the Hub cannot be asked."""

import os
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants, errors, get_cached_repo_tree

from qconvert.checkpoint.contents import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.checkpoint.opening import open_file, open_folder
from qconvert.checkpoint.pickled import PickledFolder, is_pickled, safetensors_name
from qconvert.checkpoint.side_files import side_files
from qconvert.checkpoint.training_leftovers import is_leftover
from qconvert.checkpoint.unindexed_files import names_a_part
from qconvert.errors import Finding, InputError, ResourceError
from qconvert.finding_codes import FindingCode
from qconvert.hub.http_requests import Entry, cause_of, explaining_errors, hub_api, list_files
from qconvert.hub.repository import Repository, cache_folder
from qconvert.io.origin import Folder

MOST_FILES_NAMED = 5  # in the warning about files that the cache lacks


class _Location(NamedTuple):
    """Where a Hub id and a path inside it lead."""

    repository: Repository  # of the folder that the path names or lies in
    file: str  # the file that the path names in that folder, or ""
    is_cache_only: bool = False
    network_failure: str = ""  # why only the cache is read, unless the user asked for that


def open_repository(name: str, path: str, revision: str | None) -> Checkpoint:
    """Opens a model on the Hub. `path` is empty, or names a subfolder, a safetensors file or an index."""
    with _locating(name, path, revision) as location:
        repository = location.repository
        file = location.file
        if not file.endswith(SUFFIX) and is_pickled(repository):
            return _open_pickled(repository)
        if file in ("", "config.json"):
            checkpoint = open_folder(repository)
        elif file.endswith(".json"):
            checkpoint = open_folder(repository, index_file=file)
        else:
            checkpoint = open_file(repository, file)
    for part in checkpoint.parts:
        repository.note_descriptors(part)
    if location.is_cache_only:
        return _with_cache_warning(checkpoint, location)
    return checkpoint


def _open_pickled(repository: Repository) -> Checkpoint:
    """Downloads a model's pickles, which torch cannot read by ranges, with its side files, and opens the copy."""

    def is_needed(file: str) -> bool:
        return safetensors_name(file) is not None or not (is_weights(file) or is_leftover(file))

    folder = repository.download(filter(is_needed, repository.files))
    return open_folder(PickledFolder(folder))


def download_chosen(name: str, path: str, choose: Callable[[Collection[str]], list[str]]) -> Path:
    """Brings the files that `choose` picks from a folder into the Hub's cache, and returns the folder there.

    If only the cache can be read, it raises when that is known to lack any of them.
    """
    with _locating(name, path, revision=None) as location:
        repository = location.repository
        folder = repository.download(choose(repository.files))
    if location.is_cache_only:
        with suppress(errors.CachedRepoTreeNotFoundError):
            absent = [file for file in choose(_cached_listing(repository)) if file not in repository.files]
            if absent:
                raise InputError(f"The cache's copy of {name} lacks {', '.join(absent)}. Fetch it with `hf download`.")
    return folder


@contextmanager
def _locating(name: str, path: str, revision: str | None) -> Generator[_Location]:
    """Finds a path in a repository, for a block that reads it.

    When only the cache is read, an InputError from the block may just mean that the copy there is partial. So it is
    reworded, or replaced, to say why the Hub was not asked.
    """
    full_name = f"{name}/{path}".rstrip("/")
    subject = f"{full_name} at {revision!r}" if revision else full_name
    revision = revision or constants.DEFAULT_REVISION
    if constants.is_offline_mode():
        try:
            yield _locate_in_cache(name, path, revision)
        except InputError as error:
            raise InputError(
                f"{subject} is not a local path, and HF_HUB_OFFLINE is set, so only the cache is read. {error}"
            ) from error
        return
    try:
        with explaining_errors(full_name, subject):
            # This may be a mistyped path on a machine with no network, so a silent host is not tried twice.
            commit, entries = list_files(name, revision, patient=False)
    except ResourceError as error:
        failure = f"{constants.ENDPOINT} cannot be reached ({cause_of(error.__cause__ or error)})"
        with suppress(InputError):
            yield _locate_in_cache(name, path, revision)._replace(network_failure=failure)
            return
        first_word = name.partition("/")[0]
        if os.path.isdir(first_word):
            raise InputError(f"{name} does not exist in {first_word}/. If it is a Hub id: {failure}.") from error
        raise ResourceError(
            f"{full_name} is not a local path, and {failure}. Check the name, the network and HF_ENDPOINT."
        ) from error
    yield _locate(name, path, commit, entries)


def _locate(name: str, path: str, commit: str, entries: Mapping[str, Entry]) -> _Location:
    """Finds a path among the files of a commit."""
    names_a_subfolder = bool(path) and path not in entries
    subfolder = f"{path}/" if names_a_subfolder else folder_of(path)
    inside = _within(subfolder, entries)
    if path and not inside:
        raise InputError(f"{name} has no file or folder {path}. Check the name.")
    return _Location(Repository(name, commit, inside, subfolder), file=path[len(subfolder) :])


def _locate_in_cache(name: str, path: str, revision: str) -> _Location:
    """Finds a path among the files that the cache holds of a revision."""
    try:
        commit = hub_api().resolve_revision(name, revision=revision, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        commit = None
    snapshots = cache_folder(name) / "snapshots"
    if commit is None or not (snapshots / commit).is_dir():
        raise InputError("The model is not there. Check the name, or fetch it with `hf download`.")
    entries = {}
    for file, size in Folder(snapshots / commit).files.items():
        cached_file = snapshots / commit / file
        blob = cached_file.readlink().name if cached_file.is_symlink() else commit
        entries[file] = Entry(size, blob)
    return _locate(name, path, commit, entries)._replace(is_cache_only=True)


def _within(subfolder: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the entries under a subfolder, by their names inside it."""
    return {file.removeprefix(subfolder): entry for file, entry in entries.items() if file.startswith(subfolder)}


def _cached_listing(repository: Repository) -> dict[str, Entry]:
    """Returns every file that the Hub listed for this commit, downloaded or not. Raises if the cache kept no list."""
    tree = get_cached_repo_tree(repository.name, revision=repository.revision)
    entries = {file.path: Entry(file.size, file.blob_id) for file in tree}
    return _within(repository.subfolder, entries)


def _with_cache_warning(checkpoint: Checkpoint, location: _Location) -> Checkpoint:
    """Adds a warning to a checkpoint that was read from the cache, if the Hub might have given something else."""
    problems = []
    if location.network_failure:
        problems.append(location.network_failure)
    absent = _absent_from_cache(checkpoint, location.repository)
    if absent:
        names = ", ".join(absent[:MOST_FILES_NAMED])
        if len(absent) > MOST_FILES_NAMED:
            names += " and more"
        problems.append(f"the cache lacks {names}")
    if not problems:
        return checkpoint
    warning = Finding(
        FindingCode.CACHED_COPY,
        subject=location.repository.name,
        problem=f"it is read from the cache alone: {'; '.join(problems)}",
        effect="Files may be old or missing",
        mend="Run again online",
    )
    return replace(checkpoint, findings=[*checkpoint.findings, warning])


def _absent_from_cache(checkpoint: Checkpoint, cached: Repository) -> list[str]:
    """Returns the files that a conversion would use and that the cache is known to lack."""
    try:
        listing = _cached_listing(cached)
    except errors.CachedRepoTreeNotFoundError:
        return []
    complete = Repository(cached.name, cached.revision, listing | cached.entries, cached.subfolder)
    copies, left_out = side_files(replace(checkpoint, origin=complete))
    # A part such as a draft layer seems to be left out only because its header could not be read.
    unread_parts = [file for file in left_out if "/" not in file and file.endswith(SUFFIX) and names_a_part(file)]
    return [file for file in (*unread_parts, *copies) if file not in cached.entries]
