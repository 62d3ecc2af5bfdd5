"""Checks made before any work, that an upload to the Hub can succeed and will replace no model by mistake."""

import posixpath
from collections import Counter
from collections.abc import Collection, Mapping

from huggingface_hub import constants, errors, get_session, get_token
from huggingface_hub.utils import hf_raise_for_status, httpx  # type: ignore[attr-defined]

from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.side_files import CARD_FILE
from qconvert.errors import InputError, ResourceError
from qconvert.hub.http_requests import (
    LOG_IN,
    Entry,
    cause_of,
    hub_api,
    hub_headers,
    list_files,
    parsing_answer,
    retried,
    status_of,
)
from qconvert.io.origin import Origin
from qconvert.output.upload import displaced_weights, occupied_error

FOLDER_ENTRIES = 10_000  # the most that the Hub takes in one folder


def check_push(
    repository: str,
    source: Origin,
    names: Collection[str],
    card: bytes | None,
    single: str | None,
    overwrite: bool,
    converted: bool,
) -> None:
    """Raises if an output with the files `names` and this model card cannot be uploaded.

    `single` is the output's name if it is one file. `converted` says that an earlier run finished every shard, so the
    model in the repository may be this one, which `push` can tell.
    """
    flag = f"--push-to-hub {repository}"
    if not is_hub_id(repository):
        raise InputError(f"{flag}: name the repository as org/name.")
    if repository.lower() == source.name.lower():
        raise InputError(f"{flag} is the source, which is never written to. Choose another repository.")
    _check_folder_sizes(flag, names)
    if constants.is_offline_mode():
        raise InputError(f"{flag} needs the network, and HF_HUB_OFFLINE is set. Unset it.")
    if get_token() is None:
        raise InputError(f"{flag} needs a token with write access: {LOG_IN}.")
    try:
        remote_files = _existing_files(repository)  # first, since only this request has a timeout
        _check_access(repository)
        if card is not None and (overwrite or CARD_FILE not in remote_files):
            _check_card(flag, card)
    except (errors.HfHubHTTPError, httpx.HTTPError) as error:
        if status_of(error) in (401, 403):
            raise _no_access(repository, cause_of(error)) from error
        raise ResourceError(f"{flag}: {constants.ENDPOINT} cannot be reached ({cause_of(error)}).") from error
    if displaced_weights(remote_files, single) and not (overwrite or converted):
        raise occupied_error(repository)


def _check_folder_sizes(flag: str, files: Collection[str]) -> None:
    counts = Counter(posixpath.dirname(file) for file in set(files))
    for folder, count in counts.most_common():
        if count > FOLDER_ENTRIES:
            raise InputError(
                f"{flag}: {folder or 'the output'} would hold {count:,} files, and the Hub takes {FOLDER_ENTRIES:,} in "
                "a folder. Use a larger --max-shard-size, or fewer side files."
            )


def _existing_files(repository: str) -> Mapping[str, Entry]:
    """Returns the files of a repository, or none if it has yet to be created."""
    try:
        _, files = list_files(repository, constants.DEFAULT_REVISION, patient=False)
    except errors.RepositoryNotFoundError:
        return {}
    return files


def _check_access(repository: str) -> None:
    """Raises unless the token can write to the repository, or create it."""
    with parsing_answer():
        user = retried(hub_api().whoami)
        token_role = user.get("auth", {}).get("accessToken", {}).get("role")
        organizations = [org["name"] for org in user.get("orgs", ()) if org.get("roleInOrg") != "read"]
        writable_namespaces = {name.lower() for name in (user["name"], *organizations)}
    if token_role == "read":
        raise _no_access(repository, "it is read-only")
    try:
        retried(lambda: hub_api().auth_check(repository, write=True))
    except errors.RepositoryNotFoundError:
        namespace = repository.partition("/")[0]
        if namespace.lower() not in writable_namespaces:
            raise _no_access(repository, f"{user['name']} cannot create repositories under {namespace}") from None


def _no_access(repository: str, why: str) -> InputError:
    return InputError(f"--push-to-hub {repository}: the token cannot write there ({why}). With one that can, {LOG_IN}.")


def _check_card(flag: str, card: bytes) -> None:
    """Has the Hub validate a model card's metadata, as the commit would.

    The library's `RepoCard.validate` is not used, since it sends a rewritten card and has no timeout.
    """
    try:
        body = {"content": card.decode(), "repoType": "model"}
    except UnicodeDecodeError:
        raise InputError(f"{flag}: the model card, {CARD_FILE}, is not UTF-8 text. Correct it.") from None

    def validate() -> None:
        url = f"{constants.ENDPOINT}/api/validate-yaml"
        response = get_session().post(url, json=body, headers=hub_headers(), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        hf_raise_for_status(response)

    try:
        retried(validate)
    except errors.BadRequestError as error:
        with parsing_answer():
            messages = [fault["message"] for fault in error.response.json().get("errors", ())]
            faults = "; ".join(messages) or cause_of(error)
        raise InputError(f"{flag}: the Hub refuses the metadata in {CARD_FILE} ({faults}). Correct it.") from error
