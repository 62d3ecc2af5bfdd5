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
_WRITING_COMMANDS = ("quantize", "dequantize", "convert")
# What these print is their result, and not a summary of it.
_LISTING_COMMANDS = ("inspect", "devices")


def run_command(command: str, arguments: Json, as_json: bool, quiet: bool, debug: bool) -> int:
    """Calls the API's function of this name, shows its record, and returns the exit status."""
    if command in _WRITING_COMMANDS:
        share_one_heap()
    # Our workers are the threads, and NumPy's idle ones would spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # So would torch's, which on cores that a CI job shares takes many times as long as the work.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # What a library prints is never a result, and is of use only to someone who looks for a fault.
    library_output = redirect_stdout(sys.stderr) if debug else silenced(keep_own_log=not quiet)
    with progress_of(command) as progress, library_output:
        if command != "devices" and not quiet:
            arguments["progress"] = progress
        record = getattr(qconvert, command)(**arguments)

    _show(record, as_json, quiet)
    sys.stdout.flush()
    if not record.get("passed", True):
        return GATE_FAILED
    if as_json or command in _LISTING_COMMANDS:
        _require_whole_output()
    return 0


def _show(record: Json, as_json: bool, quiet: bool) -> None:
    """Prints the findings on stderr, and the record or its summary on stdout."""
    if as_json:
        sys.stdout.writelines(json_file.lines(record))
        if not record.get("findings"):
            return
    from qconvert.cli import summary

    summary.show_findings(record, errors_only=quiet)
    if not as_json and (not quiet or record["command"] in _LISTING_COMMANDS):
        summary.show(record)


def _require_whole_output() -> None:
    """Raises if stdout failed, since a listing that is cut short must not pass for whole.

    A lost summary is no loss, and nor is what `| head` leaves unread.
    """
    failure = getattr(sys.stdout, "failure", None)
    if failure and not isinstance(failure, BrokenPipeError):
        raise ResourceError(f"The command finished, but its result could not be written to stdout: {failure.strerror}.")
