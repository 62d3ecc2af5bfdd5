"""GPTQ's pass over a model, a decoder layer at a time. It leaves codes and scales in the stage, for the jobs."""

import gc
import hashlib
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.backends.select import Device
from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.layered_model import Carried, LayeredModel
from qconvert.inference.loading import require_extra, running
from qconvert.inference.model_device import choose_model_device
from qconvert.inference.tokens import encode_to_fit
from qconvert.inputs.calibration_file import Calibration
from qconvert.io.origin import unchanging
from qconvert.io.system import sync, trim_heap
from qconvert.methods.gptq import GPTQ
from qconvert.methods.gptq.decoder_layer import compensate_layer
from qconvert.methods.gptq.output_head import compensate_head, head_operation
from qconvert.methods.gptq.token_batches import batches_for
from qconvert.methods.method import MethodSummary, StartProgress
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import InScheme, Operation, Quantize
from qconvert.plan.quantize.activations import with_input_scales
from qconvert.plan.request import Dataset
from qconvert.plan.schedule import Job
from qconvert.plan.source import StoredModel
from qconvert.runtime.chosen_codes import Chosen, layer_path, read_facts, save_layer
from qconvert.runtime.pool import Pool
from qconvert.runtime.preparation import prepare
from qconvert.runtime.receipts import fingerprint
from qconvert.weights.weight import input_scale_of, weights_in


class State(NamedTuple):
    """All that a later run needs to go on from here."""

    done: int  # layers
    batches: list[Tensor]
    source: list[Carried] | None
    quantized: list[Carried] | None


def choose_device(device: str, threads: int | None) -> Device:
    """Where the pass will run. It holds one layer at a time, so it takes one GPU at most."""
    require_extra("--method gptq")
    return choose_model_device(device, threads, one_gpu=True)


def choose_codes(
    source: StoredModel,
    dataset: Dataset,
    jobs: Sequence[Job],
    folder: Path,
    machine: Device,
    start_progress: StartProgress,
) -> tuple[list[Job], MethodSummary]:
    """The jobs, with their operations pointed at what was chosen."""
    checkpoint, asked, start = source.checkpoint, dataset, start_progress
    place = torch.device(machine.name)
    operations = [op for job in jobs for batch in job.batches for op in batch.operations]
    try:
        encoded = encode_to_fit(checkpoint, asked.documents, asked.tokens, asked.trust_remote_code)
        folder = _own_folder(folder, _resume_key(checkpoint, asked, encoded, jobs, place))
        with unchanging(checkpoint.origin), running(checkpoint, machine.threads), torch.no_grad():
            model = LayeredModel(source, place, asked.trust_remote_code, folder)
            state, resumed = _run(model, _by_layer(model, operations), asked, encoded, folder, machine.threads, start)
            if (head := head_operation(model, operations)) and state.quantized and state.done == len(model.layers):
                save_layer(layer_path(folder, state.done), compensate_head(model, head, state.batches, state.quantized))
                state = _save(folder, State(state.done + 1, state.batches, None, None))
    except BrokenCheckpointError as error:
        raise InputError(
            f"--method gptq cannot run this model. {error.finding.problem}. Use --scale-rule search."
        ) from error
    files, whole = dict[str, str](), Chosen()
    for path in (layer_path(folder, number) for number in range(state.done)):
        names, facts = read_facts(path)
        files |= dict.fromkeys(names, str(path))
        whole.errors |= facts.errors
        whole.input_amax |= facts.input_amax
    counts = {"tokens": sum(map(Tensor.numel, state.batches)), "held_out_tokens": state.batches[-1].numel()}
    counts |= {"weights": len(files), "searched": sum(isinstance(op, Quantize) for op in operations) - len(files)}
    return _revised(jobs, operations, files, whole.input_amax, source), MethodSummary(
        GPTQ.name, whole.errors, counts, resumed
    )


def _resume_key(
    checkpoint: Checkpoint,
    asked: Dataset,
    encoded: tuple[list[int], list[int]],
    jobs: Sequence[Job],
    place: torch.device,
) -> str:
    """A digest of all that the codes depend on. The tokens stand for the text, the tokenizer and the chat template."""
    origin = checkpoint.origin
    own_code = sorted(file for file in origin.files if file.endswith(".py")) if asked.trust_remote_code else []
    facts = {
        "weights and plan": [fingerprint(job, origin) for job in jobs],
        "config": checkpoint.config,
        "code": {file: origin.stamp(file) for file in own_code},
        "trusts code": asked.trust_remote_code,
        "tokens": (encoded, asked.tokens, asked.seed),
        "device": torch.cuda.get_device_name(place) if place.type == "cuda" else "cpu",
        "libraries": (torch.__version__, version("transformers")),
    }
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def _own_folder(parent: Path, key: str) -> Path:
    """The folder for this key's layers. What was chosen under any other key is dropped."""
    folder = parent / key
    folder.mkdir(parents=True, exist_ok=True)
    for other in set(parent.iterdir()) - {folder}:
        shutil.rmtree(other)
    return folder


