"""Putting a verified output on the Hub: in one commit, or in several if it is past what one can hold."""

import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, constants, errors, get_session, get_token
from huggingface_hub.utils import disable_progress_bars, hf_raise_for_status, httpx  # type: ignore[attr-defined]
from huggingface_hub.utils.sha import git_hash

from qconvert.checkpoint.contents import INDEX_SUFFIX, STEMS, SUFFIX, is_weights
from qconvert.checkpoint.file_references import read_small
from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.side_files import CARD_FILE, QUANTIZATION_FILES
from qconvert.errors import InputError, QconvertError, ResourceError
from qconvert.hub.download import Repository
from qconvert.hub.http_requests import (
    LOG_IN,
    Entry,
    cause_of,
    hub_api,
    hub_headers,
    list_files,
    retried,
    status_of,
    understood,
)
from qconvert.io.console import audible
from qconvert.io.origin import Folder, Origin
from qconvert.output.overwrite import CONFIGS

LOADED_SUFFIXES = (".json", ".jinja", ".model")  # configs and tokenizers, which would pair with the new weights
# The Hub takes 25,000 files and 1 GB outside LFS in a commit, but times out sooner. These are the library's choices.
COMMIT_FILES, COMMIT_BYTES = 250, 100 << 20
INLINE_BYTES = 10 << 20  # a larger file goes to LFS
FOLDER_ENTRIES = 10_000


def check_push(
    repository: str,
    source: Origin,
    names: Collection[str],
    card: bytes | None,
    single: str | None,
    overwrite: bool,
    converted: bool,
) -> None:
    """Refuse, before any work, an upload that cannot succeed. `single` is the output's name if it is one file.

    Once all is `converted`, the model that is there may be this one, which `push` can tell.
    """
    flag = f"--push-to-hub {repository}"
    if not is_hub_id(repository):
        raise InputError(f"{flag}: name the repository as org/name.")
    if repository.lower() == source.name.lower():
        raise InputError(f"{flag} is the source, which is never written to. Choose another repository.")
    for folder, count in Counter(map(posixpath.dirname, set(names))).most_common(1):
        if count > FOLDER_ENTRIES:
            raise InputError(
                f"{flag}: {folder or 'the output'} would hold {count:,} files, and the Hub takes {FOLDER_ENTRIES:,} in "
                "a folder. Use a larger --max-shard-size, or fewer side files."
            )
    if constants.is_offline_mode():
        raise InputError(f"{flag} needs the network, and HF_HUB_OFFLINE is set. Unset it.")
    if get_token() is None:
        raise InputError(f"{flag} needs a token with write access: {LOG_IN}.")
    try:
        files: Mapping[str, Entry] = {}
        with suppress(errors.RepositoryNotFoundError):  # first, since only this request has a timeout
            files = list_files(repository, constants.DEFAULT_REVISION, patient=False)[1]
        _check_access(repository)
        if card is not None and (overwrite or CARD_FILE not in files):
            _check_card(flag, card)
    except (errors.HfHubHTTPError, httpx.HTTPError) as error:
        if status_of(error) in (401, 403):
            raise _no_access(repository, cause_of(error)) from error
        raise ResourceError(f"{flag}: {constants.ENDPOINT} cannot be reached ({cause_of(error)}).") from error
    if _weights(files, single) and not (overwrite or converted):
        raise _occupied(repository)


def _check_card(flag: str, card: bytes) -> None:
    """As the commit would. `RepoCard.validate` sends a rewritten card, and has no timeout."""
    try:
        asked = {"content": card.decode(), "repoType": "model"}
    except UnicodeDecodeError:
        raise InputError(f"{flag}: the model card, {CARD_FILE}, is not UTF-8 text. Correct it.") from None

    def ask() -> None:
        url, timeout = f"{constants.ENDPOINT}/api/validate-yaml", constants.HF_HUB_ETAG_TIMEOUT
        hf_raise_for_status(get_session().post(url, json=asked, headers=hub_headers(), timeout=timeout))

    try:
        retried(ask)
    except errors.BadRequestError as error:
        with understood():
            faults = "; ".join(each["message"] for each in error.response.json().get("errors", ())) or cause_of(error)
        raise InputError(f"{flag}: the Hub refuses the metadata in {CARD_FILE} ({faults}). Correct it.") from error


def _check_access(repository: str) -> None:
    with understood():
        user = retried(hub_api().whoami)
        role = user.get("auth", {}).get("accessToken", {}).get("role")
        writers = [org["name"] for org in user.get("orgs", ()) if org.get("roleInOrg") != "read"]
        owners = {name.lower() for name in (user["name"], *writers)}
    if role == "read":
        raise _no_access(repository, "it is read-only")
    try:
        retried(lambda: hub_api().auth_check(repository, write=True))
    except errors.RepositoryNotFoundError:
        if (owner := repository.partition("/")[0]).lower() not in owners:
            raise _no_access(repository, f"{user['name']} cannot create repositories under {owner}") from None


def _no_access(repository: str, why: str) -> InputError:
    return InputError(f"--push-to-hub {repository}: the token cannot write there ({why}). With one that can, {LOG_IN}.")


def _occupied(repository: str) -> InputError:
    return InputError(f"{repository} holds a model already. Pass --overwrite to replace it, or choose another name.")


