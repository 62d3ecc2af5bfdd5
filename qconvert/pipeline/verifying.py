"""The pipeline for checkpoints that exist already: their values are read and checked, and nothing is written."""

from collections.abc import Sequence

from qconvert.checks.verify_record import Verification, check_checkpoint
from qconvert.io.json_documents import Json
from qconvert.options import GateOptions, ReadOptions, hint_settings, machine_of, progress_counter


def verify_checkpoint(verification: Verification, options: GateOptions, run: Json) -> Json:
    """Returns the record of a checkpoint that has been read and paired with its source, and fills in `run`."""
    from qconvert.runtime.workers import workers_for

    device, threads = machine_of(options)
    candidate, reference = verification.origins
    with workers_for(options.get("ray"), device, threads, verification.batches) as workers:
        run |= workers.description
        advance = progress_counter(options.get("progress"), workers.size)
        measurements = workers.check(verification.batches, candidate, reference, advance)
    record = check_checkpoint(verification, measurements)
    record["options"] |= hint_settings(options)
    return record


def verify_together(verifications: Sequence[Verification], options: ReadOptions, run: Json) -> list[Json]:
    """Returns a record for each of several checkpoints with one source, which is read once. Fills in `run`."""
    from qconvert.runtime.measure.several_checkpoints import run_comparison
    from qconvert.runtime.workers import workers_for

    source = verifications[0].source if verifications else None
    if not source:
        return []
    plans = [verification.batches for verification in verifications]
    origins = [verification.origins[0] for verification in verifications]
    all_batches = [batch for batches in plans for batch in batches]
    device, threads = machine_of(options)
    with workers_for(None, device, threads, all_batches) as workers:
        run |= workers.description
        advance = progress_counter(options.get("progress"), workers.size)
        measurements = run_comparison(plans, origins, source.origin, workers.device, advance)
    return list(map(check_checkpoint, verifications, measurements))
