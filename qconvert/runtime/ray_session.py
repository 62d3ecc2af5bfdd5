"""Joining a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import urlsplit

from qconvert.errors import InputError, ResourceError
from qconvert.storage.system import usable_cores

CONNECT_SECONDS = 5
OBJECT_STORE_BYTES = 256 << 20  # it holds plans and statistics, never weights; Ray's default is 30% of memory
# Ray reads these as it is imported. Under `uv run` it would upload the current folder, which is often the model.
SETTINGS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# With clusters off, Ray keeps to the loopback interface. Otherwise it swaps that address for the machine's own.
LOCAL_SETTINGS = {**SETTINGS, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK = "127.0.0.1"


@contextmanager
def ray_session(address: str) -> Generator[Any]:
    """Gives the `ray` module, connected. A connection that the calling program made is used, and left open."""
    settings = LOCAL_SETTINGS if address == "local" else SETTINGS
    try:
        with environment(settings):
            import ray
    except ImportError as error:
        raise InputError("--ray needs the extra qconvert[ray]: pip install '.[ray]' in the checkout.") from error
    if ray.is_initialized():
        if address not in ("auto", ray.get_runtime_context().gcs_address):
            raise InputError(f"This program has joined a Ray cluster already. Pass ray='auto', not {address!r}.")
        yield ray
        return
    if address == "local" and ray.util.get_node_ip_address() not in (LOOPBACK, "::1"):
        raise InputError(
            "This program has imported Ray already, so ray='local' would listen on the network. Set"
            " RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before the import, or start Ray yourself and pass ray='auto'."
        )
    if address not in ("local", "auto"):
        _knock(address)
    try:
        with environment(settings):
            _init(ray, address)
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def environment(settings: Mapping[str, str]) -> Generator[None]:
    earlier = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(earlier)


@contextmanager
def no_dashboard() -> Generator[dict[str, Any]]:
    """Options for a head node that starts no dashboard process.

    With the dashboard and usage statistics both off, Ray still starts that process, which then queries cloud metadata
    services. It goes on without the process only when its port is taken, so it is given a port that we hold.
    """
    with socket.create_server((LOOPBACK, 0)) as held:
        yield {"include_dashboard": False, "dashboard_host": LOOPBACK, "dashboard_port": held.getsockname()[1]}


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
        if threading.current_thread() is threading.main_thread() and (handler := signal.getsignal(signal.SIGTERM)):
            stack.callback(signal.signal, signal.SIGTERM, handler)
        if address == "local":
            options |= stack.enter_context(no_dashboard())
            options |= {"num_cpus": usable_cores(), "object_store_memory": OBJECT_STORE_BYTES}
            options["logging_level"] = logging.CRITICAL  # Ray logs the taken port as an error
        try:
            ray.init(address, **options)
        except Exception as error:  # a wrong version, token or address: each has a type of its own
            raise ResourceError(f"--ray {address}: {' '.join(str(error).split()).rstrip('.')}.") from error
