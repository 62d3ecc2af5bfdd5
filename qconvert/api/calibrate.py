"""calibrate: run a model, and keep what each linear layer saw."""

import os
import time
from pathlib import Path

from qconvert import pipeline
from qconvert.api.guard import guarded
from qconvert.errors import Finding, InputError
from qconvert.options import Progress, advancing, check_tokens
from qconvert.report.record import identity, make_record, versions
from qconvert.storage.calibration import is_calibration, write_calibration
from qconvert.storage.checkpoint import SUFFIX, Checkpoint
from qconvert.storage.destination import existing_parent, inputs_of, refuse_occupied, refuse_overlap
from qconvert.storage.documents import Json
from qconvert.storage.locate import Source, path_of
from qconvert.storage.text import read_text

TOKENS = 8192


def calibrate(
    source: Source,
    output: Source,
    *,
    text: Source | None = None,
    tokens: int = TOKENS,
    seed: int = 0,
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
        started, path = time.monotonic(), path_of(output)
        check_tokens(tokens, seed)
        opened = pipeline.read(source, {"revision": revision})[0]
        checkpoint = opened.checkpoint
        _check_output(path, checkpoint, text, overwrite)
        # Imported here, so that a refusal does not wait for torch.
        from qconvert.runtime.inference.attention import as_stored, watching_caches
        from qconvert.runtime.inference.loading import load, require_extra
        from qconvert.runtime.inference.recording import record
        from qconvert.runtime.inference.statistics import statistics
        from qconvert.runtime.inference.text import encode, sample, windows

        require_extra("calibrate")
        opening, body = encode(checkpoint, None if text is None else read_text(text, tokens), trust_remote_code)
        # Only the eager experts multiply by one expert's matrix at a time.
        with load(checkpoint, device, threads, trust_remote_code, experts_implementation="eager") as loaded:
            if body:
                sequences = windows(loaded.model, opening, body, tokens)
            else:
                sequences = sample(loaded.model, opening, tokens, seed, advancing(progress, 2 * tokens))
            count, drawn = sum(map(len, sequences)), 0 if body else tokens
            with watching_caches(loaded.model) as cached:
                seen = record(loaded.model, sequences, advancing(progress, drawn + count, drawn))
            gathered, cache = statistics(opened, loaded.model, seen), as_stored(opened, loaded.model, cached)
        if not gathered.modules:
            raise InputError(f"The text reached no linear layer of {checkpoint.label}, so there is nothing to record.")
        settings = {"text": text and Path(text).name, "tokens": count, "seed": None if body else seed}
        vectors = {module: (squares.numpy(), maxima.numpy()) for module, (squares, maxima) in gathered.modules.items()}
        write_calibration(path, vectors, settings | {"source": identity(checkpoint)}, cache)
        notes = []
        if count < tokens - len(opening):
            notes.append(f"The text has only {count:,} of the {tokens:,} tokens asked for.")
        if gathered.idle:
            notes.append(
                f"No token was routed to {len(gathered.idle)} experts' layers, such as {gathered.idle[0]}. "
                "They have the statistics of the experts beside them."
            )
        findings = [_unseen(gathered.unseen)] if gathered.unseen else []
        summary = {"modules": len(vectors), "tokens": count}
        sections = {"options": settings, "versions": versions(), "source": identity(checkpoint)}
        result = make_record("calibrate", summary, [], findings, (), notes, **sections)
        return result | {"run": {"output": str(path), "seconds": round(time.monotonic() - started, 3)}}


def _check_output(path: Path, checkpoint: Checkpoint, text: Source | None, overwrite: bool) -> None:
    if path.suffix != SUFFIX:
        raise InputError(f"The output {path} will be a safetensors file. Give it a name that ends in {SUFFIX}.")
    # In the model's folder, loaders that read every safetensors file would take it for a shard.
    refuse_overlap(path, inputs_of(checkpoint) | ({path_of(text).resolve()} if text else set()))
    refuse_occupied(path, True, overwrite)
    if path.exists() and not is_calibration(path):
        raise InputError(f"{path} is not a calibration file, so --overwrite will not replace it. Choose another -o.")
    if not os.access(existing_parent(path), os.W_OK):
        raise InputError(f"The output {path} cannot be written. Choose another place.")


def _unseen(names: list[str]) -> Finding:
    problem = f"the text never reached {len(names)} linear layers, this among them"
    effect = "A search weighs their columns without calibration, and they can have no static input scale"
    return Finding("uncalibrated", names[0], problem, effect, "For static activations, --skip them", "warning")
