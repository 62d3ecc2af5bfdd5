"""`verify --run`: load a checkpoint in a real engine, run a few tokens, and judge what comes out."""

import math
import os
import shutil
import signal
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from qconvert.backends.select import checked_name
from qconvert.checkpoint.contents import Checkpoint
from qconvert.engines import Verdict
from qconvert.engines.registry import ENGINES, RUNNABLE
from qconvert.errors import Finding, InputError, ResourceError
from qconvert.finding_codes import FindingCode
from qconvert.inference.pretrained import has_tokenizer, pretrained
from qconvert.inference.trial.process import Attempt, attempt
from qconvert.inputs.locate import Source, path_of
from qconvert.io.json_documents import Json, finite
from qconvert.schemes.formats import DENSE

OUTPUT_ERROR = 0.9  # docs/verify.md has the measurements
# Time to start and compile kernels, and then to fetch or read the weights from slow storage.
BASE_SECONDS, BYTES_A_SECOND = 900, 25e6
FIND_SECONDS = 60
_STAGES = {"start": "starting", "load": "loading it", "run": "running it"}


@dataclass(frozen=True)
class Trial:
    """What was asked for."""

    engine: str
    python: str
    seconds: float | None
    max_output_error: float | None
    trust_remote_code: bool
    tensor_parallel: int
    device: str
    threads: int | None

    @property
    def title(self) -> str:
        return ENGINES[self.engine].title


@dataclass(frozen=True)
class Tried:
    """What came of it, as parts of the record. It is empty if no engine was asked for."""

    summary: Json = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    run: Json = field(default_factory=dict)
    verdict: Verdict | None = None

    def settle(self, verdicts: Sequence[Verdict]) -> list[Verdict]:
        """What the engine did replaces what was predicted of it."""
        return [self.verdict if self.verdict and each.engine == self.verdict.engine else each for each in verdicts]


def trial_of(
    engine: str | None,
    python: Source | None,
    seconds: float | None,
    max_output_error: float | None,
    trust_remote_code: bool,
    tensor_parallel: int,
    device: str,
    threads: int | None,
) -> Trial | None:
    """Checks the flags, and that the engine is installed."""
    if engine is None:
        flags = {"--engine-python": python, "--run-timeout": seconds, "--max-output-error": max_output_error}
        if given := [flag for flag, value in flags.items() if value is not None]:
            raise InputError(f"{given[0]} needs --run.")
        return None
    if engine not in RUNNABLE:
        raise InputError(f"--run is {engine!r}. Choose from {', '.join(RUNNABLE)}.")
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"--run-timeout is {seconds}. Give a positive number of seconds.")
    if max_output_error is not None and not 0 <= max_output_error < math.inf:
        raise InputError(f"--max-output-error is {max_output_error}. Give a finite number that is not negative.")
    program = sys.executable if python is None else shutil.which(path_of(python))
    if program is None:
        raise InputError(f"--engine-python {python} is not a program. Name a Python, such as VENV/bin/python.")
    program = os.path.abspath(program)  # not resolved: a venv's Python is a link to another
    found = attempt(program, {"runner": str(ENGINES[engine].runner), "task": "find"}, FIND_SECONDS, {})
    if "absent" not in found.result:
        said = f" ({_brief(found.log[-1])})" if found.log else ""
        raise InputError(f"--engine-python {program} does not work as Python 3.10 or later{said}. Name a Python.")
    if absent := found.result["absent"]:
        raise InputError(
            f"--run {engine} needs {absent[0]}, which {program} does not have. "
            "Install it there, or name the engine's own Python with --engine-python."
        )
    device = checked_name(device, threads).replace("reference", "cpu")
    return Trial(engine, program, seconds, max_output_error, trust_remote_code, tensor_parallel, device, threads)


