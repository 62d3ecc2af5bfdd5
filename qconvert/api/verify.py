"""verify: audit a checkpoint, and hold it against its source."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Unpack

from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.options import (
    GateOptions,
    advancing,
    gates_of,
    hints_of,
    open_parts,
    open_whole_parts,
    reports_of,
    targets_of,
)
from qconvert.backends.select import choose, workload
from qconvert.checks.completeness import audit_decoder, audit_experts
from qconvert.checks.config import audit_files, audit_weights
from qconvert.checks.gates import Gates, judge_totals
from qconvert.checks.values import Results, joined_results
from qconvert.engines import Verdict, verdicts
from qconvert.engines.case import Deployment
from qconvert.engines.rules import NOT_RUN
from qconvert.errors import BrokenCheckpointError, Finding, InputError
from qconvert.layouts.stamp import Stamp
from qconvert.models.roles import BY_DEFAULT, OPTIONAL
from qconvert.plan.pairing import Pair, pair_parts, pair_submodels
from qconvert.plan.source import StoredModel, roundings
from qconvert.plan.verify import CheckBatch, plan_verify
from qconvert.report.files import check_reports, write_reports
from qconvert.report.parts import joined_layout, joined_verdicts, named_findings, named_row, prefixes
from qconvert.report.record import identity, make_record, totals, versions, weight_row
from qconvert.runtime.check import Measurement, work_size
from qconvert.runtime.cluster import connect
from qconvert.runtime.inference.trial import run_trial, trial_of
from qconvert.runtime.run import run_rounds
from qconvert.storage.checkpoint import Checkpoint, folder_of
from qconvert.storage.documents import Json
from qconvert.storage.locate import Source, path_of

OF_VALUES = ("max-error", "block-error", "scale-bias", "copy-differs")  # findings that do not keep a model from loading
ROUNDABLE = OPTIONAL | BY_DEFAULT


def verify(
    checkpoint: Source,
    against: Source | None = None,
    *,
    against_revision: str | None = None,
    target: str | Sequence[str] = (),
    tensor_parallel: int = 1,
    logits: bool = False,
    text: Source | None = None,
    max_kl: float | None = None,
    trust_remote_code: bool = False,
    run: str | None = None,
    engine_python: Source | None = None,
    run_timeout: float | None = None,
    max_output_error: float | None = None,
    **options: Unpack[GateOptions],
) -> Json:
    """Audit a checkpoint from any tool and, given its source, measure its error. The arguments are the command's flags.

    A broken checkpoint is not an exception: the record's `passed` is False, and its `findings` say why.
    """
    refuse_unknown("verify", options, GateOptions)
    with guarded():
        started, gates, hints = time.monotonic(), gates_of(options, max_kl), hints_of(options)
        targets, reports = targets_of(target, tensor_parallel), reports_of(options)
        if against is None:
            needs = {"--max-error": gates.max_error, "--max-block-error": gates.max_block_error}
            needs |= {"--max-output-error": max_output_error}
            for flag, value in (needs | {"--logits": logits or None, "--against-revision": against_revision}).items():
                if value is not None:
                    raise InputError(f"{flag} needs --against, to have something to compare with.")
        if not logits and (text is not None or max_kl is not None):
            raise InputError("--text and --max-kl need --logits.")
        check_reports(reports, [path_of(source) for source in (checkpoint, against) if source is not None])
        machine = tensor_parallel, options.get("device", "auto"), options.get("threads")
        trial = trial_of(run, engine_python, run_timeout, max_output_error, trust_remote_code, *machine)
        references = [] if against is None else open_whole_parts(against, options | {"revision": against_revision})
        reference = references[0] if references else None
        sections: Json = {
            "options": {"target": targets, "tensor_parallel": tensor_parallel, "run": run, **asdict(gates)},
            "versions": versions(),
            "source": identity(reference.checkpoint) if reference else None,
        }
        ran: Json = {}
        try:
            candidates = open_parts(checkpoint, options.get("revision"), hints)
        except BrokenCheckpointError as error:
            summary = totals([], "unknown", 0, 0) | Results(gates, Stamp()).summary([])
            record = make_record("verify", summary, [], [error.finding], checkpoint=None, **sections)
        else:
            candidate = candidates[0]
            # First, so that a missing extra or text is refused before the weights are read.
            predictions, unrun = (
                _run_both(candidate, reference, text, trust_remote_code, options) if logits and reference else ({}, [])
            )
            tried = run_trial(trial, candidate.checkpoint, reference.checkpoint if reference else None)
            rows, summary, findings = _check(candidates, references, gates, options, ran)
            predicted = joined_verdicts(_verdicts(part, tensor_parallel) for part in candidates)
            found = tried.settle([_doubted(verdict, findings) for verdict in predicted])
            findings += [_unmet(each) for each in tried.settle(predicted) if each.engine in targets and not each.loads]
            summary |= predictions | tried.summary
            ran |= tried.run
            findings += [*unrun, *tried.findings]
            findings += judge_totals(summary, gates)
            record = make_record(
                "verify", summary, rows, findings, found, checkpoint=identity(candidate.checkpoint), **sections
            )
        record["run"] = ran | {"seconds": round(time.monotonic() - started, 3)}
        write_reports(record, reports)
        return record


def _verdicts(opened: StoredModel, tensor_parallel: int) -> list[Verdict]:
    return verdicts(Deployment(opened.reading, opened.model, tensor_parallel, opened.checkpoint.is_file))


def _doubted(verdict: Verdict, findings: Sequence[Finding]) -> Verdict:
    """Engines were only ever tried on sound checkpoints."""
    faults = (each.code for each in findings if each.severity == "error" and each.code not in OF_VALUES)
    if verdict.loads and (fault := next(faults, None)):
        return Verdict(verdict.engine, None, f"Its form suits the engine, but it has the fault {fault}.", NOT_RUN)
    return verdict


def _unmet(verdict: Verdict) -> Finding:
    engine, problem = verdict.engine, verdict.reason.rstrip(".")
    return Finding("target", engine, problem, f"{engine} may not load it", f"Quantize with --target {engine}")


def _run_both(
    candidate: StoredModel, reference: StoredModel, text: Source | None, trust_remote_code: bool, options: GateOptions
) -> tuple[Json, list[Finding]]:
    from qconvert.runtime.inference.logits import compare_logits

    device, threads = options.get("device", "auto"), options.get("threads")
    try:
        return {"logits": compare_logits(candidate, reference, text, device, trust_remote_code, threads)}, []
    except BrokenCheckpointError as error:
        return {}, [error.finding]


def _check(
    candidates: Sequence[StoredModel], references: Sequence[StoredModel], gates: Gates, options: GateOptions, run: Json
) -> tuple[list[Json], Json, list[Finding]]:
    """Rows and totals are of the model, or of a pipeline's denoisers. Submodels give only findings."""
    checkpoint, source = candidates[0].checkpoint, references[0].checkpoint if references else None
    pairs, findings = pair_parts(candidates, references)
    submodels, lost = pair_submodels(checkpoint, source)
    planned = [plan_verify(*pair) for pair in (*pairs, *submodels.values())]
    outcomes = iter(_run([each for rounds, _ in planned for each in rounds], checkpoint, source, options, run))
    names, rows, each = prefixes(checkpoint), list[Json](), list[Results]()
    for prefix, pair, (rounds, unmatched) in zip(names, pairs, planned, strict=False):
        own, results, loose = _judge(pair, rounds, outcomes, gates)
        rows += [named_row(prefix, row) for row in own]
        findings += named_findings(prefix, (*_audit(pair), *unmatched, *loose))
        each.append(results)
    joined = joined_results(names, each)
    findings += [*joined.findings, *lost]
    for (file, pair), (rounds, unmatched) in zip(submodels.items(), planned[len(pairs) :], strict=True):
        copied = _judge(pair, rounds, outcomes, gates)[1]
        findings += named_findings(folder_of(file) or f"{file}/", (*unmatched, *copied.findings))
    layout, described = joined_layout(part.reading.layout for part in candidates), identity(checkpoint)
    summary = totals(rows, layout, described["bytes"], described["files"]) | joined.summary(rows)
    if references:
        summary["source_bytes"] = sum(pair.reference.checkpoint.size for pair in pairs if pair.reference)
    return rows, summary, findings


