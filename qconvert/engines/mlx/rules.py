"""What mlx-lm loads. It ran on MLX's CPU build, which has the same loader as a Mac's."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from qconvert.checkpoint.contents import WEIGHTS_KEY
from qconvert.engines import shared_rules
from qconvert.engines.conformance import history_of, signature_of, version_of
from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import EVERY, NOT_RUN, Rules, Verdict
from qconvert.engines.ladder import UNQUANTIZED, Ladder
from qconvert.layouts.mlx.config_keys import TIED, UNTIED, missed_key, variations
from qconvert.layouts.mlx.layout import NAME as MLX
from qconvert.layouts.mlx.names import Treatment, loaded_tensor, mlx_model, takes_quantized
from qconvert.layouts.registry import DENSE
from qconvert.models.layer_table import rows_of

NAME = "mlx"
RESULTS = Path(__file__).with_name("results.tsv")
MODEL_TYPES = "model types"  # the row of that table which lists all that it has code for
# By model type: each setting that releases vary, and what goes wrong with it, or "" if the logits are transformers'.
VARIATIONS = Path(__file__).with_name("variations.tsv")
UNVARIED = "its usual config"  # stands there in their place, if the two libraries differ with nothing varied
RAN = f"ran with mlx-lm {version_of(RESULTS)}"
READ = f"read in mlx-lm {version_of(RESULTS)}"
LADDER = Ladder(NAME, RAN, advice="use verify --run mlx")
_GENERATOR_CLASS = re.compile("^$|CausalLM|Generation|LMHead")

MODEL_RULES = Rules[Deployment]()


def support(deployment: Deployment) -> Verdict:
    """Returns what runs have shown of checkpoints like this one."""
    history = history_of(RESULTS, deployment.model.type)
    if history is None:
        return LADDER.untried()
    if deployment.layout == DENSE:
        return LADDER.loads(UNQUANTIZED)
    signature = signature_of(deployment)
    if deployment.layout != MLX:
        if history.failures_like(signature):
            return LADDER.fails("It does not run this layout; use --target mlx.")
        # Of another layout it assumes one bit width and group size, so there a form of the same family shows nothing.
        if not history.has_run(signature):
            return LADDER.untried()
    return LADDER.objection(history, signature) or LADDER.loads("It loads.")


def unfollowed_settings(deployment: Deployment) -> Iterator[Verdict]:
    """Yields an objection for each setting of the config that mlx-lm does not follow, or is not known to.

    It has its own code for each architecture, and much of that ignores settings which transformers follows.
    """
    model = deployment.model
    if mlx_model(model.type) is None or "model_file" in model.config:
        return
    problems = json.loads(rows_of(VARIATIONS).get(model.type, "{}"))
    if UNVARIED in problems:
        reason = f"A small unquantized model of this architecture fails its trial ({problems[UNVARIED]})."
        yield Verdict(NAME, None, reason, RAN)
        return
    for variation in variations(model):
        if problems.get(variation):
            yield LADDER.fails(f"It does not follow a config with {variation} here ({problems[variation]}).")
        elif variation not in problems and (problems or variation not in (TIED, UNTIED)):
            reason = f"It has not been held to transformers on this architecture with {variation}."
            yield Verdict(NAME, None, reason, NOT_RUN)


MODEL_RULES.append(shared_rules.runs_no_diffusion(READ))
MODEL_RULES.append(shared_rules.needs_model_type(READ))
MODEL_RULES.append(shared_rules.needs_folder(READ))


@MODEL_RULES.fails(EVERY, "It has no code for this architecture, quantized or not.", RAN)
def _lacks_code(deployment: Deployment) -> bool:
    model = deployment.model
    return model.type not in rows_of(RESULTS)[MODEL_TYPES].split() and "model_file" not in model.config


@MODEL_RULES.may_fail(EVERY, "It has been tried only with models that generate text.", NOT_RUN)
def _generates_no_text(deployment: Deployment) -> bool:
    return not _GENERATOR_CLASS.search(deployment.model.class_name)


@MODEL_RULES.fails(
    EVERY, "It needs {layer} in the config, which --target mlx adds only from a newer key with its value.", RAN
)
def _missing_config_key(deployment: Deployment) -> str | None:
    return missed_key(deployment.model)


@MODEL_RULES.fails(
    EVERY, "It takes GPT-2 only with no `transformer.` before its tensors' names, quantized or not.", READ
)
def _is_prefixed_gpt2(deployment: Deployment) -> bool:
    model = deployment.model
    return model.type == "gpt2" and "transformer.wte.weight" in model.shapes


@MODEL_RULES.may_fail(EVERY, "It reads only the files named model*.safetensors, whatever the config says.", READ)
def _names_its_weights_file(deployment: Deployment) -> bool:
    return bool(deployment.model.config.get(WEIGHTS_KEY))


@MODEL_RULES.fails([MLX], "It cannot take {layer} quantized; keep that with --skip.", RAN)
def _unquantizable_layer(deployment: Deployment) -> str | None:
    return _first_quantized_layer(deployment, [Treatment.KEPT, Treatment.ALTERED])


@MODEL_RULES.may_fail([MLX], "It has not been tried with a layer such as {layer}; use verify --run mlx.", NOT_RUN)
def _unknown_layer(deployment: Deployment) -> str | None:
    return _first_quantized_layer(deployment, [None])


MODEL_RULES.append(shared_rules.DEPARTS)


def _first_quantized_layer(deployment: Deployment, treatments: Collection[Treatment | None]) -> str | None:
    """Returns the first quantized layer that mlx-lm is not known to take so, and that gets one of these treatments.

    None among them stands for a layer that its table lacks.
    """
    model = deployment.model
    if mlx_model(model.type) is None or deployment.reading.is_rearranged(model):
        return None
    for weight, _ in deployment.weights:
        if not weight.scheme or takes_quantized(model, weight.name):
            continue
        loaded = loaded_tensor(model, weight.name)
        treatment = loaded.treatment if loaded else None
        if treatment in treatments:
            return weight.module
    return None
