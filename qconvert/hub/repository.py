"""The origin for a model on the Hub: one commit, read from the cache where it can be, and else by ranges."""

import posixpath
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, hf_hub_url

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import InputError, ResourceError
from qconvert.hub.byte_ranges import Range, Server
from qconvert.hub.http_requests import Entry, explaining_errors, hub_headers
from qconvert.hub.remote_file import RemoteFile
from qconvert.hub.spool import download, gather, range_of, scratch_size, spool
from qconvert.io.origin import Folder, Origin, is_skipped_folder
from qconvert.io.store import Extent, Store

DESCRIPTOR_BYTES = 256  # a tensor up to this size may describe another, as its shape does
KEPT_BYTES = 1 << 20  # a document up to this size is kept, in case it is read or copied again

Batches = Sequence[Sequence[Extent]]


def cache_folder(name: str) -> Path:
    """Returns the folder where the Hub's cache keeps a model."""
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


class Repository(Origin):
    """One commit of a Hub repository, or a subfolder of it. The names in `entries` start inside the subfolder."""

    revision: str

    def __init__(self, name: str, commit: str, entries: Mapping[str, Entry], subfolder: str = "") -> None:
        self.name = name
        self.revision = commit
        self.subfolder = subfolder
        self.endpoint = constants.ENDPOINT
        self.entries = _as_walked_locally(entries)
        self.lent_headers: Mapping[str, str] | None = None  # those of the machine that pickled this origin
        self.signed: dict[str, bool] = {}  # for each file that was read in part: whether one URL serves any range
        self._remote_files: dict[str, RemoteFile] = {}
        self._fetched: dict[Range, bytes] = {}
        self._descriptor_groups: dict[Range, list[Range]] = {}  # for each descriptor, all that are fetched with it

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the origin for another machine, which uses its own cache with this one's endpoint and token."""
        arguments = (self.name, self.revision, self.entries, self.subfolder)
        state = {"endpoint": self.endpoint, "lent_headers": self._headers(), "signed": self.signed}
        return Repository, arguments, state

    def label(self, file: str) -> str:
        return f"{self.name}/{self.subfolder}{file}".rstrip("/")

    @cached_property
    def files(self) -> Mapping[str, int]:
        return {file: entry.size for file, entry in self.entries.items()}

    def stamp(self, file: str) -> str:
        """Returns the file's hash. With the commit's, an edit to the model card would undo a conversion under way."""
        return self.entries[file].blob

    def read(self, file: str, offset: int, count: int) -> bytes:
        cached_path = self._path_in_cache(file)
        if cached_path:
            return self._cache.read(cached_path, offset, count)
        wanted = Range(file, offset, count)
        server = Server(self._fetch, self._is_unlimited)
        if wanted in self._descriptor_groups and wanted not in self._fetched:
            self._fetched |= gather(self._descriptor_groups[wanted], server)
        if wanted in self._fetched:
            return self._fetched[wanted]
        data = gather([wanted], server)[wanted]
        if count == self.files[file] and count <= KEPT_BYTES:
            self._fetched[wanted] = data
        return data

    def copy(self, file: str, destination: Path) -> None:
        whole = Range(file, 0, self.files[file])
        cached_path = self._path_in_cache(file)
        if cached_path:
            self._cache.copy(cached_path, destination)
        elif whole in self._fetched:
            destination.write_bytes(self._fetched[whole])
        else:
            download(whole, Server(self._fetch_in_run, self._is_unlimited), destination)

    def scratch_size(self, batches: Batches) -> int:
        _, remote_batches = self._split_by_cache(batches)
        return scratch_size(remote_batches)

    def stream(self, batches: Batches, scratch: Path | None) -> Generator[Store]:
        cached_batches, remote_batches = self._split_by_cache(batches)
        server = Server(self._fetch_in_run, self._is_unlimited)
        downloads = spool(remote_batches, server, known=self._fetched, label=self.label, scratch=scratch)
        with closing(downloads):
            for cached_extents, downloaded in zip(cached_batches, downloads, strict=True):
                with self._cache.store(cached_extents) as cached:
                    yield Store({**cached.places, **downloaded.places})

    def download(self, files: Iterable[str]) -> Path:
        """Brings files into the Hub's cache, for a library that must read them whole, and returns their folder."""
        snapshot = cache_folder(self.name) / "snapshots" / self.revision / self.subfolder
        for file in files:
            if not (snapshot / file).exists():
                with explaining_errors(self.name, self.label(file)):
                    hf_hub_download(self.name, self.subfolder + file, revision=self.revision)
        return snapshot

    def note_descriptors(self, checkpoint: Checkpoint) -> None:
        """Groups a checkpoint's tiny tensors by the last word of their names, so that one read fetches a whole group.

        Layouts read these one by one, by the thousand.
        """
        groups: dict[str, list[Range]] = defaultdict(list)
        for name, tensor in checkpoint.tensors.items():
            if tensor.nbytes <= DESCRIPTOR_BYTES:
                byte_range = range_of(checkpoint.extent(name))
                group = groups[name.rpartition(".")[2]]
                group.append(byte_range)
                self._descriptor_groups[byte_range] = group

    @cached_property
    def _cache(self) -> Folder:
        return Folder(cache_folder(self.name))

    def _path_in_cache(self, file: str) -> str | None:
        """Returns where the cache holds a file, or None. Its blob may have come with another commit."""
        entry = self.entries[file]
        for path in (f"snapshots/{self.revision}/{self.subfolder}{file}", f"blobs/{entry.blob}"):
            if self._cache.size(path) == entry.size:
                return path
        return None

    def _split_by_cache(self, batches: Batches) -> tuple[Batches, Batches]:
        """Returns what the cache holds of each batch, under its paths there, and the rest of each batch."""
        paths: dict[str, str | None] = {}
        cached_batches = []
        remote_batches = []
        for batch in batches:
            cached = []
            remote = []
            for extent in batch:
                if extent.file not in paths:
                    paths[extent.file] = self._path_in_cache(extent.file)
                path = paths[extent.file]
                if path:
                    cached.append(extent._replace(file=path))
                else:
                    remote.append(extent)
            cached_batches.append(cached)
            remote_batches.append(remote)
        return cached_batches, remote_batches

    def _is_unlimited(self, file: str) -> bool:
        """Returns whether requests for a file go to a signed URL, where they count against no rate limit.

        Reading a shard's header has shown how it is served. Any other file is taken to be served as the shards are.
        """
        if file in self.signed:
            return self.signed[file]
        return any(list(self.signed.values()))  # a copy, since other threads add to it

    def _headers(self) -> Mapping[str, str]:
        return self.lent_headers or hub_headers()

    def _fetch(self, wanted: Range) -> Generator[bytes]:
        file = wanted.file
        url = hf_hub_url(self.name, self.subfolder + file, revision=self.revision, endpoint=self.endpoint)
        remote = self._remote_files.setdefault(file, RemoteFile(url, self.files[file], self.label(file)))
        with explaining_errors(self.name, remote.label):
            yield from remote.fetch(wanted, self._headers)
        if remote.location:
            self.signed[file] = remote.location != url

    def _fetch_in_run(self, wanted: Range) -> Generator[bytes]:
        """Fetches a range once work has begun, when a refusal is a ResourceError so that finished shards are kept.

        Access that is lost in mid-run, as when a token expires, is not bad input.
        """
        try:
            yield from self._fetch(wanted)
        except InputError as error:
            raise ResourceError(str(error)) from error


def _as_walked_locally(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the files that a walk of a local copy finds, in its order, since the output's report names some."""

    def folders_of(file: str) -> list[str]:
        return file.split("/")[:-1]

    walked = {}
    for file in sorted(entries, key=lambda file: (folders_of(file), posixpath.basename(file))):
        if not any(is_skipped_folder(folder) for folder in folders_of(file)):
            walked[file] = entries[file]
    return walked
