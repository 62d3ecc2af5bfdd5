"""Rules that hold for every serving engine. Where several apply, the first gives the reason."""

from qconvert.checkpoint.contents import WEIGHTS_KEY
from qconvert.engines import shared_rules
from qconvert.engines.deployment import EXPERTS, Deployment, WeightGroup
from qconvert.engines.interface import CT, EVERY, NOT_RUN, SERVED, Rules
from qconvert.engines.serving import shapes
from qconvert.engines.serving.knowledge import Knowledge
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.schemes.scheme import TENSOR


def model_rules(known: Knowledge) -> Rules[Deployment]:
    """Returns the rules on the whole checkpoint, to which an engine adds its own."""
    rules = Rules[Deployment]()
    rules.append(shared_rules.runs_no_diffusion(known.read))

    @rules.fails(EVERY, shared_rules.NO_CONFIG, known.read)
    def _has_no_config(deployment: Deployment) -> bool:
        return not deployment.model.config

    rules.append(shared_rules.needs_folder(known.read))

    @rules.fails(EVERY, "The attention heads do not split {ranks} ways; use another --tensor-parallel.", known.ran)
    def _cuts_heads(deployment: Deployment) -> bool:
        return not shapes.heads_split(deployment.model, deployment.ranks)

    @rules.may_fail(EVERY, "It does not read the config's transformers_weights, and may take other files.", known.read)
    def _names_its_weights_file(deployment: Deployment) -> bool:
        return bool(deployment.model.config.get(WEIGHTS_KEY))

    rules.append(shared_rules.DEPARTS)
    rules.append(shared_rules.REARRANGED)
    rules.may_fail([CT], "It has not been tried with activations that are rounded so.", NOT_RUN)(_has_unusual_inputs)
    return rules


def _has_unusual_inputs(deployment: Deployment) -> bool:
    """Whether the config rounds activations otherwise than those that were tried, which one word describes."""
    reader = deployment.reader
    if not isinstance(reader, CompressedTensorsReader):
        return False
    if any(config_group.has_unusual_inputs for config_group in reader.groups):
        return True
    has_tensor_experts = any(group.part == EXPERTS and group.scheme.block == TENSOR for group in deployment.groups)
    return has_tensor_experts and any(config_group.mixes_tensor_and_token for config_group in reader.groups)


def block_rules(known: Knowledge) -> Rules[WeightGroup]:
    """Returns the rules on FP8 blocks that do not fit the layers which an engine fuses."""
    rules = Rules[WeightGroup]()

    @rules.fails(SERVED, "It fuses {layer}, whose rows do not divide by 128; use fp8-token.", known.ran)
    def _fused_inside_block(group: WeightGroup) -> str | None:
        if not group.is_fp8_block:
            return None
        return group.first_layer(lambda layer: shapes.ends_inside_block(known.layers, group, layer))

    @rules.may_fail(SERVED, "It cuts {layer} into parts whose sizes are unknown; use fp8-token.", NOT_RUN)
    def _unknown_parts(group: WeightGroup) -> str | None:
        if not group.is_fp8_block:
            return None
        return group.first_layer(lambda layer: shapes.part_heights(known.layers, group.model, layer) is None)

    @rules.fails(SERVED, "Its kernels need the inputs of {layer} to divide by 128; use fp8-token.", known.read)
    def _ragged_rounded_inputs(group: WeightGroup) -> str | None:
        return _ragged_inputs(group) if group.activations != "none" else None

    reason = "Only padding in its Marlin kernel might fit the inputs of {layer}; use fp8-token."
    rules.may_fail(SERVED, reason, known.read)(_ragged_inputs)
    return rules


def _ragged_inputs(group: WeightGroup) -> str | None:
    return group.first_ragged() if group.is_fp8_block else None
