"""Putting a verified output on the Hub, in one commit."""

import posixpath
from collections.abc import Generator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, constants, errors, get_token
from huggingface_hub.utils import disable_progress_bars, httpx  # type: ignore[attr-defined]

from qconvert.errors import InputError, QconvertError, ResourceError
from qconvert.storage.checkpoint import STEMS, SUFFIX, is_weights
from qconvert.storage.hub_http import LOG_IN, Entry, cause_of, hub_api, list_files, retried, status_of, understood
from qconvert.storage.locate import is_hub_id
from qconvert.storage.origin import Folder, Origin
from qconvert.storage.sides import QUANTIZATION_FILES

CARD = "README.md"
LOADED_SUFFIXES = (".json", ".jinja", ".model")  # configs and tokenizers, which would pair with the new weights


def check_push(repository: str, source: Origin, single: str | None, overwrite: bool) -> None:
    """Refuse, before any work, an upload that cannot succeed. `single` is the output's name if it is one file."""
    flag = f"--push-to-hub {repository}"
    if not is_hub_id(repository):
        raise InputError(f"{flag}: name the repository as org/name.")
    if repository.lower() == source.name.lower():
        raise InputError(f"{flag} is the source, which is never written to. Choose another repository.")
    if constants.is_offline_mode():
        raise InputError(f"{flag} needs the network, and HF_HUB_OFFLINE is set. Unset it.")
    if get_token() is None:
        raise InputError(f"{flag} needs a token with write access: {LOG_IN}.")
    try:
        files: Mapping[str, Entry] = {}
        with suppress(errors.RepositoryNotFoundError):  # first, since only this request has a timeout
            files = list_files(repository, constants.DEFAULT_REVISION, patient=False)[1]
        _check_access(repository)
    except (errors.HfHubHTTPError, httpx.HTTPError) as error:
        if status_of(error) in (401, 403):
            raise _no_access(repository, cause_of(error)) from error
        raise ResourceError(f"{flag}: {constants.ENDPOINT} cannot be reached ({cause_of(error)}).") from error
    if _weights(files, single) and not overwrite:
        raise _occupied(repository)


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


def push(repository: str, output: Path, single: str | None, overwrite: bool, message: str, quiet: bool) -> str:
    """Returns the commit. Every failure is a ResourceError, after which the staged shards are kept for another try."""
    paths = {single: output} if single else {file: output / file for file in Folder(output).files}
    with _resumable(repository), disable_progress_bars() if quiet else nullcontext():
        additions = {file: CommitOperationAdd(file, path) for file, path in paths.items()}
        return retried(lambda: _commit(repository, additions, single, overwrite, message))


def _commit(
    repository: str, additions: Mapping[str, CommitOperationAdd], single: str | None, overwrite: bool, message: str
) -> str:
    api = hub_api()
    api.create_repo(repository, private=True, exist_ok=True)
    head, present = list_files(repository, constants.DEFAULT_REVISION)
    earlier = _weights(present, single)
    if earlier and not overwrite:
        if _has_arrived(additions, present, earlier):
            return head
        raise _occupied(repository)
    stale = set(earlier)
    if earlier and not single:
        stale |= {file for file in present if posixpath.basename(file) in QUANTIZATION_FILES}
        stale |= {file for file in present if "/" not in file and file.endswith(LOADED_SUFFIXES)}
    new = [addition for file, addition in additions.items() if overwrite or file != CARD or file not in present]
    # Or else the repository's .gitignore would silently drop files from the commit.
    api.preupload_lfs_files(repository, new, free_memory=False, gitignore_content="")
    deletions = [CommitOperationDelete(file, is_folder=False) for file in sorted(stale - additions.keys())]
    return api.create_commit(repository, [*deletions, *new], commit_message=message, parent_commit=head).oid


def _has_arrived(additions: Mapping[str, CommitOperationAdd], present: Mapping[str, Entry], weights: set[str]) -> bool:
    """Whether the model there is this one: its commit was made, and the answer to it was lost."""
    return weights <= additions.keys() <= present.keys() and all(
        additions[file].upload_info.sha256.hex() == present[file].blob for file in weights if file.endswith(SUFFIX)
    )


@contextmanager
def _resumable(repository: str) -> Generator[None]:
    try:
        yield
    except (QconvertError, OSError, RuntimeError, ValueError, httpx.HTTPError) as error:
        cause = cause_of(error.__cause__ or error if isinstance(error, RuntimeError) else error)
        raise ResourceError(
            f"The upload to {repository} failed: {cause}. The shards are kept, so running again does not convert again."
        ) from error
