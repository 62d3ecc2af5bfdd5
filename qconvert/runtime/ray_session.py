"""Joining a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from qconvert.errors import InputError, ResourceError
from qconvert.storage.system import usable_cores

CONNECT_SECONDS = 5
OBJECT_STORE_BYTES = 256 << 20  # it holds plans and statistics, never weights; Ray's default is 30% of memory


@contextmanager
def ray_session(address: str) -> Generator[Any]:
    """Gives the `ray` module, connected. A connection that the calling program made is used, and left open."""
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs the extra qconvert[ray]: pip install '.[ray]' in the checkout.") from error
    if ray.is_initialized():
        if address not in ("auto", ray.get_runtime_context().gcs_address):
            raise InputError(f"This program has joined a Ray cluster already. Pass ray='auto', not {address!r}.")
        yield ray
        return
    if address not in ("local", "auto"):
        _knock(address)
    try:
        _init(ray, address)
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def on_loopback() -> Generator[None]:
    """Ray nodes that are started in here listen on 127.0.0.1, and contact no other address.

    Ray's options do not achieve that. It swaps a loopback address for the machine's own unless clusters are off. And
    with the dashboard and usage statistics both off, it still starts a process that queries cloud metadata services.
    """
    settings = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
        patch.dict(os.environ, settings),
    ):
        yield


def _knock(address: str) -> None:
    """Ray itself tries a wrong address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.scheme not in ("", "ray"):
        raise InputError(f"--ray is {address!r}. Give the head node as HOST:PORT, or auto, or local.")
    try:
        socket.create_connection((host, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise ResourceError(f"--ray {address}: no cluster answers ({error.strerror or error}).") from error


def _init(ray: Any, address: str) -> None:
    # Or else Ray prints its workers' output. It still prints a worker's death, which the command line sends to stderr.
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    with ExitStack() as stack:
        # Under `uv run` Ray would upload the current folder, which is often the model.
        stack.enter_context(patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False, create=True))
        if threading.current_thread() is threading.main_thread() and (handler := signal.getsignal(signal.SIGTERM)):
            stack.callback(signal.signal, signal.SIGTERM, handler)
        if address == "local":
            stack.enter_context(on_loopback())
            options |= {
                "include_dashboard": False,
                "num_cpus": usable_cores(),
                "object_store_memory": OBJECT_STORE_BYTES,
                "_node_ip_address": "127.0.0.1",
            }
        try:
            ray.init(address, **options)
        except Exception as error:  # a wrong version, token or address: each has a type of its own
            raise ResourceError(f"--ray {address}: {' '.join(str(error).split()).rstrip('.')}.") from error
