"""Requests to the Hub: retried, checked, and explained when they fail."""

import logging
import re
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    httpx,
    paginate,
    parse_ratelimit_headers,
)

from qconvert.errors import InputError, ResourceError
from qconvert.io import limits

R = TypeVar("R")

# These three are as in the library's own downloads.
RETRIES = 5
FIRST_WAIT = 1.0  # seconds
MAX_BACKOFF = 8  # the wait doubles, up to this many times the first

TRANSIENT_STATUSES = (408, 412, 429, *range(500, 600))  # 412: the branch moved during a commit
DROPPED_CONNECTION = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Entry(NamedTuple):
    """A file in the listing of a repository."""

    size: int
    blob: str  # the hash of its content, under which the cache keeps it


def hub_api() -> HfApi:
    return HfApi(library_name="qconvert")


def hub_headers() -> dict[str, str]:
    """Returns the headers of a request to the Hub, which include the user's token."""
    return build_hf_headers(library_name="qconvert")


def retried(call: Callable[[], R], patient: bool = True) -> R:
    """Returns the result of a call, which is tried again after a transient failure. `HfApi` tries most only once.

    Unless `patient`, a host that does not answer at all is given up on at once.
    """
    transient_errors = httpx.TransportError if patient else DROPPED_CONNECTION
    failures = 0
    while True:
        try:
            return call()
        except (errors.HfHubHTTPError, httpx.TransportError) as error:
            is_transient = status_of(error) in TRANSIENT_STATUSES or isinstance(error, transient_errors)
            if failures == RETRIES or not is_transient:
                raise
            backoff = FIRST_WAIT * min(2**failures, MAX_BACKOFF)
            seconds = _requested_wait(error) or backoff
            logging.getLogger(__name__).warning("The Hub: %s. Trying again in %g s.", cause_of(error), seconds)
        time.sleep(seconds)
        failures += 1


def _requested_wait(error: Exception) -> int | None:
    """Returns the seconds that the server asks us to wait and one more, or None if it does not say."""
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    rate_limit = parse_ratelimit_headers(error.response.headers)
    if rate_limit and not rate_limit.remaining:
        return rate_limit.reset_in_seconds + 1
    retry_after = error.response.headers.get("retry-after", "")
    return int(retry_after) + 1 if retry_after.isdecimal() else None


def list_files(repository: str, revision: str, patient: bool = True) -> tuple[str, dict[str, Entry]]:
    """Returns the commit that a revision names now, and its files. `patient` is as for `retried`."""
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    files: dict[str, Entry] = {}
    with parsing_answer():
        model = retried(lambda: hub_api().model_info(repository, revision=revision, timeout=timeout), patient)
        commit = _first_hash(model.sha or "")
        # `HfApi.list_repo_tree` takes no timeout, and waits for ever on a server that stalls.
        tree_url = f"{constants.ENDPOINT}/api/models/{repository}/tree/{commit}"
        for row in paginate(tree_url, {"recursive": True}, hub_headers(), timeout):
            if row["type"] != "file":
                continue
            file = row["path"]
            if not _is_plain_path(file):
                raise InputError(f"{repository} lists {file!r}, which is not a plain path inside it. Use another copy.")
            if len(files) == limits.FILES:
                raise InputError(f"{repository} holds more than the limit of {limits.FILES:,} files.")
            stored = row.get("lfs") or row
            files[file] = Entry(int(row["size"]), _first_hash(stored["oid"], row["oid"]))
    return commit, files


def _is_plain_path(file: str) -> bool:
    """Returns whether a listed path is safe to use as a local one: printable, relative and with no way out."""
    return file.isprintable() and "\\" not in file and {"", ".", ".."}.isdisjoint(file.split("/"))


def _first_hash(*texts: str) -> str:
    """Returns the first text that is a hash. The Hub masks some in a gated repository, and they go into paths."""
    for text in texts:
        if re.fullmatch("[0-9a-f]{40,64}", text):
            return text
    raise ValueError(f"{texts[0]!r} is not a hash")


@contextmanager
def parsing_answer() -> Generator[None]:
    """Turns a failure to parse an answer into an HTTP error. The answer may be a proxy's page and not the Hub's."""
    try:
        yield
    except errors.HfHubHTTPError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise httpx.DecodingError("it does not answer as the Hub does") from error


def status_of(error: Exception) -> int | None:
    """Returns the HTTP status of a failed request, or None if there was no answer."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def cause_of(error: BaseException) -> str:
    """Returns why a request failed, in a few words and without a URL, which may be signed."""
    if isinstance(error, errors.HfHubHTTPError):
        reason = error.server_message or error.response.reason_phrase
        return f"HTTP {error.response.status_code} {reason}".rstrip(". ")
    return str(error).rstrip(".") or type(error).__name__


@contextmanager
def explaining_errors(repository: str, subject: str) -> Generator[None]:
    """Turns the library's errors into ours. They are not chained, since they quote URLs, which may be signed."""
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(
            f"{repository} is gated. Ask for access at {constants.ENDPOINT}/{repository}, then {LOG_IN}."
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{subject}: there is no such revision. Give a branch, a tag or a commit.") from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{repository} is neither a local path nor a model on the Hub. Check the name; if it is private, {LOG_IN}."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise InputError(f"{subject} is not in the cache, and HF_HUB_OFFLINE is set. Unset it.") from None
    except (errors.HfHubHTTPError, httpx.HTTPError) as error:
        if status_of(error) in (401, 403, 404):
            refusal = f"{subject} is not a local path, and the Hub refuses it ({cause_of(error)})"
            raise InputError(f"{refusal}. Check the name, or {LOG_IN}.") from None
        raise ResourceError(
            f"{subject}: the download failed ({cause_of(error)}). Run the same command again: it resumes."
        ) from None
