"""compare: several checkpoints against one source, side by side."""

import os
import time
from collections.abc import Sequence
from typing import Unpack

from qconvert import pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.predictions import predicting
from qconvert.api.reporting import reported
from qconvert.checks.compare_record import joined_record
from qconvert.checks.verify_record import Verification, unreadable
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.trial.engine_trial import Tried
from qconvert.inputs.locate import Source, path_of
from qconvert.io.json_documents import Json
from qconvert.options import CompareOptions, adapter_name, hints_of, reports_of, thresholds_of
from qconvert.plan.source import matching, open_candidate


@reported
def compare(
    checkpoints: Sequence[Source],
    against: Source,
    *,
    against_revision: str | None = None,
    adapter: Source | None = None,
    logits: bool = False,
    text: Source | None = None,
    trust_remote_code: bool = False,
    **options: Unpack[CompareOptions],
) -> Json:
    """Verify each checkpoint against one source, which is read once.

    The record's `summary.variants` has a row for each, and its `passed` is False if any of them fails.
    """
    refuse_unknown("compare", options, CompareOptions)
    with guarded():
        started, thresholds, reports = (
            time.monotonic(),
            thresholds_of({"waive": options.get("waive", ())}),
            reports_of(options),
        )
        listed = [checkpoints] if isinstance(checkpoints, str | os.PathLike) else list(checkpoints)
        names = [str(each) for each in listed]
        if not names or len(set(names)) < len(names):
            raise InputError("compare needs one checkpoint or more, each named once.")
        if text is not None and not logits:
            raise InputError("--text needs --logits.")
        references = pipeline.read(against, options | {"revision": against_revision}, adapter)
        settings: Json = {"target": [], "tensor_parallel": 1, "run": None}
        records, opened = dict[str, Json](), {}
        for name, given in zip(names, listed, strict=True):
            try:
                opened[name] = open_candidate(given, options.get("revision"), hints_of(options))
            except BrokenCheckpointError as error:
                records[name] = unreadable(error.finding, references[0], settings, thresholds)
        held = predicting(references[0], text, trust_remote_code, options) if logits else lambda _: Tried()
        pairs = ((matching(parts, references), matching(references, parts)) for parts in opened.values())
        each = [Verification(*pair, settings, thresholds, held(pair[0][0])) for pair in pairs]
        run = dict[str, object]()
        records |= zip(opened, pipeline.compare(each, options, run), strict=True)
        record = joined_record({name: records[name] for name in names}, references, thresholds)
        record["options"] = {
            "adapter": adapter_name(adapter),
            "text": None if text is None else path_of(text).name,
            "waive": list(thresholds.waive),
        }
        return pipeline.finish(record, run, started, reports)
