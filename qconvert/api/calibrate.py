"""calibrate: run a model, and keep what each linear layer saw."""

import os
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from qconvert import defaults, pipeline
from qconvert.api.guard import guarded
from qconvert.checkpoint.contents import SUFFIX, Checkpoint
from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.inputs.calibration_file import is_calibration, write_calibration
from qconvert.inputs.locate import Source, path_of
from qconvert.io.json_documents import Json
from qconvert.io.origin import unchanging
from qconvert.options import Progress, ReadOptions, adapter_name, check_tokens, machine_of, progress_counter
from qconvert.output.destination import existing_parent, inputs_of, refuse_occupied, refuse_overlap
from qconvert.pipeline.publishing import finish
from qconvert.plan.request import read_dataset
from qconvert.plan.steps import StepOptions
from qconvert.report.record import identity, make_record, versions

if TYPE_CHECKING:
    from qconvert.inference.observing import Observations


def calibrate(
    source: Source,
    output: Source,
    *,
    text: Source | None = None,
    tokens: int = defaults.CALIBRATE_TOKENS,
    seed: int = defaults.SEED,
    adapter: Source | None = None,
    revision: str | None = None,
    device: str = defaults.DEVICE,
    threads: int | None = None,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Json:
    """Write the file that `quantize` takes as `calibration`, from a text file or else from the model's own samples.

    `progress` counts tokens; a sampled one counts twice, as it is drawn and as it is recorded.
    """
    with guarded():
        started = time.monotonic()
        path = path_of(output)
        check_tokens(tokens, seed)
        options: ReadOptions = {"revision": revision, "device": device, "threads": threads}
        device, threads = machine_of(options)
        model = pipeline.read(source, options, StepOptions(adapter=adapter))[0]
        checkpoint = model.checkpoint
        _check_output(path, checkpoint, text, overwrite)
        dataset = read_dataset(text, tokens, seed, trust_remote_code)

        # Imported here, so that a refusal does not wait for torch.
        from qconvert.inference.architecture import require_extra
        from qconvert.inference.model_device import choose_model_device
        from qconvert.inference.observing import observe
        from qconvert.runtime.measure.weight_samples import sample_weights

        require_extra("calibrate")
        machine = choose_model_device(device, threads, one_gpu=True)
        with unchanging(checkpoint.origin):
            observations = observe(model, dataset, machine, partial(progress_counter, progress))
            weight_samples = sample_weights(model)
        if not observations.linear.modules:
            raise InputError(f"The text reached no linear layer of {checkpoint.label}, so there is nothing to record.")

        settings = {
            "text": Path(text).name if text else None,
            "tokens": observations.tokens,
            "seed": None if text else seed,
            "adapter": adapter_name(adapter),
        }
        vectors = {}
        for module, statistic in observations.linear.modules.items():
            vectors[module] = (statistic.squares.numpy(), statistic.maxima.numpy())
        details = settings | {"source": identity(checkpoint)}
        write_calibration(path, vectors, details, observations.cache, weight_samples)

        record = _record(checkpoint, observations, settings, asked_tokens=tokens)
        run = {"output": str(path), "device": machine.name, "device_reason": machine.reason}
        return finish(record, run, started, reports=())


def _check_output(path: Path, checkpoint: Checkpoint, text: Source | None, overwrite: bool) -> None:
    """Raises, before the model runs, if the calibration file cannot or must not be written at this path."""
    if path.suffix != SUFFIX:
        raise InputError(f"The output {path} will be a safetensors file. Give it a name that ends in {SUFFIX}.")
    # In the model's folder, loaders that read every safetensors file would take it for a shard.
    inputs = inputs_of(checkpoint)
    if text:
        inputs.add(path_of(text).resolve())
    refuse_overlap(path, inputs)
    refuse_occupied(path, True, overwrite)
    if path.exists() and not is_calibration(path):
        raise InputError(f"{path} is not a calibration file, so --overwrite will not replace it. Choose another -o.")
    if not os.access(existing_parent(path), os.W_OK):
        raise InputError(f"The output {path} cannot be written. Choose another place.")


def _record(checkpoint: Checkpoint, observations: "Observations", settings: Json, asked_tokens: int) -> Json:
    """Returns the record of a calibration, but for its `run` section."""
    unseen = observations.linear.unseen
    findings = [_unseen_layers(unseen)] if unseen else []
    summary = {"modules": len(observations.linear.modules), "tokens": observations.tokens}
    notes = _notes(observations, asked_tokens)
    sections = {"options": settings, "versions": versions(), "source": identity(checkpoint)}
    return make_record("calibrate", summary, [], findings, (), notes, **sections)


def _notes(observations: "Observations", asked_tokens: int) -> list[str]:
    notes = []
    if observations.is_short:
        notes.append(f"The text has only {observations.tokens:,} of the {asked_tokens:,} tokens asked for.")
    if observations.is_built_in:
        notes.append("The model is too large to sample its own text here, so it ran on Python's language reference.")
    idle = observations.linear.idle
    if idle:
        notes.append(
            f"No token was routed to {len(idle)} experts' layers, such as {idle[0]}. "
            "They have the statistics of the experts beside them."
        )
    return notes


def _unseen_layers(names: list[str]) -> Finding:
    problem = f"the text never reached {len(names)} linear layers, this among them"
    effect = "A search weighs their columns without calibration, and they can have no static input scale"
    return Finding(FindingCode.UNCALIBRATED, names[0], problem, effect, "For static activations, --skip them")
