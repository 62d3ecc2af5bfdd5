"""The command line: flags in, a record out, and an exit status. The work is all in `qconvert.api`."""

import gc
import json
import os
import signal
import sys
import traceback
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from qconvert.io import system

if problem := system.unsupported():  # before the imports that would fail there
    print(f"qconvert: error: {problem}", file=sys.stderr)
    sys.exit(3)

import click

from qconvert.cli.commands import cli
from qconvert.cli.streams import forgiving_streams
from qconvert.report import SCHEMA_VERSION
from qconvert.report.refusal import BAD_INPUT, explain, refusal_record
from qconvert.report.wording import printable

REPORTING_COMMANDS = ("quantize", "dequantize", "convert", "verify", "compare")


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
        _report_bad_usage(arguments, message)
    except (Exception, KeyboardInterrupt) as error:
        if "--debug" in arguments:
            sys.stderr.writelines(map(_printable_entry, traceback.format_exception(error)))
        status, message = explain(KeyboardInterrupt() if isinstance(error, click.Abort) else error)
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


def _report_bad_usage(arguments: list[str], message: str) -> None:
    """Writes the reports that a command line asks for, though click could not parse it.

    Any other word may name an input, and is protected as one.
    """
    from qconvert.report.writing import write_refusal

    words = []
    for argument in arguments:
        words += argument.split("=", 1) if argument.startswith("--") else [argument]
    reports, outputs, others = list[Path](), list[Path](), list[Path]()
    for flag, word in pairwise(words):
        paths = {"--report": reports, "-o": outputs, "--output": outputs}.get(flag, others)
        if word.strip():
            paths.append(Path(os.path.expanduser(word)))
    if reports and words[0] in REPORTING_COMMANDS:
        write_refusal(refusal_record(words[0], BAD_INPUT, message, 0.0), reports, [Path(), *others], outputs)