def run_trial(trial: Trial | None, candidate: Checkpoint, reference: Checkpoint | None) -> Tried:
    if trial is None:
        return Tried()
    pretrained(candidate, trial.trust_remote_code, trial.title)  # refused before the source is run
    source = _baseline(trial, reference) if reference else None
    ran = _run(trial, candidate, source.result["sequences"] if source else None)
    if ran.unexplained and source is None:
        _control(trial, candidate)
    error, limit = None, OUTPUT_ERROR if trial.max_output_error is None else trial.max_output_error
    findings = list(_judge(trial, candidate, ran, source))
    faults = [finding for finding in findings if finding.severity == "error"]
    if source and source.outputs is not None and ran.outputs is not None and ran.result["finite"]:
        error = output_error(source.outputs, ran.outputs)
        if not error <= limit:
            findings.append(_differs(trial, error, limit))
            faults += findings[-1:] if not error <= OUTPUT_ERROR else []  # it loads, if only a strict limit is missed
    result = ran.result
    summary = {
        "name": trial.engine,
        "version": result["version"],
        "device": result["device"],
        "model": result.get("model"),
        "passed": all(finding.severity != "error" for finding in findings),
        "finite": result.get("finite"),
        "output_error": None if error is None else finite(error),
        "max_output_error": limit if source else None,
    }
    problem = faults[0].problem if faults else "it loaded, and its outputs are finite"
    evidence = f"ran here with {trial.title} {result['version']} on {result['device']}"
    verdict = Verdict(trial.engine, not faults, f"{problem[0].upper()}{problem[1:]}.", evidence)
    return Tried({"engine": summary}, findings, {"engine_log": ran.log} if faults else {}, verdict)


def output_error(wanted: NDArray[np.float32], found: NDArray[np.float32]) -> float:
    """How far a row typically lies from the source's, over how far the source's rows lie from their own mean.

    So a model that ignores its input scores 1 or more, however much all of a model's outputs have in common.
    """
    if wanted.shape != found.shape:
        return math.inf
    exact = wanted.astype(np.float64)
    error, spread = (float(np.median(np.linalg.norm(exact - other, axis=1))) for other in (found, exact.mean(0)))
    return error / spread if spread else math.inf if error else 0.0


def _seconds(trial: Trial, checkpoint: Checkpoint) -> float:
    return trial.seconds or round(BASE_SECONDS + checkpoint.size / BYTES_A_SECOND)


