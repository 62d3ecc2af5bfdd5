"""Requests to the Hub: retried, checked, and explained when they fail."""

import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import chain
from typing import NamedTuple, TypeVar

from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, get_session
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    httpx,
    paginate,
    parse_ratelimit_headers,
)

from qconvert.errors import InputError, ResourceError
from qconvert.hub.byte_ranges import Range
from qconvert.io import limits

R = TypeVar("R")

RETRIES, FIRST_WAIT = 5, 1.0  # as in the library's own downloads
TRANSIENT = (408, 412, 429, *range(500, 600))  # 412: the branch moved during a commit
DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Entry(NamedTuple):
    size: int
    blob: str  # the hash of its content, under which the cache keeps it


def hub_api() -> HfApi:
    return HfApi(library_name="qconvert")


def hub_headers() -> dict[str, str]:
    return build_hf_headers(library_name="qconvert")


def retried(call: Callable[[], R], patient: bool = True) -> R:
    """`HfApi` tries most requests once. Unless `patient`, a host that does not answer at all is given up on at once."""
    failures = 0
    while True:
        try:
            return call()
        except (errors.HfHubHTTPError, httpx.TransportError) as error:
            passing = status_of(error) in TRANSIENT or isinstance(error, httpx.TransportError if patient else DROPPED)
            if failures == RETRIES or not passing:
                raise
            seconds = _asked_wait(error) or FIRST_WAIT * min(2**failures, 8)
            logging.getLogger(__name__).warning("The Hub: %s. Trying again in %g s.", cause_of(error), seconds)
        time.sleep(seconds)
        failures += 1


def _asked_wait(error: Exception) -> int | None:
    headers = error.response.headers if isinstance(error, errors.HfHubHTTPError) else {}
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    return int(after) + 1 if (after := headers.get("retry-after", "")).isdecimal() else None


def list_files(repository: str, revision: str, patient: bool = True) -> tuple[str, dict[str, Entry]]:
    """The commit that a revision names now, and its files."""
    timeout, files = constants.HF_HUB_ETAG_TIMEOUT, dict[str, Entry]()
    with understood():
        model = retried(lambda: hub_api().model_info(repository, revision=revision, timeout=timeout), patient)
        commit = _hash(model.sha or "")
        # `HfApi.list_repo_tree` takes no timeout, and waits for ever on a server that stalls.
        tree = f"{constants.ENDPOINT}/api/models/{repository}/tree/{commit}"
        rows = paginate(tree, {"recursive": True}, hub_headers(), timeout)
        for row in (row for row in rows if row["type"] == "file"):
            file = row["path"]
            if not file.isprintable() or "\\" in file or {"", ".", ".."} & set(file.split("/")):
                raise InputError(f"{repository} lists {file!r}, which is not a plain path inside it. Use another copy.")
            if len(files) == limits.FILES:
                raise InputError(f"{repository} holds more than the limit of {limits.FILES:,} files.")
            files[file] = Entry(int(row["size"]), _hash((row.get("lfs") or row)["oid"], row["oid"]))
    return commit, files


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


class RemoteFile:
    """A file that is read by ranges, straight from the Hub's storage, since the Hub limits requests and that does not.

    The Hub redirects to a signed URL. Asked for a range, it signs for that range alone, so it is asked for none.
    """

    def __init__(self, url: str, size: int, label: str) -> None:
        self.url, self.size, self.label = url, size, label
        self.location, self._worked, self._locating = "", set[str](), threading.Lock()

    def fetch(self, wanted: Range, headers: Callable[[], Mapping[str, str]]) -> Generator[bytes]:
        """A body that ends early, as when the server closes a connection left idle, is taken up where it stopped."""
        offset, end = wanted.offset, wanted.offset + wanted.size

        def begin() -> tuple[bytes, Generator[bytes]]:
            body = self._body(offset, end - 1, headers())
            if not (first := next(body, b"")):
                raise httpx.ReadError("the server sent less than it was asked for")
            return first, body

        while offset < end:
            first, body = retried(begin)
            with closing(body), suppress(httpx.TransportError):
                for chunk in chain([first], body):
                    if (offset := offset + len(chunk)) > end:
                        raise self._no_ranges("sent more than it was asked for")
                    yield chunk

    def _body(self, first: int, last: int, headers: Mapping[str, str]) -> Generator[bytes]:
        whole = (first, last) == (0, self.size - 1)
        plain = {"accept-encoding": "identity"} | ({} if whole else {"range": f"bytes={first}-{last}"})
        url = self.url if whole else self._locate(headers)
        while True:
            # The client drops the token when a redirect leaves the host.
            sent = {**headers, **plain} if url == self.url else plain
            with get_session().stream("GET", url, headers=sent, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
                if url == self.url or not response.is_error or response.status_code in TRANSIENT:
                    hf_raise_for_status(response)
                    self._check_range(response, first, whole)
                    self._worked.add(url)
                    yield from response.iter_bytes()
                    return
            url = self._locate(headers, refused=url)

    def _locate(self, headers: Mapping[str, str], refused: str = "") -> str:
        """A signature that has expired is renewed. If one never works, each range goes through the Hub instead."""
        with self._locating:
            if refused and refused not in self._worked:
                self.location = self.url
            elif self.location == refused:
                # By default the library asks for a description of a Xet file, in place of the redirect.
                sent, timeout = {**headers, "Accept": "*/*"}, constants.HF_HUB_ETAG_TIMEOUT
                found = get_hf_file_metadata(self.url, token=False, timeout=timeout, headers=sent).location
                elsewhere = httpx.URL(found).netloc not in (b"", httpx.URL(self.url).netloc)
                self.location = found if elsewhere and found != refused else self.url
            return self.location

    def _check_range(self, response: httpx.Response, first: int, whole: bool) -> None:
        if response.status_code != 206:
            if not whole:
                raise self._no_ranges("ignores requests for a range of bytes")
        elif not re.fullmatch(rf"bytes {first}-\d+/({self.size}|\*)", response.headers.get("content-range", "")):
            raise self._no_ranges("sent another range than it was asked for")

    def _no_ranges(self, problem: str) -> ResourceError:
        return ResourceError(f"{self.label}: the server {problem}. Fetch the model with `hf download`, and run again.")
