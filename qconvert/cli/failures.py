"""What a command that ends in an error still gives: its reports, its JSON document and, with --debug, a traceback."""

import json
import os
import sys
import traceback
from itertools import pairwise
from pathlib import Path

from qconvert.report import SCHEMA_VERSION
from qconvert.report.refusal import BAD_INPUT, refusal_record
from qconvert.report.wording import printable

# The commands that take --report.
REPORTING_COMMANDS = ("quantize", "dequantize", "convert", "verify", "compare")


def print_json_failure(status: int, message: str) -> None:
    """Prints the document that `--json` gives in place of a record."""
    document = {
        "schema_version": SCHEMA_VERSION,
        "passed": False,
        "error": {"status": status, "message": message},
        "summary": {},
        "tensors": [],
    }
    print(json.dumps(document, indent=2))


def print_traceback(error: BaseException) -> None:
    """Prints a traceback on stderr. A message may quote a checkpoint, and so stays on one line of plain text."""
    for entry in traceback.format_exception(error):
        # Frames, and the sentences between chained errors, are Python's own text.
        is_message = not entry.startswith((" ", "\n"))
        lines = [entry.removesuffix("\n")] if is_message else entry.splitlines()
        sys.stderr.write("".join(f"{printable(line)}\n" for line in lines))


def report_bad_usage(arguments: list[str], message: str) -> None:
    """Writes the reports that a command line asks for, though click could not parse it.

    Any other word may name an input, as may the current folder, and is protected as one.
    """
    from qconvert.report.writing import write_refusal

    words = _split_flags(arguments)
    reports = []
    outputs = []
    possible_inputs = [Path()]
    for previous_word, word in pairwise(words):
        if not word.strip():
            continue
        path = Path(os.path.expanduser(word))
        if previous_word == "--report":
            reports.append(path)
        elif previous_word in ("-o", "--output"):
            outputs.append(path)
        else:
            possible_inputs.append(path)
    if reports and words[0] in REPORTING_COMMANDS:
        record = refusal_record(words[0], BAD_INPUT, message, 0.0)
        write_refusal(record, reports, possible_inputs, outputs)


def _split_flags(arguments: list[str]) -> list[str]:
    """Returns the arguments with each `--flag=value` as two words."""
    words = []
    for argument in arguments:
        if argument.startswith("--"):
            words.extend(argument.split("=", 1))
        else:
            words.append(argument)
    return words