def _audit(pair: Pair) -> list[Finding]:
    checkpoint, reading, model = pair.candidate.checkpoint, pair.candidate.reading, pair.candidate.model
    whole = not checkpoint.is_file
    findings = [*audit_files(checkpoint, reading), *audit_weights(reading, model, whole)]
    if whole and not reading.faults and pair.reference is None:  # a source says better what should be there
        findings += [*audit_experts(model, True), *audit_decoder(model)]
    return findings


def _run(
    rounds: Sequence[CheckBatch], checkpoint: Checkpoint, source: Checkpoint | None, options: GateOptions, run: Json
) -> list[Measurement]:
    checks = [check for each in rounds for check in each.checks]
    size = sum(map(work_size, checks))
    origins = checkpoint.origin, source.origin if source else None
    asked = options.get("device", "auto"), options.get("threads")
    with connect(options.get("ray"), *asked) as cluster:
        device = cluster.device if cluster else choose(*asked, workload(size, len(checks)))
        run |= {"device": device.name, "device_reason": device.reason, "threads": device.threads}
        advance = advancing(options.get("progress"), size)
        if cluster:
            return cluster.run_rounds(rounds, *origins, advance)
        return run_rounds(rounds, *origins, device, advance)


def _judge(
    pair: Pair, rounds: Sequence[CheckBatch], outcomes: Iterator[Measurement], gates: Gates
) -> tuple[list[Json], Results, list[Finding]]:
    """Takes one outcome for each of the pair's checks. The findings are those of scales that belong to no weight."""
    (candidate, reference), reading = pair, pair.candidate.reading
    results, rows, findings = Results(gates, reading.stamp, candidate.model), [], list[Finding]()
    for check, outcome in zip((check for each in rounds for check in each.checks), outcomes, strict=False):
        weight, view = check.candidate, check.reference
        if weight.name not in reading.weights:  # a cache's scale
            findings += outcome.findings
            continue
        earlier = set(candidate.history.get(weight.name, ()))
        rows.append(weight_row(weight) | ({"scheme": max(earlier)} if earlier and not weight.scheme else {}))
        theirs = roundings(reference, view) if reference and view else set()
        # Our own output knows its past. A scheme that only the reference has been through makes the two siblings.
        is_ours = weight.scheme is not None and reading.stamp != Stamp()
        earlier = (earlier ^ theirs) - ({weight.scheme_name} & theirs) if is_ours else earlier - theirs
        # With a limit from the user, a dense linear layer may have been rounded by some other tool.
        may_differ = (
            gates.max_error is not None and not weight.scheme and candidate.model.role(weight.name) in ROUNDABLE
        )
        results.add(rows[-1], check, outcome, earlier, may_differ and not reading.reader)
    return rows, results, findings
