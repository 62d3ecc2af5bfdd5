"""Files, weights and config, held to each other."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace

from qconvert.checkpoint.contents import STEMS, SUFFIX, Checkpoint
from qconvert.checks.completeness import check_completeness
from qconvert.checks.layer_lists import DROPPED, audit_lists
from qconvert.engines import fused_sets
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.layouts.common.interfaces import Reader
from qconvert.layouts.reading import Reading
from qconvert.models.model import Model
from qconvert.models.names import layer_in
from qconvert.models.roles import Role
from qconvert.plan.pairing import CHUNK_BYTES
from qconvert.weights.weight import Weight


def audit_files(checkpoint: Checkpoint, reading: Reading) -> Iterator[Finding]:
    for finding in checkpoint.findings:
        if finding.code == FindingCode.STRAY_FILE and posixpath.basename(finding.subject).removesuffix(SUFFIX) in STEMS:
            problem = "it lies beside an index that does not list it"
            effect = "transformers loads it in place of the shards"
            yield Finding(FindingCode.STRAY_FILE, finding.subject, problem, effect, "Remove it", "error")
        elif effect_on_loaders := _harm(finding, checkpoint, reading):
            yield replace(finding, effect=effect_on_loaders, severity="error")
        else:
            yield finding
    if not checkpoint.is_file and checkpoint.config_file is None and reading.stamp.quantization_config:
        yield Finding(FindingCode.MISSING_FILE, "config.json", "it is missing", "Loading fails", "Restore it")
    elif not checkpoint.is_file and checkpoint.config_file and reading.layout == "bare":
        problem, effect = "it does not say that the weights are quantized", "A loader drops the scales, or fails"
        yield Finding(
            FindingCode.NOT_DECLARED, checkpoint.config_file, problem, effect, "Restore its quantization_config"
        )


def _harm(finding: Finding, checkpoint: Checkpoint, reading: Reading) -> str | None:
    """What loaders make of a flaw in the files that qconvert reads past, if they get another model or none."""
    if finding.code == FindingCode.NO_INDEX and checkpoint.config_file:
        return "transformers does not find them"
    if finding.code == FindingCode.INDEX_METADATA and checkpoint.config_file == f"{checkpoint.root}config.json":
        return finding.effect
    if finding.code == FindingCode.DUPLICATE_TENSOR and _has_other_copy(checkpoint, finding.subject):
        return "Loaders read every file, and may take the other copy, which differs"
    if finding.code == FindingCode.UNINDEXED_FILE and _is_needed(finding.subject, checkpoint, reading):
        return "transformers does not read it, and leaves its layers uninitialised"
    return None


def _has_other_copy(checkpoint: Checkpoint, name: str) -> bool:
    """Whether a shard that the index does not choose for this tensor holds it with other bytes."""
    chosen = checkpoint.extent(name)
    read = checkpoint.origin.read
    for shard in checkpoint.shards:
        if shard.file == chosen.file or name not in shard.offsets:
            continue
        offset = shard.offsets[name]
        if offset + chosen.size > shard.size:
            return True
        for start in range(0, chosen.size, CHUNK_BYTES):
            size = min(CHUNK_BYTES, chosen.size - start)
            if read(shard.file, offset + start, size) != read(chosen.file, chosen.offset + start, size):
                return True
    return False


def _is_needed(file: str, checkpoint: Checkpoint, reading: Reading) -> bool:
    """Whether the config implies a tensor that only this file has. It implies no draft layer."""
    weights = reading.weights.items()
    others = {
        name: weight.shape for name, weight in weights if checkpoint.shard_of[weight.data.tensor.name].file != file
    }
    with_file = check_completeness(Model(checkpoint.config, reading.weights.shapes), whole=True)
    without_file = check_completeness(Model(checkpoint.config, others), whole=True)
    return not set(with_file.findings).issuperset(without_file.findings)


def audit_weights(reading: Reading, model: Model, whole: bool) -> Iterator[Finding]:
    """`whole` is False for one file, which may be a single shard of a model."""
    yield from reading.faults
    if reading.reader is None:
        return
    quantized = [weight for weight in reading.weights.values() if weight.scheme]
    yield from reading.reader.findings(quantized)
    yield from audit_lists(reading, model, whole)
    for weight in quantized:
        yield from _quantized(weight, model.role(weight.name), reading.reader)
    linear = [weight for weight in reading.weights.values() if weight.scheme or model.role(weight.name) is Role.LINEAR]
    yield from _fused(linear, model) if reading.reader.is_fused else ()
    if whole and not reading.faults:
        yield from _stray_input_scales(reading)
    if whole:
        yield from reading.reader.absences()
        yield from _unscaled_readers_of_a_cache(reading, model)


def _unscaled_readers_of_a_cache(reading: Reading, model: Model) -> Iterator[Finding]:
    """The last layers of some models read an earlier layer's KV cache, and decode it with scales of their own."""
    depth = model.count("num_hidden_layers")
    sharing = model.count("num_kv_shared_layers")
    layers = [layer_in(tensor.name) for tensor in reading.loose if tensor.name.endswith(".k_scale")]
    scaled = {layer.number for layer in layers if layer}
    if not (depth and sharing and scaled):
        return
    number = next((number for number in range(max(depth - sharing, 0), depth) if number not in scaled), None)
    if number is not None:
        problem = f"layer {number} reads a KV cache that has scales, but it has no k_scale"
        mend = "Give it the k_scale and v_scale of the layer whose cache it reads"
        yield Finding(FindingCode.MISSING_PART, "k_scale", problem, "vLLM decodes that cache with a scale of 1", mend)