def _attempt(trial: Trial, checkpoint: Checkpoint, task: str, **settings: object) -> Attempt:
    job = {
        "runner": str(ENGINES[trial.engine].runner),
        "task": task,
        "pretrained": pretrained(checkpoint, trial.trust_remote_code, trial.title),
        "config": checkpoint.config,
        "denoisers": {
            p.root.rstrip("/"): p.config["_class_name"] for p in checkpoint.parts if "_class_name" in p.config
        },
        "dtype": _dtype(checkpoint),
        "has_tokenizer": has_tokenizer(checkpoint),
        "tensor_parallel": trial.tensor_parallel,
        "device": trial.device,
        "threads": trial.threads,
        **settings,
    }
    environment = {"OMP_NUM_THREADS": str(trial.threads)} if trial.threads else {}
    if trial.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif chosen := trial.device.partition(":")[2]:
        visible = dict(enumerate(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.get(int(index), index) for index in chosen.split(","))
    return attempt(trial.python, job, _seconds(trial, checkpoint), environment)


def _dtype(checkpoint: Checkpoint) -> str:
    """That of most of its unquantized tensors, for an engine whose configs name none."""
    counts = Counter(
        tensor.dtype for tensor in checkpoint.tensors.values() if tensor.name.endswith(("bias", ".weight"))
    )
    return max(DENSE, key=lambda name: counts[str(DENSE[name].dtype)])


def _run(trial: Trial, checkpoint: Checkpoint, sequences: list[list[int]] | None, **settings: object) -> Attempt:
    """Raises if the engine fails for a reason that is not the checkpoint's."""
    ran = _attempt(trial, checkpoint, "run", sequences=sequences, strict=True, **settings)
    if ran.result.get("again"):
        ran = _attempt(trial, checkpoint, "run", sequences=sequences, strict=False, **settings)
    blame, label = ran.result.get("blame"), checkpoint.label
    if ran.done:
        return ran
    cause = _cause(trial, checkpoint, ran)
    if ran.result.get("stage", "start") == "start":
        if ran.status is None:
            raise ResourceError(f"{trial.title} did not start in time ({cause}). If it is slow, raise --run-timeout.")
        raise _cannot_start(trial, cause)
    if blame == "trust" and not trial.trust_remote_code:
        raise InputError(f"{label} needs its own Python code to run. Read that code, then pass --trust-remote-code.")
    if blame == "inputs":
        raise InputError(f"{label} cannot be run: {cause.partition(': ')[2]}. Leave out --run.")
    if "error" in ran.result and (absent := ran.first_raised("ModuleNotFoundError", "ImportError")):
        raise InputError(
            f"{trial.title} needs another package for {label} ({_brief(absent)}). Install it for {trial.python}."
        )
    if full := ran.first_raised("OutOfMemoryError", "MemoryError"):
        raise ResourceError(
            f"Memory ran out while {trial.title} ran {label} ({_brief(full)}). Free some, or use more GPUs."
        )
    if blame == "system" or (blame == "files" and not checkpoint.origin.is_local):
        raise ResourceError(f"The disk or the network failed while {trial.title} ran {label} ({cause}).")
    return ran


def _baseline(trial: Trial, reference: Checkpoint) -> Attempt:
    # The source is run as it is meant, even if the engine would misread its config.
    ran = _run(trial, reference, None, **ENGINES[trial.engine].source_settings(reference.config))
    if ran.unexplained:
        _control(trial, reference)
    for finding in _judge(trial, reference, ran, ran):
        raise InputError(
            f"The source cannot be run, so nothing can be compared with it. {reference.label}: {finding.problem}. "
            "Leave out --against to run the checkpoint alone."
        )
    return ran


def _control(trial: Trial, checkpoint: Checkpoint) -> None:
    """An engine's error is held against a checkpoint only if that engine can run something else here."""
    ran = _attempt(trial, checkpoint, "control")
    if "error" in ran.result:
        raise _cannot_start(trial, _cause(trial, checkpoint, ran))


def _cannot_start(trial: Trial, cause: str) -> ResourceError:
    mend = "Name a build that can with --engine-python"
    if trial.device == "cpu":
        mend += ", or drop --device cpu, which hides the GPUs from it"
    return ResourceError(
        f"{trial.title} cannot start on this machine ({cause}), which says nothing of the checkpoint. {mend}."
    )


def _judge(trial: Trial, checkpoint: Checkpoint, ran: Attempt, source: Attempt | None) -> Iterator[Finding]:
    title, result = trial.title, ran.result
    fix = f"Check its config against its tensors, or quantize again with --target {trial.engine}"
    effect = "The model would run with other weights than those in its files"
    if missing := result.get("missing"):
        yield Finding(
            FindingCode.RUN_MISSING, trial.engine, f"the engine finds no values for {_some(missing)}", effect, fix
        )
    elif not ran.done:
        stage, cause = _STAGES[result["stage"]], _cause(trial, checkpoint, ran)
        if ran.status is None:
            problem = f"the engine hung while {stage} ({cause})"
            yield Finding(
                FindingCode.RUN_TIMEOUT,
                trial.engine,
                problem,
                "It gave no result",
                "If it is slow, raise --run-timeout",
            )
        else:
            problem = f"the engine {'failed' if 'error' in result else 'crashed'} while {stage} ({cause})"
            yield Finding(FindingCode.RUN_FAILED, trial.engine, problem, f"It does not run in {title}", fix)
    if not ran.done:
        return
    # Files may hold more than an engine builds, such as draft layers. A source shows which modules those are.
    unbuilt = {_module(name) for name in source.result["unused"]} if source else set()
    unused = [name for name in result["unused"] if _module(name) not in unbuilt]
    if ignored := unused if source else result["ignored"]:
        yield Finding(FindingCode.RUN_UNUSED, trial.engine, f"the engine has no use for {_some(ignored)}", effect, fix)
    elif unused:
        problem, effect = f"the engine builds no layer for {_some(unused)}", "The model runs without them"
        fix = "Pass --against to see whether the source has them too"
        yield Finding(FindingCode.RUN_UNUSED, trial.engine, problem, effect, fix, "warning")
    if not result["finite"]:
        problem = "the engine starts, but its outputs are NaN or infinite"
        yield Finding(FindingCode.RUN_NON_FINITE, trial.engine, problem, f"It gives nonsense in {title}", fix)


def _differs(trial: Trial, error: float, limit: float) -> Finding:
    problem = f"its outputs differ from the source's by {error:.3g}, past the limit of {limit:g}"
    fix = "If its weights pass, the engine misreads them or the model needs a finer scheme; or raise --max-output-error"
    return Finding(
        FindingCode.RUN_DIFFERS, trial.engine, problem, f"In {trial.title} it does not behave as the source does", fix
    )


def _cause(trial: Trial, checkpoint: Checkpoint, ran: Attempt) -> str:
    if ran.status is None:
        return f"stopped after {_seconds(trial, checkpoint):g} s"
    ending = f"signal {-ran.status}, {signal.strsignal(-ran.status)}" if ran.status < 0 else f"exit status {ran.status}"
    last, first = _brief(ran.result.get("error", ending)), _brief(ran.raised[0] if ran.raised else "")
    # An engine of many processes raises only that one of them failed.
    return last if first[:80] in last else f"{last[:200]}, after {first}"


def _brief(text: str) -> str:
    return " ".join(text.split())[:400].rstrip(".")


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} tensors, such as {names[0]}"


def _module(name: str) -> str:
    return name.rpartition(".")[0]
