"""One command's run: progress on stderr while it works, then its result on stdout."""

import os
import sys
from contextlib import redirect_stdout

import qconvert
from qconvert.cli.progress import progress_of
from qconvert.errors import ResourceError
from qconvert.io.console import silenced
from qconvert.io.json_documents import Json
from qconvert.io.system import share_one_heap
from qconvert.report.renderers import json_file

GATE_FAILED = 1


def run_command(command: str, arguments: Json, as_json: bool, quiet: bool, debug: bool) -> int:
    if command in ("quantize", "dequantize", "convert"):
        share_one_heap()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # our workers are the threads, and NumPy's idle ones would spin
    # What a library prints is never a result, and is of use only to someone who looks for a fault.
    libraries = redirect_stdout(sys.stderr) if debug else silenced(keep_own_log=not quiet)
    with progress_of(command) as progress, libraries:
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
