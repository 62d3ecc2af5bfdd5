"""What surrounds every use of transformers: its logs are kept off the screen, and its errors become ours."""

import sys
import warnings
from collections.abc import Generator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout

import torch

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import BrokenCheckpointError, Finding, InputError, QconvertError, ResourceError
from qconvert.finding_codes import FindingCode

# A finding quotes at most so many characters of an error from transformers.
_QUOTED_CHARACTERS = 300


@contextmanager
def using_transformers(checkpoint: Checkpoint, threads: int | None) -> Generator[None]:
    """Surrounds all use of transformers on a checkpoint. The process's settings are as they were afterwards."""
    from transformers.utils import logging

    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        if logging.get_verbosity() == logging.WARNING:  # the default, so nobody has asked to see more
            logging.set_verbosity_error()
            stack.callback(logging.set_verbosity_warning)
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(_translated_errors(checkpoint))
        yield


@contextmanager
def _translated_errors(checkpoint: Checkpoint) -> Generator[None]:
    """Turns whatever transformers raises into one of our errors, since it has no closed set of its own."""
    try:
        yield
    except QconvertError:
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ResourceError(
            f"Memory ran out while running {checkpoint.label}. Free some, or change --device."
        ) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{checkpoint.label} needs its own Python code to run. Read that code, then pass --trust-remote-code."
            ) from None
        if isinstance(error, OSError) and (error.errno or not checkpoint.origin.is_local):
            raise  # the disk's fault or the network's
        on_one_line = " ".join(f"{type(error).__name__}: {error}".split())
        cause = on_one_line[:_QUOTED_CHARACTERS].rstrip(".")
        raise _load_error(checkpoint.label, f"transformers fails on it ({cause})", "It does not run") from error


def misloaded(checkpoint: Checkpoint, names: Sequence[str], kind: str) -> BrokenCheckpointError:
    """Returns the error for tensors that transformers finds to be of some `kind`, such as "missing"."""
    problem = f"transformers finds {len(names)} {kind} tensors in {checkpoint.label}, this among them"
    return _load_error(min(names), problem, "The model runs with other weights than those in its files")


def _load_error(subject: str, problem: str, effect: str) -> BrokenCheckpointError:
    advice = "Check its config against its tensors, or convert it again with --target transformers"
    return BrokenCheckpointError(Finding(FindingCode.LOAD, subject, problem, effect, advice))
