"""Reading one file of a Hub repository by ranges of bytes."""

import re
import threading
from collections.abc import Callable, Generator, Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from itertools import chain

from huggingface_hub import constants, get_hf_file_metadata, get_session
from huggingface_hub.utils import hf_raise_for_status, httpx  # type: ignore[attr-defined]

from qconvert.errors import ResourceError
from qconvert.hub.byte_ranges import Range
from qconvert.hub.http_requests import TRANSIENT_STATUSES, retried


class RemoteFile:
    """A file that is read by ranges, straight from the Hub's storage, since the Hub limits requests and that does not.

    The Hub redirects to a signed URL. Asked for a range, it signs for that range alone, so it is asked for none.
    """

    def __init__(self, url: str, size: int, label: str) -> None:
        self.url = url  # on the Hub itself
        self.size = size
        self.label = label
        self.location = ""  # where ranges are asked for, once that is known: a signed URL, or else `url`
        self._working_urls: set[str] = set()  # those that have served a request
        self._location_lock = threading.Lock()

    def fetch(self, wanted: Range, headers: Callable[[], Mapping[str, str]]) -> Generator[bytes]:
        """Yields a range in chunks. `headers` returns those for the Hub, with the token.

        A body that ends early, as when the server closes a connection left idle, is taken up where it stopped.
        """
        offset = wanted.offset
        end = wanted.offset + wanted.size

        def request_the_rest() -> tuple[bytes, Generator[bytes]]:
            body = self._request(offset, end - 1, headers())
            first_chunk = next(body, b"")
            if not first_chunk:
                raise httpx.ReadError("the server sent less than it was asked for")
            return first_chunk, body

        while offset < end:
            first_chunk, body = retried(request_the_rest)
            with closing(body), suppress(httpx.TransportError):
                for chunk in chain([first_chunk], body):
                    offset += len(chunk)
                    if offset > end:
                        raise self._server_error("sent more than it was asked for")
                    yield chunk

    def _request(self, first: int, last: int, hub_headers: Mapping[str, str]) -> Generator[bytes]:
        """Yields the body of one response for the bytes from `first` to `last`, both included."""
        is_whole_file = first == 0 and last == self.size - 1
        public_headers = {"accept-encoding": "identity"}
        url = self.url
        if not is_whole_file:
            public_headers["range"] = f"bytes={first}-{last}"
            url = self._locate(hub_headers)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        while True:
            # Only the Hub is sent the token. The client drops it when a redirect leaves the host.
            is_hub = url == self.url
            headers = {**hub_headers, **public_headers} if is_hub else public_headers
            with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
                is_refused = response.is_error and response.status_code not in TRANSIENT_STATUSES
                if is_hub or not is_refused:
                    hf_raise_for_status(response)
                    self._check_range(response, first, is_whole_file)
                    self._working_urls.add(url)
                    yield from response.iter_bytes()
                    return
            url = self._locate(hub_headers, refused=url)

    def _locate(self, hub_headers: Mapping[str, str], refused: str = "") -> str:
        """Returns the URL to ask for ranges. `refused` is a signed URL that the storage has just turned down.

        A signature that has expired is renewed. If one never worked, each range goes through the Hub instead.
        """
        with self._location_lock:
            if refused and refused not in self._working_urls:
                self.location = self.url
            elif self.location == refused:  # there is none yet, or no other thread has renewed it
                redirect = self._redirect(hub_headers)
                is_on_other_host = httpx.URL(redirect).netloc not in (b"", httpx.URL(self.url).netloc)
                self.location = redirect if is_on_other_host and redirect != refused else self.url
            return self.location

    def _redirect(self, hub_headers: Mapping[str, str]) -> str:
        """Asks the Hub where it sends requests for the whole file."""
        # By default the library asks for a description of a Xet file, in place of the redirect.
        headers = {**hub_headers, "Accept": "*/*"}
        metadata = get_hf_file_metadata(self.url, token=False, timeout=constants.HF_HUB_ETAG_TIMEOUT, headers=headers)
        return metadata.location

    def _check_range(self, response: httpx.Response, first: int, is_whole_file: bool) -> None:
        """Raises unless the response starts at the byte that was asked for, in a file of the known size."""
        if response.status_code == HTTPStatus.PARTIAL_CONTENT:
            content_range = response.headers.get("content-range", "")
            if not re.fullmatch(rf"bytes {first}-\d+/({self.size}|\*)", content_range):
                raise self._server_error("sent another range than it was asked for")
        elif not is_whole_file:
            raise self._server_error("ignores requests for a range of bytes")

    def _server_error(self, problem: str) -> ResourceError:
        return ResourceError(f"{self.label}: the server {problem}. Fetch the model with `hf download`, and run again.")
