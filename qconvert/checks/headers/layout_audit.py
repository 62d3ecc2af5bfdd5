"""A model's weights and its quantization config, held to each other."""

from collections.abc import Iterator, Sequence

from qconvert.checks.headers.layer_lists import SCALES_DROPPED, audit_lists
from qconvert.engines import fused_sets
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode, Severity
from qconvert.layouts.common.reader_and_writer import Reader
from qconvert.layouts.reading import Reading
from qconvert.models.model import Model
from qconvert.models.names import layer_in
from qconvert.models.roles import Role
from qconvert.weights.weight import Weight

_INPUT_SCALE_SUFFIXES = ("_proj.input_scale", "_proj.input_global_scale")


def audit_declaration(reading: Reading, config_file: str | None) -> Iterator[Finding]:
    """Yields a finding if a folder's weights are quantized, and its config is lost or does not say so."""
    if config_file is None and reading.stamp.quantization_config:
        yield Finding(FindingCode.MISSING_FILE, "config.json", "it is missing", "Loading fails", "Restore it")
    elif config_file and reading.layout == "bare":
        problem = "it does not say that the weights are quantized"
        effect = "A loader drops the scales, or fails"
        yield Finding(FindingCode.NOT_DECLARED, config_file, problem, effect, "Restore its quantization_config")


def audit_weights(reading: Reading, model: Model, whole: bool) -> Iterator[Finding]:
    """Yields each way in which weights and config disagree. `whole` is False for one file, which may be a shard."""
    yield from reading.faults
    reader = reading.reader
    if reader is None:
        return
    quantized = [weight for weight in reading.weights.values() if weight.scheme]
    yield from reader.findings(quantized)
    yield from audit_lists(reading, model, whole)
    for weight in quantized:
        yield from _audit_quantized_weight(weight, model.role(weight.name), reader)
    if reader.is_fused:
        weights = reading.weights.values()
        linear = [weight for weight in weights if weight.scheme or model.role(weight.name) is Role.LINEAR]
        yield from _mixed_fused_sets(linear, model)
    if whole:
        if not reading.faults:
            yield from _stray_input_scales(reading)
        yield from reader.absences()
        yield from _unscaled_reader_of_a_cache(reading, model)


def _audit_quantized_weight(weight: Weight, role: Role, reader: Reader) -> Iterator[Finding]:
    """Yields a finding if loaders cannot run this kind of layer quantized, and one if it lacks an input scale."""
    if role is Role.EMBEDDING and not reader.takes_embeddings:
        problem = "an embedding is quantized"
        effect = "Few loaders run that"
        yield Finding(FindingCode.QUANTIZED_EMBEDDING, weight.name, problem, effect, "Leave it unquantized")
    elif role is Role.CONV1D and reader.name == "compressed-tensors" and not weight.transposed:
        problem = "a Conv1D layer is quantized"
        yield Finding(FindingCode.QUANTIZED_CONV1D, weight.name, problem, SCALES_DROPPED, "Leave it unquantized")
    if weight.activations == "static" and all(extra.kind == "constant" for extra in weight.extras):
        problem = "the config declares static activations, but it has no input scale"
        effect = "A loader quantizes its inputs with an uninitialised scale"
        mend = "Label the model weight-only, or calibrate it"
        yield Finding(FindingCode.MISSING_INPUT_SCALE, weight.name, problem, effect, mend)


def _mixed_fused_sets(weights: Sequence[Weight], model: Model) -> Iterator[Finding]:
    """Yields a finding for a layer whose scheme is not that of the first layer that engines fuse it with."""
    leaders: dict[str, Weight | None] = {}  # None once a set has had its error, since one is enough
    for weight in weights:
        fused_set = fused_sets.scheme_set(model, weight.module)
        leader = leaders.setdefault(fused_set, weight)
        if leader is None or leader.scheme_name == weight.scheme_name:
            continue
        problem = f"it is {weight.scheme_name}, but {leader.name}, which engines fuse with it, is {leader.scheme_name}"
        effect = "vLLM refuses the model"
        severity: Severity = "error"
        if fused_sets.is_surely_fused(model, weight.module) and fused_sets.is_surely_fused(model, leader.module):
            leaders[fused_set] = None
        else:
            effect += ", if it fuses them in this architecture"
            severity = "warning"
        yield Finding(FindingCode.FUSED_SCHEME, weight.name, problem, effect, "Give them one scheme", severity)


def _stray_input_scales(reading: Reading) -> Iterator[Finding]:
    """Yields a finding for each input scale whose layer is not there."""
    loose_names = [tensor.name for tensor in reading.loose]
    for name in [*loose_names, *reading.weights]:
        is_input_scale = name.endswith(_INPUT_SCALE_SUFFIXES) and "experts" not in name
        if is_input_scale and f"{name.rpartition('.')[0]}.weight" not in reading.weights:
            problem = "it is the input scale of a layer that is not there"
            effect = "vLLM refuses an unknown tensor"
            yield Finding(FindingCode.ORPHAN_PART, name, problem, effect, "Restore the layer, or remove the scale")


def _unscaled_reader_of_a_cache(reading: Reading, model: Model) -> Iterator[Finding]:
    """Yields a finding for the first layer that reads a scaled KV cache and has no scales.

    The last layers of some models read an earlier layer's KV cache, and decode it with scales of their own.
    """
    depth = model.count("num_hidden_layers")
    sharing_layers = model.count("num_kv_shared_layers")
    layers = [layer_in(tensor.name) for tensor in reading.loose if tensor.name.endswith(".k_scale")]
    scaled_numbers = {layer.number for layer in layers if layer}
    if not (depth and sharing_layers and scaled_numbers):
        return
    for number in range(max(depth - sharing_layers, 0), depth):
        if number not in scaled_numbers:
            problem = f"layer {number} reads a KV cache that has scales, but it has no k_scale"
            effect = "vLLM decodes that cache with a scale of 1"
            mend = "Give it the k_scale and v_scale of the layer whose cache it reads"
            yield Finding(FindingCode.MISSING_PART, "k_scale", problem, effect, mend)
            return
