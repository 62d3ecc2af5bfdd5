"""Joining a Ray cluster, or starting one that keeps to this machine."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Generator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from qconvert.errors import InputError, ResourceError
from qconvert.io.system import usable_cores

CONNECT_SECONDS = 5
OBJECT_STORE_BYTES = 256 << 20  # it holds plans and statistics, never weights; Ray's default is 30% of memory
# Ray reads these as it is imported. Under `uv run` it would upload the current folder, which is often the model.
SETTINGS = {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
# With clusters off, Ray keeps to the loopback interface. Otherwise it swaps that address for the machine's own.
LOCAL_SETTINGS = {**SETTINGS, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK = "127.0.0.1"
# The same address, in a spelling that a driver with clusters on does not swap.
LOOPBACK_IN_IPV6 = f"[::ffff:{LOOPBACK}]"


@contextmanager
def ray_session(address: str) -> Generator[Any]:
    """Gives the `ray` module, connected. A connection that the calling program made is used, and left open."""
    try:
        with environment({} if address == "local" else SETTINGS):
            import ray
    except ImportError as error:
        raise InputError("--ray needs the extra qconvert[ray]: pip install '.[ray]' in the checkout.") from error
    if ray.is_initialized():
        if address not in ("auto", ray.get_runtime_context().gcs_address):
            raise InputError(f"This program has joined a Ray cluster already. Pass ray='auto', not {address!r}.")
        yield ray
        return
    with ExitStack() as stack:
        options: dict[str, Any] = {"address": address}
        if address == "local":
            port = stack.enter_context(_local_head())
            options = {"address": f"{LOOPBACK_IN_IPV6}:{port}", **_no_runtime_env(ray)}
        elif address != "auto":
            _check_reachable(address)
        stack.callback(ray.shutdown)
        _join(ray, address, options)
        yield ray


@contextmanager
def environment(settings: Mapping[str, str]) -> Generator[None]:
    """Sets environment variables until the end of a `with` block."""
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
    """Gives the options for a head node that starts no dashboard process.

    With the dashboard and usage statistics both off, Ray still starts that process, which then queries cloud metadata
    services. It goes on without the process only when its port is taken, so it is given a port that we hold.
    """
    with socket.create_server((LOOPBACK, 0)) as placeholder:
        _, port = placeholder.getsockname()
        yield {"include_dashboard": False, "dashboard_host": LOOPBACK, "dashboard_port": port}


def _parse_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of `HOST:PORT` or `ray://HOST:PORT`."""
    with suppress(ValueError):
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port and parts.scheme in ("", "ray"):
            return parts.hostname, parts.port
    raise InputError(f"--ray is {address!r}. Give the head node as HOST:PORT, or auto, or local.")


def _check_reachable(address: str) -> None:
    """Refuses an address at which nothing listens, since Ray itself would try it for minutes."""
    host_and_port = _parse_address(address)
    try:
        socket.create_connection(host_and_port, CONNECT_SECONDS).close()
    except OSError as error:
        raise ResourceError(f"--ray {address}: no cluster answers ({error.strerror or error}).") from error


def _join(ray: Any, address: str, options: Mapping[str, Any]) -> None:
    """Connects to the cluster, and then puts back the program's handler of SIGTERM, which Ray replaces."""
    handler = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if handler and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)
        try:
            # Or else Ray prints its workers' output. It still prints a worker's death, which the CLI sends to stderr.
            ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:  # a wrong version, token or address: each has a type of its own
            raise ResourceError(f"--ray {address}: {_one_line(error)}.") from error


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")


def _no_runtime_env(ray: Any) -> dict[str, Any]:
    """Returns the options for a job that uploads nothing under `uv run`, whatever settings Ray was imported with."""

    class PlainJob(ray.job_config.JobConfig):  # type: ignore[misc]
        def set_runtime_env(self, *_: Any, **__: Any) -> None:
            super().set_runtime_env(None)

    # Given a URI, Ray does not look at the current folder, which it refuses if the uv project lies above it.
    return {"job_config": PlainJob(), "runtime_env": {"working_dir": "file:///unused.zip"}}


@contextmanager
def _local_head() -> Generator[int]:
    """Starts a head node on this machine, and gives its port.

    It runs in a separate process, since this one may have imported Ray with other settings.
    """
    settings = {**os.environ, **LOCAL_SETTINGS, "PYTHONPATH": os.pathsep.join(sys.path)}
    parent_end, child_end = socket.socketpair()
    with child_end:
        # In a session of its own Ctrl-C does not reach it, so that tasks can still be cancelled.
        command = [sys.executable, "-P", "-m", __name__]
        head = subprocess.Popen(
            command, stdin=child_end.fileno(), stdout=subprocess.DEVNULL, env=settings, start_new_session=True
        )
    with head, parent_end, parent_end.makefile() as answers:
        try:
            answer = answers.readline().strip()
            if not answer.isdecimal():
                raise ResourceError(f"--ray local: {answer or 'Ray ended as it started'}.")
            yield int(answer)
        finally:
            parent_end.shutdown(socket.SHUT_RDWR)


def _serve_head() -> None:
    """Runs the head node's process, whose standard input is a socket to its parent.

    It answers with a port or an error, and lasts until the parent's end is closed, as the system does even on a kill.
    """
    import ray

    with socket.socket(fileno=os.dup(0)) as parent, suppress(ConnectionError):
        try:
            with no_dashboard() as options:
                options |= {"num_cpus": usable_cores(), "object_store_memory": OBJECT_STORE_BYTES}
                # Ray logs the dashboard's taken port as an error, so only what is critical is shown.
                ray.init("local", log_to_driver=False, logging_level=logging.CRITICAL, **options)
            answer = ray.get_runtime_context().gcs_address.rpartition(":")[2]
        except Exception as error:
            answer = _one_line(error)
        parent.sendall(f"{answer}\n".encode())
        parent.recv(1)
    ray.shutdown()


if __name__ == "__main__":
    _serve_head()
