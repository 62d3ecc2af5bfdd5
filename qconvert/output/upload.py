"""Putting a verified output on the Hub: in one commit, or in several if it is past what one can hold."""

import posixpath
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants
from huggingface_hub.utils import disable_progress_bars, httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.sha import git_hash

from qconvert.checkpoint.contents import INDEX_SUFFIX, STEMS, SUFFIX, is_weights
from qconvert.checkpoint.file_references import read_small
from qconvert.checkpoint.side_files import CARD_FILE, QUANTIZATION_FILES
from qconvert.errors import InputError, QconvertError, ResourceError
from qconvert.hub.http_requests import Entry, cause_of, hub_api, list_files, retried
from qconvert.hub.repository import Repository
from qconvert.io.console import audible
from qconvert.io.origin import Folder
from qconvert.output.reserved_names import CONFIGS

LOADED_SUFFIXES = (".json", ".jinja", ".model")  # configs and tokenizers, which would pair with the new weights
# The Hub takes 25,000 files and 1 GB outside LFS in a commit, but times out sooner. These are the library's choices.
COMMIT_FILES = 250
COMMIT_BYTES = 100 << 20
INLINE_BYTES = 10 << 20  # a larger file goes to LFS
_SHA256_DIGITS = 64

Commit = list[CommitOperationAdd | CommitOperationDelete]


@dataclass(frozen=True)
class _Upload:
    """What `push` was asked to do, which is the same for every attempt."""

    repository: str
    additions: Mapping[str, CommitOperationAdd]  # for every file of the output
    single: str | None
    overwrite: bool
    message: str
    correct_card: Callable[[bytes], bytes]


def push(
    repository: str,
    output: Path,
    single: str | None,
    overwrite: bool,
    message: str,
    quiet: bool,
    correct_card: Callable[[bytes], bytes],
) -> str:
    """Uploads an output, and returns the hash of the last commit. `single` is the output's name if it is one file.

    `correct_card` takes what was true only of the replaced weights out of a card that stays in the repository.
    Every failure is a ResourceError, after which the staged shards are kept for another try.
    """
    paths = {single: output} if single else {file: output / file for file in Folder(output).files}
    progress_bars = disable_progress_bars if quiet else audible
    with _as_resource_error(repository), progress_bars():
        additions = {file: CommitOperationAdd(file, path) for file, path in paths.items()}
        upload = _Upload(repository, additions, single, overwrite, message, correct_card)
        return retried(lambda: _attempt(upload))


def displaced_weights(remote_files: Collection[str], single: str | None) -> set[str]:
    """Returns the weights and indexes in a repository that an output displaces.

    One file under a name that no loader looks for displaces only its namesake.
    """
    if single and single.removesuffix(SUFFIX) not in STEMS:
        return {single} if single in remote_files else set()
    return {file for file in remote_files if is_weights(file)}


def occupied_error(repository: str) -> InputError:
    return InputError(f"{repository} holds a model already. Pass --overwrite to replace it, or choose another name.")


def _attempt(upload: _Upload) -> str:
    """Makes whatever commits the repository still lacks, and returns the hash of its head."""
    api = hub_api()
    api.create_repo(upload.repository, private=True, exist_ok=True)
    head, remote_files = list_files(upload.repository, constants.DEFAULT_REVISION)
    additions = dict(upload.additions)
    old_weights = displaced_weights(remote_files, upload.single)
    shared_names = additions.keys() & remote_files.keys()
    unchanged = {file for file in shared_names if _has_same_content(additions[file], remote_files[file])}

    if old_weights and not upload.overwrite:
        # These weights may be ours: the answer to the last commit was lost, or only the first of several were made.
        if not old_weights <= unchanged:
            raise occupied_error(upload.repository)
        if additions.keys() <= remote_files.keys():
            return head
        if any(_opens_a_model(file) for file in remote_files.keys() - unchanged):
            raise occupied_error(upload.repository)

    to_delete = set(old_weights)
    to_add = additions.keys() - unchanged
    if CARD_FILE in remote_files and not upload.overwrite:
        to_add.discard(CARD_FILE)
    if old_weights and upload.overwrite and not upload.single:
        to_delete.update(file for file in remote_files if _belongs_with_weights(file))
        card = _corrected_card(upload, head, remote_files)
        if card is not None:
            additions[CARD_FILE] = CommitOperationAdd(CARD_FILE, card)
            to_add.add(CARD_FILE)
    to_delete -= additions.keys()

    commits = _plan_commits(to_delete, to_add, additions)
    if len(commits) > 1:
        # Even unchanged configs and indexes are deleted and added again, so no loader finds a model until it is whole.
        entry_points = {file for file in additions if _opens_a_model(file)}
        to_delete |= entry_points & remote_files.keys()
        commits = _plan_commits(to_delete, to_add | entry_points, additions)
    return _make_commits(api, upload, commits, head)


