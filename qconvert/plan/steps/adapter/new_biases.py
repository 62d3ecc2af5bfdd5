"""LoRA's own bias, for which a layer that has none gets one if its architecture has a setting for that."""

from qconvert.io.header import Tensor
from qconvert.plan.steps.adapter.draft import Draft
from qconvert.weights.adapter_terms import Shift


def add_bias(draft: Draft, module: str, values: Tensor, scale: float) -> None:
    name = draft.lookup(f"{module}.bias")
    if name is None:
        name = draft.find(f"{module}.weight").removesuffix("weight") + "bias"
        if name not in draft.edits:
            _switch_on(draft, name)
    draft.edits[name].terms.append(Shift(values, scale))


def _switch_on(draft: Draft, bias: str) -> None:
    """Changes the config so that the model has this bias. The other biases that it then has are zeros."""
    settings = draft.names.settings(draft.config)
    for rule, indices in draft.names.instances(bias):
        unmet = [key for key, value in rule.when.items() if settings.value(key, indices) is (not value)]
        if len(unmet) == 1 and "bias" in unmet[0] and unmet[0].replace(".", "_").isidentifier():
            draft.set(unmet[0], rule.when[unmet[0]])
            _add_zeros(draft, unmet[0])
            break
    if bias not in draft.edits:
        raise draft.misfit(
            f"lora_bias adds {bias}, and no setting of this architecture gives the layer a bias",
            "It has no merged form, so serve it as an adapter, or train it without lora_bias",
        )


def _add_zeros(draft: Draft, key: str) -> None:
    settings = draft.names.settings(draft.config)
    for weight, shape in draft.model.shapes.items():
        bias = weight.removesuffix("weight") + "bias"
        if not weight.endswith(".weight") or bias in draft.model.shapes:
            continue
        for rule, indices in draft.names.instances(bias):
            is_ruled_out = any(settings.value(each, indices) is (not value) for each, value in rule.when.items())
            if key in rule.when and not is_ruled_out:
                draft.edits[bias].zeros = shape[:1]
    draft.notes.append(f"The adapter adds biases that the base lacks, so the config's {key} is changed.")
