"""The origin for a model on the Hub: one commit, read from the cache where it can be, and else by ranges."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import constants, errors, get_cached_repo_tree, hf_hub_download, hf_hub_url

from qconvert.checkpoint.contents import SUFFIX, Checkpoint, folder_of, is_weights
from qconvert.checkpoint.opening import open_file, open_folder
from qconvert.checkpoint.pickled import PickledFolder, is_pickled, shown_as
from qconvert.checkpoint.side_files import side_files
from qconvert.checkpoint.training_leftovers import is_leftover
from qconvert.checkpoint.unindexed_files import names_a_part
from qconvert.errors import Finding, InputError, ResourceError
from qconvert.finding_codes import FindingCode
from qconvert.hub.byte_ranges import Range, Server
from qconvert.hub.http_requests import Entry, RemoteFile, cause_of, explained, hub_api, hub_headers, list_files
from qconvert.hub.spool import download, gather, range_of, scratch_size, spool
from qconvert.io.origin import Folder, Origin
from qconvert.io.store import Extent, Store

DESCRIPTOR_BYTES = 256  # a tensor that describes another, such as its shape
KEPT_BYTES = 1 << 20  # a document up to this size is kept, in case it is read or copied again


class Repository(Origin):
    revision: str

    def __init__(self, name: str, commit: str, entries: Mapping[str, Entry], subfolder: str = "") -> None:
        """The entries' names start inside the subfolder."""
        self.name, self.revision, self.subfolder, self.endpoint = name, commit, subfolder, constants.ENDPOINT
        # The files that a walk of a local copy finds, in its order, since the output's report names some.
        paths = sorted((file.split("/")[:-1], file) for file in entries)
        self.entries = {
            file: entries[file]
            for folders, file in paths
            if not any(folder.startswith(".") or folder == "__pycache__" for folder in folders)
        }
        self.lent_headers: Mapping[str, str] | None = None
        self.signed: dict[str, bool] = {}  # for each file that was read in part: whether one URL serves any range
        self._remote: dict[str, RemoteFile] = {}
        self._known: dict[Range, bytes] = {}
        self._alike: dict[Range, list[Range]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine uses its own cache, with this one's endpoint and token."""
        lent = {"endpoint": self.endpoint, "lent_headers": self.lent_headers or hub_headers(), "signed": self.signed}
        return Repository, (self.name, self.revision, self.entries, self.subfolder), lent

    def label(self, file: str) -> str:
        return f"{self.name}/{self.subfolder}{file}".rstrip("/")

    @cached_property
    def files(self) -> Mapping[str, int]:
        return {file: entry.size for file, entry in self.entries.items()}

    def stamp(self, file: str) -> str:
        """Not the commit: an edit to the model card must not undo a conversion that is under way."""
        return self.entries[file].blob

    def read(self, file: str, offset: int, count: int) -> bytes:
        if cached := self._cached(file):
            return self._cache.read(cached, offset, count)
        wanted = Range(file, offset, count)
        if wanted in self._alike and wanted not in self._known:
            self._known |= gather(self._alike[wanted], Server(self._fetch, self._unlimited))
        if wanted in self._known:
            return self._known[wanted]
        data = gather([wanted], Server(self._fetch, self._unlimited))[wanted]
        if count == self.files[file] <= KEPT_BYTES:
            self._known[wanted] = data
        return data

    def copy(self, file: str, destination: Path) -> None:
        whole = Range(file, 0, self.files[file])
        if cached := self._cached(file):
            self._cache.copy(cached, destination)
        elif whole in self._known:
            destination.write_bytes(self._known[whole])
        else:
            download(whole, Server(self._fetch_in_run, self._unlimited), destination)

    def scratch_size(self, batches: Sequence[Sequence[Extent]]) -> int:
        return scratch_size(self._divide(batches)[1])

    def stream(self, batches: Sequence[Sequence[Extent]], scratch: Path | None) -> Generator[Store]:
        local, remote = self._divide(batches)
        server = Server(self._fetch_in_run, self._unlimited)
        with closing(spool(remote, server, self._known, self.label, scratch)) as downloads:
            for extents, downloaded in zip(local, downloads, strict=True):
                with self._cache.store(extents) as cached:
                    yield Store({**cached.places, **downloaded.places})

    def download(self, files: Iterable[str]) -> Path:
        """Into the Hub's cache, for what a library must read as a whole file. Returns their folder."""
        for file in (file for file in files if not (self._snapshot / file).exists()):
            with explained(self.name, self.label(file)):
                hf_hub_download(self.name, self.subfolder + file, revision=self.revision)
        return self._snapshot

    @property
    def _snapshot(self) -> Path:
        return _cache_folder(self.name) / "snapshots" / self.revision / self.subfolder

    def note_descriptors(self, checkpoint: Checkpoint) -> None:
        """Layouts read these one by one, by the thousand. So the first read of a kind brings all of that kind."""
        kinds = defaultdict[str, list[Range]](list)
        for name, tensor in checkpoint.tensors.items():
            if tensor.nbytes <= DESCRIPTOR_BYTES:
                where, kind = range_of(checkpoint.extent(name)), kinds[name.rpartition(".")[2]]
                kind.append(where)
                self._alike[where] = kind

    @cached_property
    def _cache(self) -> Folder:
        return Folder(_cache_folder(self.name))

    def _cached(self, file: str) -> str | None:
        """Its path in the cache. A blob may have come with another commit."""
        size, blob = self.entries[file]
        paths = (f"snapshots/{self.revision}/{self.subfolder}{file}", f"blobs/{blob}")
        return next((path for path in paths if self._cache.size(path) == size), None)

    def _divide(self, batches: Sequence[Sequence[Extent]]) -> tuple[list[list[Extent]], list[list[Extent]]]:
        """What the cache holds of each batch, and the rest."""
        paths = {file: self._cached(file) for file in {extent.file for batch in batches for extent in batch}}
        return (
            [[extent._replace(file=path) for extent in batch if (path := paths[extent.file])] for batch in batches],
            [[extent for extent in batch if not paths[extent.file]] for batch in batches],
        )

    def _unlimited(self, file: str) -> bool:
        """A shard's header has shown how it is served. Any other file is taken to be served as the shards are."""
        return self.signed[file] if file in self.signed else True in list(self.signed.values())

    def _fetch_in_run(self, wanted: Range) -> Generator[bytes]:
        """Access that is lost in mid-run, as when a token expires, is not bad input: finished shards must be kept."""
        try:
            yield from self._fetch(wanted)
        except InputError as error:
            raise ResourceError(str(error)) from error

    def _fetch(self, wanted: Range) -> Generator[bytes]:
        file = wanted.file
        url = hf_hub_url(self.name, self.subfolder + file, revision=self.revision, endpoint=self.endpoint)
        remote = self._remote.setdefault(file, RemoteFile(url, self.files[file], self.label(file)))
        with explained(self.name, remote.label):
            yield from remote.fetch(wanted, lambda: self.lent_headers or hub_headers())
        if remote.location:
            self.signed[file] = remote.location != url


def open_repository(name: str, path: str, revision: str | None) -> Checkpoint:
    """`path` may name a subfolder, a safetensors file or an index."""
    with finding(name, path, revision) as (repository, file, failure):
        if not file.endswith(SUFFIX) and is_pickled(repository):
            wanted = (f for f in repository.files if shown_as(f) or not (is_weights(f) or is_leftover(f)))
            return open_folder(PickledFolder(repository.download(wanted)))
        if file.endswith(".json") or not file:
            checkpoint = open_folder(repository, None if file in ("", "config.json") else file)
        else:
            checkpoint = open_file(repository, file)
    for part in checkpoint.parts:
        repository.note_descriptors(part)
    return checkpoint if failure is None else _from_cache(checkpoint, failure)


def download_chosen(name: str, path: str, choose: Callable[[Collection[str]], list[str]]) -> Path:
    """Brings some of a folder's files into the Hub's cache, and returns the folder there. None may be lacking."""
    with finding(name, path, None) as (repository, _, failure):
        folder = repository.download(choose(repository.files))
    if failure is not None:
        with suppress(errors.CachedRepoTreeNotFoundError):
            tree = get_cached_repo_tree(name, revision=repository.revision)
            listed = _within(repository.subfolder, {file.path: Entry(file.size, file.blob_id) for file in tree})
            if absent := [file for file in choose(listed) if file not in repository.files]:
                raise InputError(f"The cache's copy of {name} lacks {', '.join(absent)}. Fetch it with `hf download`.")
    return folder


@contextmanager
def finding(name: str, path: str, revision: str | None) -> Generator[tuple[Repository, str, str | None]]:
    """The folder that `path` names or lies in, and any file that it names. If only the cache is read: why, or ""."""
    whole = f"{name}/{path}".rstrip("/")
    subject, revision = f"{whole} at {revision!r}" if revision else whole, revision or constants.DEFAULT_REVISION

    def located(commit: str, entries: Mapping[str, Entry]) -> tuple[Repository, str]:
        subfolder = folder_of(path) if path in entries or not path else f"{path}/"
        if not (inside := _within(subfolder, entries)) and path:
            raise InputError(f"{name} has no file or folder {path}. Check the name.")
        return Repository(name, commit, inside, subfolder), path[len(subfolder) :]

    if constants.is_offline_mode():
        try:
            yield *located(*_cached_entries(name, revision)), ""
        except InputError as error:
            raise InputError(
                f"{subject} is not a local path, and HF_HUB_OFFLINE is set, so only the cache is read. {error}"
            ) from error
        return
    try:
        with explained(whole, subject):
            # This may be a mistyped path on a machine with no network, so a silent host is not tried twice.
            listed = list_files(name, revision, patient=False)
    except ResourceError as error:
        failure = f"{constants.ENDPOINT} cannot be reached ({cause_of(error.__cause__ or error)})"
        with suppress(InputError):
            yield *located(*_cached_entries(name, revision)), failure
            return
        if os.path.isdir(folder := name.partition("/")[0]):
            raise InputError(f"{name} does not exist in {folder}/. If it is a Hub id: {failure}.") from error
        raise ResourceError(
            f"{whole} is not a local path, and {failure}. Check the name, the network and HF_ENDPOINT."
        ) from error
    yield *located(*listed), None


def _within(subfolder: str, entries: Mapping[str, Entry]) -> dict[str, Entry]:
    return {file.removeprefix(subfolder): entry for file, entry in entries.items() if file.startswith(subfolder)}


def _cache_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _cached_entries(name: str, revision: str) -> tuple[str, dict[str, Entry]]:
    """The commit of a revision that the cache holds, and its files there."""
    try:
        commit = hub_api().resolve_revision(name, revision=revision, local_files_only=True).resolved
    except errors.RevisionResolutionError:
        commit = None
    if commit is None or not (snapshot := _cache_folder(name) / "snapshots" / commit).is_dir():
        raise InputError("The model is not there. Check the name, or fetch it with `hf download`.")
    return commit, {
        file: Entry(size, path.readlink().name if (path := snapshot / file).is_symlink() else commit)
        for file, size in Folder(snapshot).files.items()
    }


def _from_cache(checkpoint: Checkpoint, failure: str) -> Checkpoint:
    """With a warning if the Hub might have given something else."""
    origin, problems = checkpoint.origin, [failure] if failure else []
    assert isinstance(origin, Repository)
    name, commit, entries = origin.name, origin.revision, origin.entries
    with suppress(errors.CachedRepoTreeNotFoundError):
        listed = {file.path: Entry(file.size, file.blob_id) for file in get_cached_repo_tree(name, revision=commit)}
        listed = _within(origin.subfolder, listed)
        whole = replace(checkpoint, origin=Repository(name, commit, listed | entries, origin.subfolder))
        copies, left_out = side_files(whole)
        unread = [file for file in left_out if "/" not in file and file.endswith(SUFFIX) and names_a_part(file)]
        if absent := [file for file in (*unread, *copies) if file not in entries]:
            problems.append(f"the cache lacks {', '.join(absent[:5])}{' and more' * (len(absent) > 5)}")
    if not problems:
        return checkpoint
    problem = f"it is read from the cache alone: {'; '.join(problems)}"
    warning = Finding(FindingCode.CACHED_COPY, name, problem, "Files may be old or missing", "Run again online")
    return replace(checkpoint, findings=[*checkpoint.findings, warning])
