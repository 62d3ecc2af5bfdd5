"""What mlx-lm loads. It ran on MLX's CPU build, which has the same loader as a Mac's."""

import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from qconvert.checkpoint.contents import WEIGHTS_KEY
from qconvert.engines.conformance import OTHERS, record_of, signature_of, version_of
from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import DEPARTS, EVERY, NO_CONFIG, NOT_RUN, ONE_FILE, Rule, Verdict
from qconvert.layouts.mlx.config_keys import TIED, UNTIED, missed_key, variations
from qconvert.layouts.mlx.layout import NAME
from qconvert.layouts.mlx.names import Treatment, loaded_tensor, mlx_model, takes_quantized
from qconvert.layouts.registry import DENSE
from qconvert.models.layer_table import rows_of

# By model type: each setting that releases vary, and what goes wrong with it, or "" if the logits are transformers'.
VARIATIONS = Path(__file__).with_name("variations.tsv")
UNVARIED = "its usual config"  # stands there in their place, if the two libraries differ with nothing varied
_verdict = partial(Verdict, NAME)
RAN, READ = (f"{how} mlx-lm {version_of(NAME)}" for how in ("ran with", "read in"))
UNTRIED = _verdict(None, "It has not been tried on this architecture in this form; use verify --run mlx.", NOT_RUN)


def support(deployment: Deployment) -> Verdict:
    own, record = signature_of(deployment), record_of(NAME, deployment.model.type)
    if record is None:
        return UNTRIED
    if own.layout == DENSE:
        return _verdict(True, "It is not quantized, so it loads if the original does.", RAN)
    for run in record.failures_like(own):
        if own.layout != NAME:
            return _verdict(False, "It does not run this layout; use --target mlx.", RAN)
        return _verdict(False, f"It fails on this architecture in this form ({run.problem}).", RAN)
    # Of another layout it assumes one bit width and group size, so there a kindred form shows nothing.
    is_shown = (
        record.supports(own, record.places) if own.layout == NAME else any(r.signature == own for r in record.runs)
    )
    return _verdict(True, "It loads.", RAN) if is_shown else UNTRIED


def _layer_that_is(deployment: Deployment, *fates: Treatment | None) -> str | None:
    model = deployment.model
    for weight, _ in (
        deployment.weights if mlx_model(model.type) and not deployment.reading.is_rearranged(model) else ()
    ):
        if (
            weight.scheme
            and not takes_quantized(model, weight.name)
            and ((found := loaded_tensor(model, weight.name)) and found.treatment) in fates
        ):
            return weight.module
    return None


def unfollowed_settings(deployment: Deployment) -> Iterator[Verdict]:
    """mlx-lm has its own code for each architecture, and much of it ignores settings that transformers follows."""
    model = deployment.model
    if mlx_model(model.type) is None or "model_file" in model.config:
        return
    problems = json.loads(rows_of(VARIATIONS).get(model.type, "{}"))
    if UNVARIED in problems:
        yield _verdict(
            None, f"A small unquantized model of this architecture fails its trial ({problems[UNVARIED]}).", RAN
        )
        return
    for variation in variations(model):
        if problems.get(variation):
            yield _verdict(False, f"It does not follow a config with {variation} here ({problems[variation]}).", RAN)
        elif variation not in problems and (problems or variation not in (TIED, UNTIED)):
            reason = f"It has not been held to transformers on this architecture with {variation}."
            yield _verdict(None, reason, NOT_RUN)


def _lacks_code(deployment: Deployment) -> bool:
    model = deployment.model
    return model.type not in rows_of(OTHERS)["mlx types"].split() and "model_file" not in model.config


# fmt: off
MODEL_RULES: tuple[Rule[Deployment], ...] = (
        Rule(EVERY, lambda s: s.model.is_denoiser, False, "It does not run diffusion models.", READ),
        Rule(EVERY, lambda s: not s.model.type, False, NO_CONFIG, READ),
        Rule(EVERY, lambda s: s.one_file, False, ONE_FILE, READ),
        Rule(EVERY, _lacks_code, False, "It has no code for this architecture, quantized or not.", RAN),
        Rule(EVERY, lambda s: not re.search("^$|CausalLM|Generation|LMHead", s.model.class_name), None,
             "It has been tried only with models that generate text.", NOT_RUN),
        Rule(EVERY, lambda s: missed_key(s.model), False,
             "It needs {layer} in the config, which --target mlx adds only from a newer key with its value.", RAN),
        Rule(EVERY, lambda s: s.model.type == "gpt2" and "transformer.wte.weight" in s.model.shapes, False,
             "It takes GPT-2 only with no `transformer.` before its tensors' names, quantized or not.", READ),
        Rule(EVERY, lambda s: s.model.config.get(WEIGHTS_KEY), None,
             "It reads only the files named model*.safetensors, whatever the config says.", READ),
        Rule((NAME,), lambda s: _layer_that_is(s, Treatment.KEPT, Treatment.ALTERED), False,
             "It cannot take {layer} quantized; keep that with --skip.", RAN),
        Rule((NAME,), lambda s: _layer_that_is(s, None), None,
             "It has not been tried with a layer such as {layer}; use verify --run mlx.", NOT_RUN),
        DEPARTS,
    )
# fmt: on
