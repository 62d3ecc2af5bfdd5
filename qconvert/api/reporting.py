"""--report, around a whole verb: no report lands on an input, and each is written even if the verb is refused."""

import inspect
import os
import time
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec

from qconvert.api.guard import guarded
from qconvert.io.json_documents import Json
from qconvert.report.refusal import explain, refusal_record
from qconvert.report.writing import check_reports, write_refusal

P = ParamSpec("P")
# The parameters, of any verb, that name something to be read.
INPUTS = (
    *("source", "checkpoint", "checkpoints", "against", "adapter", "like"),
    *("baseline", "recipe", "calibration", "text"),
)


def reported(verb: Callable[P, Json]) -> Callable[P, Json]:
    """Decorates a verb that takes `report`."""
    signature = inspect.signature(verb)

    @wraps(verb)
    def run(*args: P.args, **kwargs: P.kwargs) -> Json:
        if not kwargs.get("report"):
            return verb(*args, **kwargs)
        started = time.monotonic()
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        arguments = bound.arguments | kwargs
        reports = _paths(arguments, "report")
        inputs = _paths(arguments, *INPUTS)
        try:
            with guarded():
                check_reports(reports, inputs)
            return verb(*args, **kwargs)
        except (Exception, KeyboardInterrupt) as error:
            record = refusal_record(verb.__name__, *explain(error), time.monotonic() - started)
            write_refusal(record, reports, inputs, _paths(arguments, "output"))
            raise

    return run


def _paths(arguments: Mapping[str, Any], *names: str) -> list[Path]:
    """Every path that these arguments hold. An empty one is left for the verb to refuse."""
    paths = []
    for name in names:
        value = arguments.get(name) or ()
        for each in [value] if isinstance(value, str | os.PathLike) else value:
            if os.fspath(each).strip():
                paths.append(Path(os.path.expanduser(each)))
    return paths
