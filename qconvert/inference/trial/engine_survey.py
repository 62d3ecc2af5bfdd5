"""Asks the user's own engine how it builds a model that our tables lack, and keeps the answer."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qconvert.engines import ENGINES
from qconvert.engines.serving.engine import ServingEngine
from qconvert.engines.serving.survey_rows import Surveyed, UnreadRulesError, rows_of_class
from qconvert.inference.trial.loader_jobs import Outline, ask_loader
from qconvert.inference.trial.trial_flags import Trial
from qconvert.io import system
from qconvert.io.json_documents import Json
from qconvert.layouts.common.config_section import without_quantization
from qconvert.models.model import Model
from qconvert.plan.source import StoredModel

# Of the answers that are kept. It is part of each one's name, so an older answer is never read.
CACHE_VERSION = 1
_DECODED_DTYPE = "BF16"


class Answer(NamedTuple):
    """What the engine has shown of a model."""

    rows: Mapping[str, str]  # of its table of layers; none if it was not asked, or could not say
    notes: list[str]


def ask_about(trial: Trial, source: StoredModel) -> Answer:
    """Returns the engine's own rows for a model, if the table lacks one of its layers or is of another version."""
    engine = ENGINES[trial.engine]
    if not isinstance(engine, ServingEngine) or source.checkpoint.config_file != "config.json":
        return Answer({}, [])
    if trial.has_tabled_version and not engine.lacks_layers(source.model):
        return Answer({}, [])
    config = without_quantization(source.checkpoint.config)
    outline = _dense_outline(source)
    cached = _cache_file(trial, config, outline)
    named = f"{trial.title} {trial.version}"
    surveys = _read_cached(cached)
    if surveys is None:
        task = {"task": "survey", "has_draft": source.model.has_draft}
        run = ask_loader(trial, source.checkpoint, config, outline, task)
        if not run.done:
            return Answer({}, [f"{named} could not build the model without weights ({run.cause})."])
        surveys = run.result["surveys"]
        _keep(cached, surveys)
    try:
        rows = rows_of_class([Surveyed(Model(config, source.model.shapes), surveys)])
    except UnreadRulesError as error:
        return Answer({}, [f"What {named} shows of the model cannot be used: {error}."])
    built = " and ".join(survey["class"] for survey in surveys.values())
    return Answer(rows, [f"The layers and their names are those of {built}, as {named} built it without weights."])


def _dense_outline(source: StoredModel) -> Outline:
    """Returns the tensors that the model has when it is not quantized."""
    outline = {}
    for name, weight in source.reading.weights.items():
        outline[name] = _DECODED_DTYPE if weight.scheme else weight.data.tensor.dtype, weight.shape
    return outline


def _cache_file(trial: Trial, config: Json, outline: Outline) -> Path:
    """Names an answer by all that it depends on. An answer that took the model's own code is not given without it."""
    question = [CACHE_VERSION, trial.python, trial.version, trial.trust_remote_code, config, outline]
    digest = hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()
    return system.user_cache() / "engines" / f"{trial.engine}-{digest}.json"


def _read_cached(file: Path) -> Json | None:
    try:
        surveys: Json = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None
    return surveys


def _keep(file: Path, surveys: Json) -> None:
    with suppress(OSError):  # it is only asked again
        system.write_atomically(file, json.dumps(surveys).encode())
