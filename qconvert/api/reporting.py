"""--report, around a whole verb: no report lands on an input, and each is written even if the verb is refused."""

import inspect
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

from qconvert.api.guard import guarded
from qconvert.io.json_documents import Json
from qconvert.options import as_sources
from qconvert.report.refusal import explain, refusal_record
from qconvert.report.writing import check_reports, write_refusal

P = ParamSpec("P")
# The parameters, of any verb, that name something to be read.
INPUT_PARAMETERS = (
    "source",
    "checkpoint",
    "checkpoints",
    "against",
    "adapter",
    "like",
    "baseline",
    "recipe",
    "calibration",
    "text",
    "reference",
)


def reported(verb: Callable[P, Json]) -> Callable[P, Json]:
    """Decorates a verb that takes `report`. If the verb raises, each report says why, and the error goes on up."""
    signature = inspect.signature(verb)

    @wraps(verb)
    def run(*args: P.args, **kwargs: P.kwargs) -> Json:
        if not kwargs.get("report"):
            return verb(*args, **kwargs)
        started = time.monotonic()
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments | kwargs
        reports = _paths(arguments, ["report"])
        inputs = _paths(arguments, INPUT_PARAMETERS)
        try:
            with guarded():
                check_reports(reports, inputs)
            return verb(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:
            status, message = explain(error)
            record = refusal_record(verb.__name__, status, message, time.monotonic() - started)
            write_refusal(record, reports, inputs, _paths(arguments, ["output"]))
            raise

    return run


def _paths(arguments: Mapping[str, Any], parameters: Iterable[str]) -> list[Path]:
    """Returns every path that these parameters were given. An empty one is left for the verb to refuse."""
    paths = []
    for parameter in parameters:
        for path in as_sources(arguments.get(parameter) or ()):
            if os.fspath(path).strip():
                paths.append(Path(os.path.expanduser(path)))
    return paths
