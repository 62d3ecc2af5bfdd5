"""The runs of a model that a plan can depend on. What they find waits in the stage, so a killed run goes on from it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from qconvert.api.spend_budget import within_budget
from qconvert.backends.select import Device
from qconvert.checkpoint.side_files import RECIPE_FILE
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.layered_model import build_layered_model
from qconvert.inference.model_device import choose_model_device
from qconvert.inference.observing import observe
from qconvert.inference.progress import StartProgress, Steps
from qconvert.inference.sequences import in_batches, short_fitting_sequences
from qconvert.inference.tokenizing import encode_dataset
from qconvert.inference.transformers_guard import using_transformers
from qconvert.inputs.calibration_file import Calibration
from qconvert.io.origin import unchanging
from qconvert.io.system import write_atomically
from qconvert.methods import measured_harm
from qconvert.methods.gptq.saved_state import folder_for_key, resume_key
from qconvert.methods.planned_rounding import roundings_of, weights_with_kept_codes
from qconvert.methods.transforms.choosing import TransformSearch
from qconvert.options import ReadOptions, machine_of, progress_counter
from qconvert.plan.conversion import Conversion
from qconvert.plan.method_traits import MethodTraits
from qconvert.plan.quantize.bit_budget import Sets
from qconvert.plan.recipe import Recipe, read_recipe
from qconvert.plan.request import Dataset, Request
from qconvert.plan.schedule import Job
from qconvert.plan.source import StoredModel
from qconvert.plan.steps.transform.stored_transform import Transform, file_content, parse_transforms


@dataclass(frozen=True)
class PlanRuns:
    """Runs one source on one dataset. `plan_runs` makes it."""

    source: StoredModel
    dataset: Dataset
    machine: Device
    folder: Path  # for this source, text and first plan alone
    options: ReadOptions

    @property
    def _start_progress(self) -> StartProgress:
        return partial(progress_counter, self.options.get("progress"))

    def budget_recipe(self, first: Conversion, request: Request, bits: float) -> Recipe:
        """Returns the recipe that meets `--budget`: by measured harm for a method that runs the model."""
        path = self.folder / f"budget-{bits}.toml"
        if not request.method.runs_model:
            write_atomically(path, first.documents[RECIPE_FILE])
        elif not path.exists():
            recipe = within_budget(self.source, request, bits, self.options, self._measure_harms)
            write_atomically(path, recipe.toml().encode())
        return read_recipe(path)

    def _measure_harms(self, variants: Sequence[Sets]) -> Sequence[Mapping[str, float]]:
        checkpoint = self.source.checkpoint
        dataset = replace(self.dataset, tokens=min(self.dataset.tokens, measured_harm.TOKENS))
        try:
            with unchanging(checkpoint.origin), using_transformers(checkpoint, self.machine.threads), torch.no_grad():
                device = torch.device(self.machine.name)
                model = build_layered_model(self.source, device, dataset.trust_remote_code, self.folder)
                batches = in_batches(short_fitting_sequences(model, dataset))
                steps = Steps(self._start_progress(checkpoint.size, 0), checkpoint.size, 2 * len(model.layers))
                return measured_harm.measure_harms(model, batches, variants, self.folder, steps)
        except BrokenCheckpointError as error:
            raise InputError(f"--budget cannot run this model. {error.finding.problem}. Use --method rtn.") from error

    def transform(self, choice: str, first: Conversion, method: MethodTraits) -> Transform | None:
        """Returns the transform for a value of `--transform`, or None if the model is best as it is."""
        path = self.folder / f"transform-{choice}.json"
        if not path.exists():
            operations = list(chain.from_iterable(shard.contents for shard in first.shards))
            roundings = roundings_of(operations, method.moves_weights)
            kept = weights_with_kept_codes(operations)
            search = TransformSearch(
                self.source, roundings, kept, self.dataset, self.machine, self.folder, self._start_progress
            )
            write_atomically(path, file_content([search.find(choice)]))
        (transform,) = parse_transforms(path.read_bytes(), str(path))
        return transform if transform.terms else None

    def calibration(self, model: StoredModel) -> Calibration:
        """Returns what `calibrate` would record of the source as it now is."""
        return observe(model, self.dataset, self.machine, self._start_progress).as_calibration()


def plan_runs(
    source: StoredModel, dataset: Dataset, jobs: Sequence[Job], folder: Path, options: ReadOptions
) -> PlanRuns:
    """Returns the runs for a first plan's jobs. What was found for any other plan, source or text is deleted."""
    machine = choose_model_device(*machine_of(options), one_gpu=True)
    text = encode_dataset(source.checkpoint, dataset)
    key = resume_key(source.checkpoint, dataset, text, jobs, torch.device(machine.name))
    return PlanRuns(source, dataset, machine, folder_for_key(folder, key), options)