def _stray_input_scales(reading: Reading) -> Iterator[Finding]:
    for name in (*(tensor.name for tensor in reading.loose), *reading.weights):
        is_input_scale = name.endswith(("_proj.input_scale", "_proj.input_global_scale")) and "experts" not in name
        if is_input_scale and f"{name.rpartition('.')[0]}.weight" not in reading.weights:
            problem, effect = "it is the input scale of a layer that is not there", "vLLM refuses an unknown tensor"
            yield Finding(FindingCode.ORPHAN_PART, name, problem, effect, "Restore the layer, or remove the scale")


def _quantized(weight: Weight, role: Role, reader: Reader) -> Iterator[Finding]:
    if role is Role.EMBEDDING and not reader.takes_embeddings:
        problem, effect = "an embedding is quantized", "Few loaders run that"
        yield Finding(FindingCode.QUANTIZED_EMBEDDING, weight.name, problem, effect, "Leave it unquantized")
    elif role is Role.CONV1D and reader.name == "compressed-tensors" and not weight.transposed:
        yield Finding(
            FindingCode.QUANTIZED_CONV1D, weight.name, "a Conv1D layer is quantized", DROPPED, "Leave it unquantized"
        )
    if weight.activations == "static" and all(extra.kind == "constant" for extra in weight.extras):
        problem = "the config declares static activations, but it has no input scale"
        effect = "A loader quantizes its inputs with an uninitialised scale"
        mend = "Label the model weight-only, or calibrate it"
        yield Finding(FindingCode.MISSING_INPUT_SCALE, weight.name, problem, effect, mend)


def _fused(weights: list[Weight], model: Model) -> Iterator[Finding]:
    first: dict[str, Weight | None] = {}
    for weight in weights:
        key = fused_sets.scheme_set(model, weight.module)
        leader = first.setdefault(key, weight)
        if leader and leader.scheme_name != weight.scheme_name:
            is_sure = fused_sets.is_surely_fused(model, weight.module) and fused_sets.is_surely_fused(
                model, leader.module
            )
            first[key] = None if is_sure else leader  # one error a set
            problem = (
                f"it is {weight.scheme_name}, but {leader.name}, which engines fuse with it, is {leader.scheme_name}"
            )
            effect = "vLLM refuses the model" + ("" if is_sure else ", if it fuses them in this architecture")
            yield Finding(
                FindingCode.FUSED_SCHEME,
                weight.name,
                problem,
                effect,
                "Give them one scheme",
                "error" if is_sure else "warning",
            )
