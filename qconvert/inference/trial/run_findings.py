"""What a run in an engine shows to be wrong with a checkpoint."""

from collections.abc import Sequence

from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.inference.trial.process import Attempt
from qconvert.inference.trial.trial_flags import Trial

_STAGES = {"start": "starting", "load": "loading it", "run": "running it"}
_OTHER_WEIGHTS = "The model would run with other weights than those in its files"


def findings_of(trial: Trial, run: Attempt, source_run: Attempt | None) -> list[Finding]:
    """Returns the findings of one run. `source_run` is that of the checkpoint that it is compared with, if any."""
    findings = []
    missing = run.result.get("missing")
    if missing:
        problem = f"the engine finds no values for {_some(missing)}"
        findings.append(Finding(FindingCode.RUN_MISSING, trial.engine, problem, _OTHER_WEIGHTS, _usual_fix(trial)))
    if not run.done:
        return findings or [_unfinished(trial, run)]
    unused = _unused_tensors(trial, run, source_run)
    if unused:
        findings.append(unused)
    if run.result.get("finite") is False:
        problem = "the engine starts, but its outputs are NaN or infinite"
        effect = f"It gives nonsense in {trial.title}"
        findings.append(Finding(FindingCode.RUN_NON_FINITE, trial.engine, problem, effect, _usual_fix(trial)))
    return findings


def differing_outputs(trial: Trial, error: float, limit: float) -> Finding:
    """Returns the finding that the outputs lie further from the source's than the limit allows."""
    problem = f"its outputs differ from the source's by {error:.3g}, past the limit of {limit:g}"
    effect = f"In {trial.title} it does not behave as the source does"
    fix = "If its weights pass, the engine misreads them or the model needs a finer scheme; or raise --max-output-error"
    return Finding(FindingCode.RUN_DIFFERS, trial.engine, problem, effect, fix)


def _unfinished(trial: Trial, run: Attempt) -> Finding:
    stage = _STAGES[run.result["stage"]]
    if run.timed_out:
        problem = f"the engine hung while {stage} ({run.cause})"
        fix = "If it is slow, raise --run-timeout"
        return Finding(FindingCode.RUN_TIMEOUT, trial.engine, problem, "It gave no result", fix)
    ending = "failed" if "error" in run.result else "crashed"
    problem = f"the engine {ending} while {stage} ({run.cause})"
    effect = f"It does not run in {trial.title}"
    return Finding(FindingCode.RUN_FAILED, trial.engine, problem, effect, _usual_fix(trial))


def _unused_tensors(trial: Trial, run: Attempt, source_run: Attempt | None) -> Finding | None:
    """Returns the finding for tensors that the engine did not load, if there are any.

    Files may hold more than an engine builds, such as draft layers. A source shows which modules those are. Without
    one, only a tensor of a layer that was built is an error.
    """
    unused = run.result["unused"]
    if source_run:
        unbuilt = {_module_of(name) for name in source_run.result["unused"]}
        ignored = [name for name in unused if _module_of(name) not in unbuilt]
    else:
        ignored = run.result["ignored"]
    if ignored:
        problem = f"the engine has no use for {_some(ignored)}"
        return Finding(FindingCode.RUN_UNUSED, trial.engine, problem, _OTHER_WEIGHTS, _usual_fix(trial))
    if unused and not source_run:
        problem = f"the engine builds no layer for {_some(unused)}"
        fix = "Pass --against to see whether the source has them too"
        return Finding(FindingCode.RUN_UNUSED, trial.engine, problem, "The model runs without them", fix, "warning")
    return None


def _usual_fix(trial: Trial) -> str:
    return f"Check its config against its tensors, or quantize again with --target {trial.engine}"


def _some(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{len(names):,} tensors, such as {names[0]}"


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]
