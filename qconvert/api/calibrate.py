"""calibrate: run a model, and keep what each linear layer saw."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from qconvert import pipeline
from qconvert.api.guard import guarded
from qconvert.api.predictions import runnable
from qconvert.checkpoint.contents import SUFFIX, Checkpoint
from qconvert.errors import Finding, InputError
from qconvert.finding_codes import FindingCode
from qconvert.inputs.calibration_file import is_calibration, write_calibration
from qconvert.inputs.locate import Source, path_of
from qconvert.inputs.text_file import read_text
from qconvert.io.json_documents import Json
from qconvert.io.origin import unchanging
from qconvert.options import Progress, ReadOptions, adapter_name, advancing, check_tokens, machine_of
from qconvert.output.destination import existing_parent, inputs_of, refuse_occupied, refuse_overlap
from qconvert.plan.request import Calibrating
from qconvert.plan.source import StoredModel
from qconvert.report.record import identity, make_record, versions

if TYPE_CHECKING:
    from qconvert.inference.attention import Maxima
    from qconvert.inference.input_statistics import Gathered

TOKENS = 8192


class Measured(NamedTuple):
    """What one run of a model showed."""

    linear: "Gathered"
    cache: "Maxima"
    tokens: int
    is_short: bool  # the text ended before the tokens that were asked for


def calibrate(
    source: Source,
    output: Source,
    *,
    text: Source | None = None,
    tokens: int = TOKENS,
    seed: int = 0,
    adapter: Source | None = None,
    revision: str | None = None,
    device: str = "auto",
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
        opened = pipeline.read(source, options, adapter)[0]
        checkpoint = opened.checkpoint
        _check_output(path, checkpoint, text, overwrite)
        asked = Calibrating(None if text is None else read_text(text, tokens), tokens, seed, trust_remote_code)
        # Imported here, so that a refusal does not wait for torch.
        from qconvert.inference.loading import require_extra
        from qconvert.inference.model_device import choose_model_device
        from qconvert.runtime.measure.weight_samples import sample_weights

        require_extra("calibrate")
        machine = choose_model_device(device, threads)
        with unchanging(checkpoint.origin):
            with runnable(opened, options) as ready:
                measured = _measure(ready, asked, machine.name, threads, progress)
            weights = sample_weights(opened)
        gathered = measured.linear
        if not gathered.modules:
            raise InputError(f"The text reached no linear layer of {checkpoint.label}, so there is nothing to record.")
        settings = {"text": text and Path(text).name, "tokens": measured.tokens, "seed": None if text else seed}
        settings["adapter"] = adapter_name(adapter)
        vectors = {module: (squares.numpy(), maxima.numpy()) for module, (squares, maxima) in gathered.modules.items()}
        write_calibration(path, vectors, settings | {"source": identity(checkpoint)}, measured.cache, weights)
        findings = [_unseen(gathered.unseen)] if gathered.unseen else []
        summary = {"modules": len(vectors), "tokens": measured.tokens}
        sections = {"options": settings, "versions": versions(), "source": identity(checkpoint)}
        record = make_record("calibrate", summary, [], findings, (), _notes(measured, tokens), **sections)
        run = {"output": str(path), "device": machine.name, "device_reason": machine.reason}
        return record | {"run": run | {"seconds": round(time.monotonic() - started, 3)}}


def _measure(
    source: StoredModel, asked: Calibrating, device: str, threads: int | None, progress: Progress | None
) -> Measured:
    from qconvert.inference.attention import as_stored, watching_caches
    from qconvert.inference.input_statistics import statistics
    from qconvert.inference.loading import load
    from qconvert.inference.recording import record
    from qconvert.inference.tokens import encode_to_fit, sample, windows

    opening, body = encode_to_fit(source.checkpoint, asked.text, asked.tokens, asked.trust_remote_code)
    # Only the eager experts multiply by one expert's matrix at a time.
    with load(source.checkpoint, device, threads, asked.trust_remote_code, experts_implementation="eager") as loaded:
        if body:
            sequences = windows(loaded.model, opening, body, asked.tokens)
        else:
            sequences = sample(loaded.model, opening, asked.tokens, asked.seed, advancing(progress, 2 * asked.tokens))
        count = sum(map(len, sequences))
        drawn = 0 if body else asked.tokens
        with watching_caches(loaded.model) as cached:
            seen = record(loaded.model, sequences, advancing(progress, drawn + count, drawn))
        linear = statistics(source, loaded.model, seen)
        cache = as_stored(source, loaded.model, cached)
    return Measured(linear, cache, count, is_short=count < asked.tokens - len(opening))


def _notes(measured: Measured, asked_tokens: int) -> list[str]:
    notes = []
    if measured.is_short:
        notes.append(f"The text has only {measured.tokens:,} of the {asked_tokens:,} tokens asked for.")
    if idle := measured.linear.idle:
        notes.append(
            f"No token was routed to {len(idle)} experts' layers, such as {idle[0]}. "
            "They have the statistics of the experts beside them."
        )
    return notes


def _check_output(path: Path, checkpoint: Checkpoint, text: Source | None, overwrite: bool) -> None:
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


def _unseen(names: list[str]) -> Finding:
    problem = f"the text never reached {len(names)} linear layers, this among them"
    effect = "A search weighs their columns without calibration, and they can have no static input scale"
    return Finding(FindingCode.UNCALIBRATED, names[0], problem, effect, "For static activations, --skip them")
