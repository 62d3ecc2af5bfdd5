"""--logits and --max-kl: checking their flags, and turning a comparison of predictions into parts of a record."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert.api.guard import advising
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.logits_request import LogitsRequest
from qconvert.inference.trial.engine_trial import Tried
from qconvert.options import ReadOptions, machine_of, progress_counter
from qconvert.output.destination import existing_parent, inputs_of, refuse_overlap
from qconvert.plan.source import StoredModel

if TYPE_CHECKING:
    from qconvert.inference.logits import Comparer


@dataclass(frozen=True)
class Predictions:
    """Compares checkpoints' predictions with one source's. `predictions_of` makes it."""

    comparer: "Comparer"
    way_out: str = ""  # how to do without the comparison, for a user who did not ask for it

    def run_source(self) -> None:
        """Runs the source now, where otherwise the first comparison would."""
        with advising(self.way_out):
            self.comparer.reference  # noqa: B018

    def compare(self, candidate: StoredModel) -> Tried:
        """Runs a checkpoint. That it does not load whole, or does not run, is a finding."""
        try:
            figures = self.comparer.compare(self.comparer.prepare(candidate))
        except BrokenCheckpointError as error:
            return Tried(findings=[error.finding])
        return Tried(summary={"logits": figures})


def predictions_of(
    source: StoredModel, request: LogitsRequest, options: ReadOptions, candidates: Sequence[StoredModel] = ()
) -> Predictions:
    """Refuses, before any weight is read, a source, a text or any of the candidates that cannot be measured."""
    from qconvert.inference.architecture import require_extra

    require_extra("Measuring a model")
    from qconvert.inference.logits import comparer_for
    from qconvert.inference.model_device import choose_model_device

    if request.reference:
        _check_reference_path(request.reference, [source, *candidates])
    machine = choose_model_device(*machine_of(options), one_gpu=True)
    comparer = comparer_for(source, request, machine, partial(progress_counter, options.get("progress")))
    for candidate in candidates:
        with suppress(BrokenCheckpointError):  # `compare` reports it
            comparer.prepare(candidate)
    return Predictions(comparer)


def _check_reference_path(path: Path, models: Sequence[StoredModel]) -> None:
    """Raises if a new file could not be written there, or would lie where a loader might take it for a shard."""
    if path.exists():
        return
    for model in models:
        refuse_overlap(path, inputs_of(model.checkpoint))
    if not os.access(existing_parent(path), os.W_OK):
        raise InputError(f"--reference {path} cannot be written. Choose another place.")
