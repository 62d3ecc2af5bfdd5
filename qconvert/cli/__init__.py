"""The command line: flags in, a record out, and an exit status. The work is all in `qconvert.api`."""

import gc
import json
import signal
import sys
import traceback
from typing import NoReturn

from qconvert.storage import system

if problem := system.unsupported():  # before the imports that would fail there
    print(f"qconvert: error: {problem}", file=sys.stderr)
    sys.exit(3)

import click

from qconvert.cli.commands import cli
from qconvert.cli.streams import forgiving_streams, unsigned
from qconvert.errors import InputError, QconvertError
from qconvert.report import SCHEMA_VERSION
from qconvert.report.text import printable

BAD_INPUT, FAILURE, INTERRUPTED = 2, 3, 130


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as for Ctrl-C: tidily, and able to resume
    gc.set_threshold(2_000_000, 50, 1000)  # imports, plans and records make many objects, and no garbage
    status = run(sys.argv[1:])
    if "triton" not in sys.modules:  # which reports whatever is left uncollected as a leak, at length
        gc.freeze()  # or the interpreter spends a fifth of a second collecting Numba's objects on its way out
    sys.exit(status)


@forgiving_streams()
def run(arguments: list[str]) -> int:
    try:
        return cli.main(arguments, "qconvert", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show(sys.stderr)
        status, message = BAD_INPUT, error.format_message()
    except (Exception, KeyboardInterrupt) as error:
        if "--debug" in arguments:
            sys.stderr.writelines(map(_printable_entry, traceback.format_exception(error)))
        status, message = _explain(error)
        message = unsigned(message)
        from qconvert.cli.screen import Screen

        Screen(sys.stderr).say(message, "qconvert: ", indent="  ")
    if "--json" in arguments:
        failure = {"error": {"status": status, "message": message}, "summary": {}, "tensors": []}
        print(json.dumps({"schema_version": SCHEMA_VERSION, "passed": False, **failure}, indent=2))
    return status


def _printable_entry(entry: str) -> str:
    """Frames are our own text, and indented. A message may quote a checkpoint, and so stays on one line."""
    lines = entry.splitlines() if entry.startswith((" ", "\n")) else [entry.removesuffix("\n")]
    return "".join(f"{printable(line)}\n" for line in lines)


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, click.Abort | KeyboardInterrupt):
        return INTERRUPTED, "interrupted. A conversion resumes if the same command is run again."
    if isinstance(error, QconvertError):
        return BAD_INPUT if isinstance(error, InputError) else FAILURE, f"error: {error}"
    if isinstance(error, MemoryError):
        return FAILURE, "error: out of memory. Try fewer --threads."
    return FAILURE, f"unexpected error: {type(error).__name__}: {error}. Run again with --debug, and report it."