def _by_layer(model: LayeredModel, operations: Sequence[Operation]) -> dict[int, list[Operation]]:
    """What the pass cannot do is refused before it starts."""
    numbers = {weight.name: number for number in range(len(model.layers)) for weight in model.weights_of(number)}
    layers = defaultdict[int, list[Operation]](list)
    for op in (op for op in operations if isinstance(op, InScheme)):
        if (number := numbers.get(weights_in(op.source)[0].name)) is not None:
            layers[number].append(op)
        elif (scale := input_scale_of(op.target)) and scale.content is None:
            raise InputError(
                f"Static activations need the inputs of {op.target.module}, which is in no decoder layer. "
                "Leave it unquantized with --skip."
            )
    if not layers:
        raise InputError("--method gptq works on decoder layers, and no weight of those is to be quantized.")
    return dict(layers)


def _run(
    model: LayeredModel,
    layers: Mapping[int, Sequence[Operation]],
    asked: Dataset,
    encoded: tuple[list[int], list[int]],
    folder: Path,
    threads: int,
    start: StartProgress,
) -> tuple[State, int]:
    """Returns the last state, and how many layers an earlier run had finished."""
    sizes = [sum(weight.nbytes for weight in model.weights_of(number)) for number in range(len(model.layers))]
    state, sampling = _load(folder, model.device), 0 if asked.documents else sum(sizes)
    advance = start(sampling + sum(sizes), sampling + sum(sizes[: state.done]) if state else 0) or (lambda _: None)
    if state is None:
        state = _save(folder, State(0, batches_for(model, asked, encoded, sampling, advance), None, None))
    resumed = min(state.done, len(sizes))  # the head counts as one more
    model.load_rest(with_head=False)
    with Pool(Device("cpu", "", threads)) as pool:
        for number in range(state.done, len(sizes)):
            with model.store(weights := model.weights_of(number)) as store:
                prepared, tensors = prepare(pool, store, layers.get(number, ())), model.read(store, weights)
            model.fill(tensors)
            model.require(model.layers[number])
            calls = [model.calls(number, state.batches, carried) for carried in (state.source, state.quantized)]
            chosen, *outputs = compensate_layer(model, number, tensors, prepared, *calls)
            model.release(model.layers[number])
            save_layer(layer_path(folder, number), chosen)
            state = _save(folder, State(number + 1, state.batches, *outputs))
            del tensors, calls, chosen, outputs
            gc.collect()  # a few objects in cycles can hold gigabytes, and the collector counts only objects
            trim_heap()
            advance(sizes[number])
    return state, resumed


def _save(folder: Path, state: State) -> State:
    streams = [[tuple(each) for each in stream] if stream else None for stream in (state.source, state.quantized)]
    torch.save([state.done, state.batches, *streams], draft := folder / "state.draft")
    sync(draft)
    draft.replace(folder / "state")
    return state


def _load(folder: Path, device: torch.device) -> State | None:
    if not (folder / "state").exists():
        return None
    done, batches, *streams = torch.load(folder / "state", device, weights_only=True)
    if not all(layer_path(folder, number).exists() for number in range(done)):
        return None
    return State(done, batches, *(stream and [Carried(*each) for each in stream] for stream in streams))


def _revised(
    jobs: Sequence[Job],
    operations: Sequence[Operation],
    files: Mapping[str, str],
    amax: Mapping[str, float],
    source: StoredModel,
) -> list[Job]:
    seen, revised = Calibration("GPTQ's pass", "", {}, amax), list[Operation]()
    for rule, some in groupby(operations, lambda op: op.rule if isinstance(op, InScheme) else None):
        alike = list(some)
        revised += with_input_scales(alike, source.model, rule, seen) if rule else alike
    left = (replace(op, chosen=files.get(op.target.name)) if isinstance(op, Quantize) else op for op in revised)
    return [
        replace(job, batches=[replace(b, operations=Operations.of(list(islice(left, b.count)))) for b in job.batches])
        for job in jobs
    ]
