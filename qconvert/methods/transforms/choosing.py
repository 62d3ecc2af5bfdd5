"""Finding the transform that `--transform` asks for, or for `auto` the one that measures best."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from qconvert.backends.select import Device
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.layered_model import LayeredModel, build_layered_model
from qconvert.inference.progress import StartProgress, Steps
from qconvert.inference.sequences import in_batches, short_fitting_sequences
from qconvert.inference.transformers_guard import using_transformers
from qconvert.io.origin import unchanging
from qconvert.methods.planned_rounding import Rounding
from qconvert.methods.transforms import AUTO, ROTATE, SMOOTH
from qconvert.methods.transforms.residual_rotation import NotRotatableError, probe_logits, residual_rotation
from qconvert.methods.transforms.smoothing_pass import (
    PROBE_TOKENS,
    SmoothedModel,
    SmoothingPass,
    ValueRotation,
    are_same,
)
from qconvert.plan.request import Dataset
from qconvert.plan.source import StoredModel
from qconvert.plan.steps.transform.step import transformed
from qconvert.plan.steps.transform.stored_transform import Transform
from qconvert.schemes.formats import F32

# The most tokens that a transform is fitted to. Each channel has only one factor, so few are enough.
TOKENS = 2048
# Where a rotation competes, one sequence in so many is kept apart to score both on.
_SCORED_RATIO = 4


@dataclass(frozen=True)
class TransformSearch:
    """What finding a transform for one source takes."""

    source: StoredModel
    roundings: dict[str, Rounding]
    kept_weights: frozenset[str]  # quantized already, so that any change would round them a second time
    dataset: Dataset
    machine: Device
    scratch: Path
    start_progress: StartProgress

    def find(self, choice: str) -> Transform:
        """Returns the transform for a value of `--transform`. It has no terms if the model is best as it is."""
        checkpoint = self.source.checkpoint
        try:
            with unchanging(checkpoint.origin), using_transformers(checkpoint, self.machine.threads), torch.no_grad():
                return self._find(choice)
        except BrokenCheckpointError as error:
            problem = error.finding.problem
            raise InputError(f"--transform {choice} cannot run this model. {problem}. Use --transform none.") from error

    def _find(self, choice: str) -> Transform:
        model = self._model(self.source)
        sequences = short_fitting_sequences(model, replace(self.dataset, tokens=min(self.dataset.tokens, TOKENS)))
        if choice == SMOOTH:
            return self._smooth(model, sequences, "never", None).transform
        if choice == AUTO and self.kept_weights:
            return self._smooth(model, sequences, "measured", None).transform
        try:
            rotation, rotated_model = self._rotate(model, sequences[0][None, :PROBE_TOKENS], choice == ROTATE)
        except NotRotatableError as error:
            if choice == AUTO:
                return self._smooth(model, sequences, "measured", None).transform
            label = self.source.checkpoint.label
            raise InputError(f"--transform rotate does not apply to {label}: {error}. Use auto or smooth.") from None
        if choice == ROTATE:
            return rotation.then(self._smooth(rotated_model, sequences, "always", None).transform)

        scored_count = max(len(sequences) // _SCORED_RATIO, 1)
        scored_batch = torch.stack(sequences[:scored_count])
        fitted = sequences[scored_count:]
        plain = self._smooth(model, fitted, "measured", scored_batch)
        rotated = self._smooth(rotated_model, fitted, "measured", scored_batch)
        if rotated.kl is not None and plain.kl is not None and rotated.kl < plain.kl:
            return rotation.then(rotated.transform)
        return plain.transform

    def _model(self, source: StoredModel) -> LayeredModel:
        """Builds a model in FP32, so that even a small change in its outputs shows."""
        device = torch.device(self.machine.name)
        return build_layered_model(source, device, self.dataset.trust_remote_code, self.scratch, format=F32)

    def _rotate(self, model: LayeredModel, probe: Tensor, may_untie: bool) -> tuple[Transform, LayeredModel]:
        """Returns the residual stream's rotation and the rotated model, once that has given the source's logits."""
        rotation, source_logits = residual_rotation(model, probe, may_untie)
        rotated_model = self._model(transformed(self.source, rotation))
        if not are_same(probe_logits(rotated_model, probe), source_logits):
            raise NotRotatableError("with its residual stream rotated it gives other logits")
        return rotation, rotated_model

    def _smooth(
        self, model: LayeredModel, sequences: list[Tensor], value_rotation: ValueRotation, scored_batch: Tensor | None
    ) -> SmoothedModel:
        size = self.source.checkpoint.size
        steps = Steps(self.start_progress(size, 0), size, len(model.layers))
        smoothing = SmoothingPass(model, self.roundings, self.kept_weights, value_rotation)
        return smoothing.run(in_batches(sequences), scored_batch, steps)
