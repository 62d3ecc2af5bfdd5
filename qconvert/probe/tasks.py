"""The tasks that the user's own engine is given: to show how it builds a model, and to load one without its values."""

from dataclasses import replace
from typing import Any

from qconvert.probe.loader import Launch, Loader
from qconvert.probe.loading import is_eagle_head, load_hollow
from qconvert.probe.survey import survey

Json = dict[str, Any]


def do(loader: Loader, job: Json) -> Json:
    """Does a job of `inference/trial/loader_jobs.py`, and returns the entries of its result."""
    launch = Launch(job["folder"], trust_remote_code=job["trust_remote_code"])
    is_head = is_eagle_head(launch)
    launch = replace(launch, with_draft=is_head or (job["has_draft"] and _has_draft_model(loader, launch)))
    if job["task"] == "load":
        return load_hollow(loader, replace(launch, ranks=job["tensor_parallel"]), job["outline"])
    try:
        return {"surveys": survey(loader, launch, job["outline"])}
    except Exception:
        if is_head or not launch.with_draft:
            raise
    # The model's own layers are worth knowing, and loading the output will say what its draft model lacks.
    return {"surveys": survey(loader, replace(launch, with_draft=False), job["outline"])}


def _has_draft_model(loader: Loader, launch: Launch) -> bool:
    """Whether the engine can speculate with this architecture's draft layers at all."""
    try:
        with loader.serving(replace(launch, with_draft=True)):
            return True
    except Exception:
        return False