def _weights(files: Mapping[str, object], single: str | None) -> set[str]:
    """The weights and indexes that an output displaces. A file that no loader looks for displaces only its namesake."""
    if single and single.removesuffix(SUFFIX) not in STEMS:
        return {single} & files.keys()
    return set(filter(is_weights, files))


def push(
    repository: str,
    output: Path,
    single: str | None,
    overwrite: bool,
    message: str,
    quiet: bool,
    correct_card: Callable[[bytes], bytes],
) -> str:
    """Returns the commit. Every failure is a ResourceError, after which the staged shards are kept for another try.

    `correct_card` takes what was true only of the replaced weights out of a card that stays in the repository.
    """
    paths = {single: output} if single else {file: output / file for file in Folder(output).files}
    with _resumable(repository), disable_progress_bars() if quiet else audible():
        additions = {file: CommitOperationAdd(file, path) for file, path in paths.items()}
        return retried(lambda: _commit(repository, additions, single, overwrite, message, correct_card))


def _commit(
    repository: str,
    additions: Mapping[str, CommitOperationAdd],
    single: str | None,
    overwrite: bool,
    message: str,
    correct_card: Callable[[bytes], bytes],
) -> str:
    api = hub_api()
    api.create_repo(repository, private=True, exist_ok=True)
    head, present = list_files(repository, constants.DEFAULT_REVISION)
    earlier = _weights(present, single)
    there = {file for file in additions.keys() & present.keys() if _is_same(additions[file], present[file])}
    if earlier and not overwrite:
        # These weights may be ours: the answer to the last commit was lost, or only the first of several were made.
        are_ours = earlier <= there
        if are_ours and additions.keys() <= present.keys():
            return head
        if not are_ours or any(map(_opens_a_model, present.keys() - there)):
            raise _occupied(repository)
    stale = set(earlier)
    if earlier and not single and overwrite:
        stale |= {file for file in present if posixpath.basename(file) in QUANTIZATION_FILES}
        stale |= {file for file in present if "/" not in file and file.endswith(LOADED_SUFFIXES)}
    stale -= additions.keys()
    new = {file for file in additions.keys() - there if overwrite or file != CARD_FILE or file not in present}
    if earlier and overwrite and not single and CARD_FILE in present and CARD_FILE not in additions:
        card = read_small(Repository(repository, head, present), CARD_FILE)
        if card and (corrected := correct_card(card)) != card:
            additions = {**additions, CARD_FILE: CommitOperationAdd(CARD_FILE, corrected)}
            new.add(CARD_FILE)
    commits = list(_commits(stale, new, additions))
    if len(commits) > 1:  # so that no loader finds a model there until it is whole
        keys = set(filter(_opens_a_model, additions))
        commits = list(_commits(stale | (keys & present.keys()), new | keys, additions))
    uploads = [each for commit in commits for each in commit if isinstance(each, CommitOperationAdd)]
    # Or else the repository's .gitignore would silently drop files from the commit.
    api.preupload_lfs_files(repository, uploads, free_memory=False, gitignore_content="")
    for number, operations in enumerate(commits, 1):
        title = message + f" (part {number} of {len(commits)})" * (len(commits) > 1)
        fresh = list(map(copy, operations))  # the library commits an operation only once
        head = api.create_commit(repository, fresh, commit_message=title, parent_commit=head).oid
    return head


def _commits(
    stale: Collection[str], new: Collection[str], additions: Mapping[str, CommitOperationAdd]
) -> Iterator[list[CommitOperationAdd | CommitOperationDelete]]:
    """What loaders open first leaves first and arrives last, and is never deleted and added in one commit."""
    leaving = [CommitOperationDelete(file, is_folder=False) for file in sorted(stale, key=_arrival, reverse=True)]
    commit: list[CommitOperationAdd | CommitOperationDelete] = []
    files, total = set[str](), 0
    for operation in leaving + [additions[file] for file in sorted(new, key=_arrival)]:
        file, size = operation.path_in_repo, 0
        if isinstance(operation, CommitOperationAdd) and not file.endswith(SUFFIX):
            size = min(operation.upload_info.size, INLINE_BYTES)
        if commit and (len(commit) == COMMIT_FILES or total + size > COMMIT_BYTES or file in files):
            yield commit
            commit, files, total = [], set(), 0
        commit.append(operation)
        files.add(file)
        total += size
    if commit:
        yield commit


def _opens_a_model(file: str) -> bool:
    return file in CONFIGS or file.endswith(INDEX_SUFFIX)


def _arrival(file: str) -> tuple[bool, bool, str]:
    return file in CONFIGS, _opens_a_model(file), file


def _is_same(addition: CommitOperationAdd, entry: Entry) -> bool:
    """The Hub names a file in LFS by its SHA-256, and any other as Git does."""
    if addition.upload_info.size != entry.size:
        return False
    if len(entry.blob) == 64 or entry.size > INLINE_BYTES:
        return addition.upload_info.sha256.hex() == entry.blob
    with addition.as_file() as file:
        return git_hash(file.read()) == entry.blob


@contextmanager
def _resumable(repository: str) -> Generator[None]:
    try:
        yield
    except (QconvertError, OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
        cause = cause_of(error.__cause__ or error if isinstance(error, RuntimeError) else error)
        raise ResourceError(
            f"The upload to {repository} failed: {cause}. The shards are kept, so running again does not convert again."
        ) from None  # the library's error quotes a signed URL
