"""One command's run: progress on stderr while it works, then its result on stdout."""

import io
import os
import sys
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import qconvert
from qconvert.errors import ResourceError
from qconvert.report import json_file
from qconvert.storage.documents import Json
from qconvert.storage.system import share_one_heap

GATE_FAILED = 1


def run_command(command: str, arguments: Json, as_json: bool, quiet: bool) -> int:
    if command in ("quantize", "dequantize", "convert"):
        share_one_heap()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # our workers are the threads, and NumPy's idle ones would spin
    aside = io.StringIO() if quiet else sys.stderr  # for whatever a library prints, which is not a result
    with _progress_bar(command) as progress, redirect_stdout(aside), redirect_stderr(aside):
        if command != "devices" and not quiet:
            arguments["progress"] = progress
        record = getattr(qconvert, command)(**arguments)
    _show(record, as_json, quiet)
    sys.stdout.flush()
    if not record.get("passed", True):
        return GATE_FAILED
    # A lost summary is no loss, nor is what `| head` leaves unread. A listing cut short must not pass for whole.
    failure = getattr(sys.stdout, "failure", None)
    is_listing = as_json or command in ("inspect", "devices")
    if failure and is_listing and not isinstance(failure, BrokenPipeError):
        raise ResourceError(f"The command finished, but its result could not be written to stdout: {failure.strerror}.")
    return 0


def _show(record: Json, as_json: bool, quiet: bool) -> None:
    if as_json:
        sys.stdout.writelines(json_file.lines(record))
    if record.get("findings") or not as_json:
        from qconvert.cli import summary

        summary.show_findings(record, errors_only=quiet)
        if not as_json and (not quiet or record["command"] in ("inspect", "devices")):
            summary.show(record)


@contextmanager
def _progress_bar(command: str) -> Generator[Callable[[int, int], None]]:
    """The bar appears with the first progress, so a command that only reads headers shows none."""
    bar: Any = None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None:
            from tqdm import tqdm

            tqdm.set_lock(threading.RLock())  # its own would import multiprocessing
            unit = "tok" if command == "calibrate" else "B"
            interval = 0.1 if sys.stderr.isatty() else 10  # a CI log keeps every update
            bar = stack.enter_context(
                tqdm(desc=command, total=total, initial=done, unit=unit, unit_scale=True, mininterval=interval)
            )
        if done < bar.n:  # a new phase, as after GPTQ's pass
            bar.reset(total)
        bar.total = total
        bar.update(done - bar.n)

    with ExitStack() as stack:
        yield update
