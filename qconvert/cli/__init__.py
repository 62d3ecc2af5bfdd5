"""The command line: flags in, a record out, and an exit status. The work is all in `qconvert.api`."""

import gc
import signal
import sys
from typing import NoReturn

from qconvert.io import system

# This comes before the imports that would fail on such a system. Its status is that of a device's failure.
if problem := system.unsupported():
    print(f"qconvert: error: {problem}", file=sys.stderr)
    sys.exit(3)

import click

from qconvert.cli.commands import cli
from qconvert.cli.failures import print_json_failure, print_traceback, report_bad_usage
from qconvert.cli.streams import forgiving_streams
from qconvert.report.refusal import BAD_INPUT, explain

# The collector runs rarely, since imports, plans and records make many objects and no garbage.
_GC_THRESHOLDS = (2_000_000, 50, 1000)


def main() -> NoReturn:
    """Runs the program on `sys.argv`, and exits."""
    # A termination stops it as Ctrl-C does: tidily, and able to resume.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(*_GC_THRESHOLDS)
    status = run(sys.argv[1:])
    # Freezing saves the fifth of a second that the interpreter would spend collecting Numba's objects on its way out.
    # But Triton reports whatever is left uncollected as a leak, at length.
    if "triton" not in sys.modules:
        gc.freeze()
    sys.exit(status)


@forgiving_streams()
def run(arguments: list[str]) -> int:
    """Runs one command line, and returns its exit status. Any error becomes a message on stderr."""
    try:
        return cli.main(arguments, "qconvert", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show(sys.stderr)
        status = BAD_INPUT
        message = error.format_message()
        report_bad_usage(arguments, message)
    except (Exception, KeyboardInterrupt) as error:
        from qconvert.cli.screen import screen_on

        if "--debug" in arguments:
            print_traceback(error)
        # click turns Ctrl-C into its own Abort.
        status, message = explain(KeyboardInterrupt() if isinstance(error, click.Abort) else error)
        screen_on(sys.stderr).say(message, label="qconvert: ", indent="  ")
    if "--json" in arguments:
        print_json_failure(status, message)
    return status
