"""GPTQ's pass over a model, a decoder layer at a time. It leaves codes and scales in the stage, for the jobs.

`decoder_layer.py` quantizes each layer, and `output_head.py` the head.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

import torch
from torch import Tensor

from qconvert.backends.select import Device
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.architecture import require_extra
from qconvert.inference.attention import needs_cache
from qconvert.inference.layered_model import LayeredModel, build_layered_model
from qconvert.inference.model_device import choose_model_device
from qconvert.inference.progress import StartProgress, Steps
from qconvert.inference.sensitivity import (
    delete_gradients,
    has_gradients,
    read_gradients,
    require_in_step,
    sweep_gradients,
)
from qconvert.inference.stream import Stream, stopping_at, streaming, text_runs
from qconvert.inference.tokenizing import EncodedText, encode_dataset
from qconvert.inference.transformers_guard import using_transformers
from qconvert.inputs.calibration_file import Calibration
from qconvert.io.origin import unchanging
from qconvert.io.system import trim_heap
from qconvert.methods.gptq.decoder_layer import LayerSettings, compensate_layer
from qconvert.methods.gptq.fitting import quick_products
from qconvert.methods.gptq.output_head import compensate_head, head_operation
from qconvert.methods.gptq.saved_state import PassState, folder_for_key, load_state, resume_key, save_state
from qconvert.methods.gptq.token_batches import batches_for
from qconvert.methods.method import MethodSummary
from qconvert.plan.expert_kinds import Operations
from qconvert.plan.operations import InScheme, Operation, Quantize
from qconvert.plan.quantize.activations import with_input_scales
from qconvert.plan.quantize.kv_cache import planned_caches
from qconvert.plan.request import Dataset
from qconvert.plan.schedule import Job
from qconvert.plan.source import StoredModel
from qconvert.runtime.chosen_codes import Chosen, layer_path, read_facts, save_layer
from qconvert.runtime.pool import Pool
from qconvert.runtime.preparation import prepare
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import input_scale_of, weights_in

# Beside a layer's own quantization, the work of sampling for it, and that of the sweep for gradients through it.
_SAMPLING_SHARE = 1.0
_SWEEP_SHARE = 0.6


@dataclass(frozen=True)
class CompensationPass:
    """The `ModelPass` of GPTQ, and of the methods that build on it."""

    method: str
    weighs_outputs: bool  # by the gradients of the source's predictions

    def choose_device(self, device: str, threads: int | None) -> Device:
        """Returns where the pass will run. Of several GPUs the first runs the model, and all share the solves."""
        require_extra(f"--method {self.method}")
        return choose_model_device(device, threads)

    def choose_codes(
        self,
        source: StoredModel,
        dataset: Dataset,
        jobs: Sequence[Job],
        folder: Path,
        machine: Device,
        start_progress: StartProgress,
    ) -> tuple[list[Job], MethodSummary]:
        """Runs the pass, or what an earlier run left of it. Returns the jobs, pointed at the codes, and a summary."""
        checkpoint = source.checkpoint
        devices = devices_of(machine)
        operations = _operations_of(jobs)
        caches = planned_caches(operations)
        try:
            text = encode_dataset(checkpoint, dataset)
            folder = folder_for_key(folder, resume_key(checkpoint, dataset, text, jobs, devices[0]))
            with unchanging(checkpoint.origin), using_transformers(checkpoint, machine.threads), torch.no_grad():
                model = build_layered_model(source, devices[0], dataset.trust_remote_code, folder)
                layer_pass = _LayerPass(
                    model=model,
                    operations_by_layer=_operations_by_layer(model, operations, self.method),
                    head=head_operation(model, operations),
                    settings=LayerSettings(devices, caches),
                    weighs_outputs=self.weighs_outputs,
                    folder=folder,
                    threads=machine.threads,
                )
                state, resumed_layers = layer_pass.quantize_layers(dataset, text, start_progress)
        except BrokenCheckpointError as error:
            raise InputError(
                f"--method {self.method} cannot run this model. {error.finding.problem}. Use --scale-rule search."
            ) from error

        code_files, measured = _read_layers(folder, state.layers_done)
        quantized_count = sum(isinstance(operation, Quantize) for operation in operations)
        counts = {
            "tokens": sum(map(Tensor.numel, state.batches)),
            "held_out_tokens": state.batches[-1].numel(),
            "weights": len(code_files),
            "searched": quantized_count - len(code_files),
        }
        operations = _with_measured_input_scales(operations, source, measured.input_amax)
        if caches:
            operations = caches.with_scales(operations, measured.cache_amax)
        jobs = _with_operations(jobs, [_pointed_at_codes(operation, code_files) for operation in operations])
        return jobs, MethodSummary(self.method, measured.errors, counts, resumed_layers)


def devices_of(machine: Device) -> list[torch.device]:
    """Returns the devices in a name such as "cpu" or "cuda:0,2"."""
    kind, _, indices = machine.name.partition(":")
    return [torch.device(kind, int(index)) for index in indices.split(",") if index] or [torch.device(kind)]


@dataclass(frozen=True)
class _LayerPass:
    """Takes the two streams through a model. After each layer it saves the codes, and then the state."""

    model: LayeredModel
    operations_by_layer: Mapping[int, Sequence[Operation]]
    head: Quantize | None
    settings: LayerSettings
    weighs_outputs: bool
    folder: Path
    threads: int

    def quantize_layers(
        self, dataset: Dataset, text: EncodedText, start_progress: StartProgress
    ) -> tuple[PassState, int]:
        """Quantizes each decoder layer that is not done. Returns the last state, and how many had been done before."""
        model = self.model
        layer_count = len(model.layers)
        self._require_caches_in_layers()
        state = load_state(self.folder, model.device)
        layers_left = range(state.layers_done if state else 0, layer_count)
        needs_sweep = self.weighs_outputs and not (state and has_gradients(self.folder, layers_left))

        # Progress counts the layers' bytes.
        layer_bytes = [self._stored_bytes(number) for number in range(layer_count)]
        sampling_work = 0 if dataset.documents else int(_SAMPLING_SHARE * sum(layer_bytes))
        sweep_work = int(_SWEEP_SHARE * sum(layer_bytes)) if self.weighs_outputs else 0
        work_done = 0 if state is None else sampling_work + sum(layer_bytes[: state.layers_done])
        if not needs_sweep:
            work_done += sweep_work
        all_work = sampling_work + sweep_work + sum(layer_bytes)
        advance: Callable[[int], None] = start_progress(all_work, work_done) or _ignore

        if state is None:
            state = PassState(layers_done=0, batches=batches_for(model, dataset, text, sampling_work, advance))
            save_state(self.folder, state)
        resumed_layers = min(state.layers_done, layer_count)
        if state.layers_done > layer_count:
            return state, resumed_layers
        if needs_sweep:
            steps = Steps(advance, sweep_work, count=2 * layer_count)
            with quick_products():
                sweep_gradients(model, state.batches, self.folder, dataset.seed, on_layer=steps.add)

        runs = text_runs(model, state.batches, use_cache=bool(self.settings.caches) and needs_cache(model))
        with ExitStack() as stack:
            stack.enter_context(model.loaded_outside(model.outside_parameters(with_head=False)))
            # The streams end at the head, and what they would give it is their result.
            stack.enter_context(stopping_at(model.model.get_output_embeddings()))
            source_stream = stack.enter_context(streaming(model, runs))
            quantized_stream = stack.enter_context(streaming(model, runs))
            source_stream.skip(state.layers_done, state.source_outputs or ())
            quantized_stream.skip(state.layers_done, state.quantized_outputs or ())
            pool = stack.enter_context(Pool(Device("cpu", "", self.threads)))
            for number in layers_left:
                state = self._quantize_layer(number, state, pool, source_stream, quantized_stream)
                delete_gradients(self.folder, number)
                gc.collect()  # a few objects in cycles can hold gigabytes, and the collector counts only objects
                trim_heap()
                advance(layer_bytes[number])
            require_in_step(model, quantized_stream, None)
        return self._quantize_head(state, quantized_stream.results), resumed_layers

    def _require_caches_in_layers(self) -> None:
        """Raises if a cache has been given scales whose attention module the pass will not run."""
        caches = self.settings.caches
        if caches:
            outside = set(caches.modules)
            for number in range(len(self.model.layers)):
                outside -= caches.among(weight.name for weight in self.model.weights_of(number))
            caches.require_measured(outside, {})

    def _quantize_head(self, state: PassState, inputs: Sequence[Tensor]) -> PassState:
        """Quantizes the output head, if there is an operation for it. Returns the new state."""
        if self.head is None:
            return state
        chosen = compensate_head(self.model, self.head, inputs)
        return self._finish_step(chosen, PassState(state.layers_done + 1, state.batches))

    def _quantize_layer(
        self, number: int, state: PassState, pool: Pool, source_stream: Stream, quantized_stream: Stream
    ) -> PassState:
        """Reads a layer, quantizes it and frees it again. Returns the state after it."""
        model = self.model
        layer = model.layers[number]
        weights = model.weights_of(number)
        with model.store(weights) as store:
            prepared = prepare(pool, store, self.operations_by_layer.get(number, ()))
            tensors = model.read(store, weights)
        model.fill(tensors)
        model.require(layer)

        require_in_step(model, source_stream, number)
        require_in_step(model, quantized_stream, number)
        settings = self.settings
        if self.weighs_outputs:
            settings = settings._replace(gradients=read_gradients(self.folder, number, model.device))
        result = compensate_layer(
            model, number, tensors, prepared, source_stream.calls, quantized_stream.calls, settings
        )
        model.release(layer)
        source_stream.advance(result.source_outputs)
        quantized_stream.advance(result.quantized_outputs)
        next_state = PassState(number + 1, state.batches, result.source_outputs, result.quantized_outputs)
        return self._finish_step(result.chosen, next_state)

    def _finish_step(self, chosen: Chosen, state: PassState) -> PassState:
        """Saves the codes of the last layer that `state` counts as done, and then `state`, which it returns."""
        save_layer(layer_path(self.folder, state.layers_done - 1), chosen)
        save_state(self.folder, state)
        return state

    def _stored_bytes(self, number: int) -> int:
        return sum(weight.nbytes for weight in self.model.weights_of(number))


def _ignore(_amount: int) -> None:
    """Stands in for the counter of progress when none is shown."""


def _operations_of(jobs: Sequence[Job]) -> list[Operation]:
    operations: list[Operation] = []
    for job in jobs:
        for batch in job.batches:
            operations.extend(batch.operations)
    return operations


def _operations_by_layer(
    model: LayeredModel, operations: Sequence[Operation], method: str
) -> dict[int, list[Operation]]:
    """Returns the operations that give a weight a scheme, by decoder layer. It refuses what the pass cannot do."""
    layer_of_weight = {}
    for number in range(len(model.layers)):
        for weight in model.weights_of(number):
            layer_of_weight[weight.name] = number

    by_layer: dict[int, list[Operation]] = defaultdict(list)
    for operation in operations:
        if not isinstance(operation, InScheme):
            continue
        source_name = weights_in(operation.source)[0].name
        if source_name in layer_of_weight:
            by_layer[layer_of_weight[source_name]].append(operation)
            continue
        input_scale = input_scale_of(operation.target)
        if input_scale and input_scale.content is None:
            raise InputError(
                f"Static activations need the inputs of {operation.target.module}, which is in no decoder layer. "
                "Leave it unquantized with --skip."
            )
    if not by_layer:
        raise InputError(f"--method {method} works on decoder layers, and no weight of those is to be quantized.")
    return dict(by_layer)


def _read_layers(folder: Path, layer_count: int) -> tuple[dict[str, str], Chosen]:
    """Returns the file that holds each quantized weight's codes, and all layers' errors and fixed scales."""
    code_files: dict[str, str] = {}
    measured = Chosen()
    for number in range(layer_count):
        path = layer_path(folder, number)
        names, facts = read_facts(path)
        code_files |= dict.fromkeys(names, str(path))
        measured.errors |= facts.errors
        measured.input_amax |= facts.input_amax
        measured.cache_amax |= facts.cache_amax
    return code_files, measured


def _with_measured_input_scales(
    operations: Sequence[Operation], source: StoredModel, input_amax: Mapping[str, float]
) -> list[Operation]:
    """Returns the operations with their static input scales, from the reach that the pass chose for each."""
    measured = Calibration(label="GPTQ's pass", digest="", squares={}, amax=input_amax)
    revised: list[Operation] = []
    for rule, same_rule in groupby(operations, key=_scale_rule_of):
        if rule is None:
            revised.extend(same_rule)
        else:
            revised.extend(with_input_scales(list(same_rule), source.model, rule, measured))
    return revised


def _scale_rule_of(operation: Operation) -> ScaleRule | None:
    return operation.rule if isinstance(operation, InScheme) else None


def _pointed_at_codes(operation: Operation, code_files: Mapping[str, str]) -> Operation:
    """Returns the operation with the file of its codes. One that has none is left to its own scale rule."""
    if not isinstance(operation, Quantize):
        return operation
    return replace(operation, chosen=code_files.get(operation.target.name))


def _with_operations(jobs: Sequence[Job], operations: Sequence[Operation]) -> list[Job]:
    """Returns the jobs with these operations in place of their own, which are as many and in the same order."""
    remaining = iter(operations)
    revised_jobs = []
    for job in jobs:
        batches = []
        for batch in job.batches:
            batch_operations = Operations.of(list(islice(remaining, batch.count)))
            batches.append(replace(batch, operations=batch_operations))
        revised_jobs.append(replace(job, batches=batches))
    return revised_jobs
