"""Requests to the Hub: retried, checked, and explained when they fail.

The library's client drops the token when a redirect leaves the host.
"""

import re
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    http_stream_backoff,
    httpx,
    paginate,
)

from qconvert.errors import InputError, ResourceError
from qconvert.storage import limits
from qconvert.storage.spool import Range, Sink

RETRIES, FIRST_WAIT = 5, 1.0  # the library's own
CONNECT_SECONDS = 5
TRANSIENT = (408, 429, *range(500, 600))
DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Entry(NamedTuple):
    size: int
    blob: str  # the hash of its content, under which the cache keeps it


def hub_headers() -> dict[str, str]:
    return build_hf_headers(library_name="qconvert")


def back_off(failures: int) -> None:
    """The library's schedule, for the failures that it leaves to its caller."""
    time.sleep(FIRST_WAIT * min(2 ** (failures - 1), 8))


def ask(path: str, patient: bool = True) -> httpx.Response:
    """GET from the API. Unless `patient`, a host that does not answer at all is given up on at once."""
    response: httpx.Response = http_backoff(
        "GET",
        f"{constants.ENDPOINT}/api/{path}",
        headers=hub_headers(),
        timeout=httpx.Timeout(constants.HF_HUB_ETAG_TIMEOUT, connect=CONNECT_SECONDS),
        retry_on_exceptions=httpx.TransportError if patient else DROPPED,
        retry_on_status_codes=TRANSIENT,
        max_retries=RETRIES,
        base_wait_time=FIRST_WAIT,
    )
    hf_raise_for_status(response)
    return response


def list_files(repository: str, revision: str, patient: bool = True) -> tuple[str, dict[str, Entry]]:
    """The commit that a revision names now, and its files."""
    with understood():
        commit = ask(f"models/{repository}/revision/{quote(revision, safe='')}", patient).json()["sha"]
        tree = f"{constants.ENDPOINT}/api/models/{repository}/tree/{_hash(commit)}"
        return commit, dict(
            _entries(repository, paginate(tree, {"recursive": True}, hub_headers(), constants.HF_HUB_ETAG_TIMEOUT))
        )


def _entries(repository: str, rows: Any) -> Iterator[tuple[str, Entry]]:
    for count, row in enumerate(row for row in rows if row["type"] == "file"):
        file = row["path"]
        if not file.isprintable() or "\\" in file or {"", ".", ".."} & set(file.split("/")):
            raise InputError(f"{repository} lists {file!r}, which is not a plain path inside it. Use another copy.")
        if count == limits.FILES:
            raise InputError(f"{repository} holds more than the limit of {limits.FILES:,} files.")
        yield file, Entry(int(row["size"]), _hash((row.get("lfs") or row)["oid"], row["oid"]))


def _hash(*texts: str) -> str:
    """The first that is one: the Hub masks some in a gated repository. Hashes become parts of paths."""
    for text in texts:
        if re.fullmatch("[0-9a-f]{40,64}", text):
            return text
    raise ValueError(f"{texts[0]!r} is not a hash")


@contextmanager
def understood() -> Generator[None]:
    """Around the reading of an answer, which may be a proxy's page and not the Hub's."""
    try:
        yield
    except errors.HfHubHTTPError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise httpx.DecodingError("it does not answer as the Hub does") from error


def status_of(error: Exception) -> int | None:
    """None if there was no answer."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def cause_of(error: BaseException) -> str:
    """In a few words, and without a URL, which may be signed."""
    if isinstance(error, errors.HfHubHTTPError):
        return f"HTTP {error.response.status_code} {error.server_message or error.response.reason_phrase}".rstrip(". ")
    return str(error).rstrip(".") or type(error).__name__


@contextmanager
def explained(repository: str, subject: str) -> Generator[None]:
    """Turns the library's errors into ours."""
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Ask for access at {constants.ENDPOINT}/{repository}, then {LOG_IN}."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{subject}: there is no such revision. Give a branch, a tag or a commit.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{repository} is neither a local path nor a model on the Hub. Check the name; if it is private, {LOG_IN}."
        ) from error
    except errors.OfflineModeIsEnabled as error:
        raise InputError(f"{subject} is not in the cache, and HF_HUB_OFFLINE is set. Unset it.") from error
    except (errors.HfHubHTTPError, httpx.HTTPError) as error:
        if status_of(error) in (401, 403, 404):
            refusal = f"{subject} is not a local path, and the Hub refuses it ({cause_of(error)})"
            raise InputError(f"{refusal}. Check the name, or {LOG_IN}.") from error
        raise ResourceError(
            f"{subject}: the download failed ({cause_of(error)}). Run the same command again: it resumes."
        ) from error


class RemoteFile:
    """It remembers where the Hub redirected to, since the Hub limits requests and its storage does not."""

    def __init__(self, url: str, size: int, label: str) -> None:
        self.url, self.size, self.label = url, size, label
        self._signed: str | None = None

    def fetch(self, wanted: Range, sink: Sink, headers: Mapping[str, str]) -> None:
        """A body that ends early is taken up where it stopped."""
        done = failures = 0
        while done < wanted.size:
            before, cause = done, "the server sent less than it was asked for"
            with self._open(wanted.offset + done, wanted.offset + wanted.size - 1, headers) as response:
                try:
                    for chunk in response.iter_bytes():
                        if done + len(chunk) > wanted.size:
                            raise self._no_ranges("sent more than it was asked for")
                        sink(done, chunk)
                        done += len(chunk)
                except httpx.TransportError as error:
                    cause = cause_of(error)
            if done > before:
                failures = 0
            elif (failures := failures + 1) > RETRIES:
                raise httpx.ReadError(cause)
            else:
                back_off(failures)

    @contextmanager
    def _open(self, first: int, last: int, headers: Mapping[str, str]) -> Generator[httpx.Response]:
        whole = (first, last) == (0, self.size - 1)
        plain = {"accept-encoding": "identity"} | ({} if whole else {"range": f"bytes={first}-{last}"})
        signed = [(self._signed, plain)] if self._signed else []
        for url, sent in (*signed, (self.url, {**headers, **plain})):
            with http_stream_backoff(
                "GET",
                url,
                headers=sent,
                timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
                # RuntimeError: another thread's failure to connect has just closed the shared client.
                retry_on_exceptions=(httpx.TransportError, RuntimeError),
                retry_on_status_codes=TRANSIENT,
                max_retries=RETRIES,
                base_wait_time=FIRST_WAIT,
            ) as response:
                if response.is_error and url != self.url:
                    continue  # the signature has expired
                hf_raise_for_status(response)
                if response.url.netloc != httpx.URL(self.url).netloc:
                    self._signed = str(response.url)
                self._check_range(response, first, whole)
                yield response
                return

    def _check_range(self, response: httpx.Response, first: int, whole: bool) -> None:
        if response.status_code != 206:
            if not whole:
                raise self._no_ranges("ignores requests for a range of bytes")
        elif not re.fullmatch(rf"bytes {first}-\d+/({self.size}|\*)", response.headers.get("content-range", "")):
            raise self._no_ranges("sent another range than it was asked for")

    def _no_ranges(self, problem: str) -> ResourceError:
        return ResourceError(f"{self.label}: the server {problem}. Fetch the model with `hf download`, and run again.")
