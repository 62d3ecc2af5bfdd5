"""compare: several checkpoints against one source, side by side."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from qconvert import defaults, pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.predictions import predictions_of
from qconvert.api.reporting import reported
from qconvert.api.text_flags import logits_request, refuse_without_logits
from qconvert.checks.compare_record import joined_record
from qconvert.checks.verify_record import Verification, unreadable
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.trial.engine_trial import Tried
from qconvert.inputs.locate import Source
from qconvert.io.json_documents import Json
from qconvert.options import CompareOptions, adapter_name, as_sources, hints_of, reports_of, thresholds_of
from qconvert.pipeline.publishing import finish
from qconvert.pipeline.verifying import verify_together
from qconvert.plan.source import matching, open_candidate
from qconvert.plan.steps import StepOptions
from qconvert.plan.steps.transform.step import transformed_like


@reported
def compare(
    checkpoints: Sequence[Source],
    against: Source,
    *,
    against_revision: str | None = None,
    adapter: Source | None = None,
    logits: bool = False,
    text: Source | None = None,
    tokens: int | None = None,
    sequence_length: int | None = None,
    reference: Source | None = None,
    trust_remote_code: bool = False,
    **options: Unpack[CompareOptions],
) -> Json:
    """Verify each checkpoint against one source, which is read once.

    The record's `summary.variants` has a row for each, and its `passed` is False if any of them fails.
    """
    refuse_unknown("compare", options, CompareOptions)
    with guarded():
        started = time.monotonic()
        thresholds = thresholds_of({"waive": options.get("waive", ())})
        reports = reports_of(options)
        variants = _by_name(checkpoints)
        if not logits:
            refuse_without_logits(text=text, tokens=tokens, sequence_length=sequence_length, reference=reference)
        request = logits_request(text, tokens, sequence_length, reference, trust_remote_code)
        references = pipeline.read(against, options | {"revision": against_revision}, StepOptions(adapter=adapter))

        # Each variant gets the record that a plain `verify` would give it.
        settings: Json = {"target": [], "tensor_parallel": defaults.TENSOR_PARALLEL, "run": None}
        records: dict[str, Json] = {}
        readable: dict[str, Verification] = {}
        for name, checkpoint in variants.items():
            try:
                parts = open_candidate(checkpoint, options.get("revision"), hints_of(options))
                counterparts, transform = transformed_like(matching(references, parts), parts[0])
                candidates = matching(parts, references)
                readable[name] = Verification(candidates, counterparts, settings, thresholds, Tried(), None, transform)
            except BrokenCheckpointError as error:
                records[name] = unreadable(error.finding, references[0], settings, thresholds)

        verifications = list(readable.values())
        if logits:
            models = [verification.candidates[0] for verification in verifications]
            predictions = predictions_of(references[0], request, options, models)
            pairs = zip(verifications, models, strict=True)
            verifications = [replace(verification, tried=predictions.compare(model)) for verification, model in pairs]

        run: Json = {}
        records.update(zip(readable, verify_together(verifications, options, run), strict=True))
        record = joined_record({name: records[name] for name in variants}, references, thresholds)
        record["options"] = {"adapter": adapter_name(adapter), **request.settings, "waive": list(thresholds.waive)}
        return finish(record, run, started, reports)


def _by_name(checkpoints: Sequence[Source]) -> dict[str, Source]:
    """Returns the checkpoints, in order, by their names in the record. Raises if there is none, or one is repeated."""
    listed = as_sources(checkpoints)
    variants = {str(checkpoint): checkpoint for checkpoint in listed}
    if not variants or len(variants) < len(listed):
        raise InputError("compare needs one checkpoint or more, each named once.")
    return variants