def _has_same_content(addition: CommitOperationAdd, entry: Entry) -> bool:
    """Compares a local file with one on the Hub, which names a file in LFS by its SHA-256 and any other as Git does."""
    if addition.upload_info.size != entry.size:
        return False
    if len(entry.blob) == _SHA256_DIGITS or entry.size > INLINE_BYTES:
        return addition.upload_info.sha256.hex() == entry.blob
    with addition.as_file() as file:
        return git_hash(file.read()) == entry.blob


def _belongs_with_weights(file: str) -> bool:
    """Returns whether a file in the repository would be wrong beside other weights."""
    if posixpath.basename(file) in QUANTIZATION_FILES:
        return True
    return "/" not in file and file.endswith(LOADED_SUFFIXES)


def _corrected_card(upload: _Upload, head: str, remote_files: Mapping[str, Entry]) -> bytes | None:
    """Returns the repository's own card as it should now read, or None if it needs no change or is being replaced."""
    if CARD_FILE not in remote_files or CARD_FILE in upload.additions:
        return None
    card = read_small(Repository(upload.repository, head, remote_files), CARD_FILE)
    if not card:
        return None
    corrected = upload.correct_card(card)
    return corrected if corrected != card else None


def _plan_commits(
    to_delete: Collection[str], to_add: Collection[str], additions: Mapping[str, CommitOperationAdd]
) -> list[Commit]:
    """Divides the changes into commits that are each within the limits.

    What loaders open first leaves first and arrives last, and is never deleted and added in one commit.
    """
    operations: Commit = []
    for file in sorted(to_delete, key=_arrival_order, reverse=True):
        operations.append(CommitOperationDelete(file, is_folder=False))
    for file in sorted(to_add, key=_arrival_order):
        operations.append(additions[file])

    commits: list[Commit] = []
    files_in_commit: set[str] = set()
    bytes_in_commit = 0
    for operation in operations:
        size = _inline_size(operation)
        is_full = len(files_in_commit) == COMMIT_FILES or bytes_in_commit + size > COMMIT_BYTES
        if not commits or is_full or operation.path_in_repo in files_in_commit:
            commits.append([])
            files_in_commit = set()
            bytes_in_commit = 0
        commits[-1].append(operation)
        files_in_commit.add(operation.path_in_repo)
        bytes_in_commit += size
    return commits


def _inline_size(operation: CommitOperationAdd | CommitOperationDelete) -> int:
    """Returns the most bytes that an operation can put in the commit itself, outside LFS."""
    if isinstance(operation, CommitOperationDelete) or operation.path_in_repo.endswith(SUFFIX):
        return 0
    return min(operation.upload_info.size, INLINE_BYTES)


def _make_commits(api: HfApi, upload: _Upload, commits: list[Commit], head: str) -> str:
    """Uploads the large files, makes each commit on top of the one before, and returns the hash of the last."""
    additions = []
    for commit in commits:
        additions += [operation for operation in commit if isinstance(operation, CommitOperationAdd)]
    # Without the empty `gitignore_content`, the repository's .gitignore would silently drop files from the commit.
    api.preupload_lfs_files(upload.repository, additions, free_memory=False, gitignore_content="")
    for number, commit in enumerate(commits, start=1):
        title = upload.message
        if len(commits) > 1:
            title += f" (part {number} of {len(commits)})"
        operations = [copy(operation) for operation in commit]  # the library commits an operation only once
        head = api.create_commit(upload.repository, operations, commit_message=title, parent_commit=head).oid
    return head


def _opens_a_model(file: str) -> bool:
    """Returns whether a file is a config or an index, from which a loader finds the rest."""
    return file in CONFIGS or file.endswith(INDEX_SUFFIX)


def _arrival_order(file: str) -> tuple[bool, bool, str]:
    """Returns a key that sorts indexes after other files, and configs last."""
    return file in CONFIGS, _opens_a_model(file), file


@contextmanager
def _as_resource_error(repository: str) -> Generator[None]:
    """Turns any failure of an upload into a ResourceError, which is the kind after which a stage keeps its shards."""
    try:
        yield
    except (QconvertError, OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
        cause = cause_of(error)
        if isinstance(error, RuntimeError) and error.__cause__:  # the library wraps the failure of one file's upload
            cause = cause_of(error.__cause__)
        raise ResourceError(
            f"The upload to {repository} failed: {cause}. The shards are kept, so running again does not convert again."
        ) from None  # the library's error quotes a signed URL
