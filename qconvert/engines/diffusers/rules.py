"""What diffusers loads. A pipeline's text encoders are transformers' to load."""

from dataclasses import replace
from functools import partial

from qconvert.engines.conformance import record_of, signature_of, version_of
from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import (
    COMFYUI,
    CT,
    DEPARTS,
    EVERY,
    FP8,
    MODELOPT,
    NOT_RUN,
    TORCHAO,
    Rule,
    Verdict,
)
from qconvert.engines.transformers.engine import Transformers
from qconvert.layouts.registry import DENSE
from qconvert.layouts.stamp import read_stamp

NAME = "diffusers"
_verdict = partial(Verdict, NAME)
RAN, READ = (f"{how} diffusers {version_of(NAME)}" for how in ("ran with", "read in"))


def support(deployment: Deployment) -> Verdict:
    model, own = deployment.model, signature_of(deployment)
    if not model.is_diffusers and deployment.in_pipeline:
        return replace(Transformers().verdict(deployment), engine=NAME)
    if not model.is_diffusers:
        return _verdict(False, "It runs only diffusion models, from folders of its own.", READ)
    if own.layout == DENSE:
        return _verdict(True, "It is not quantized, so it loads if the original does.", RAN)
    record = record_of(NAME, str(model.config["_class_name"]))
    for run in record.failures_like(own) if record else ():
        return _verdict(False, f"It fails on this architecture in this form ({run.problem}).", RAN)
    if record and record.supports(own, record.places):
        # It makes a torchao model BF16 unless it is told otherwise, and cannot cast an FP8 weight.
        dtype = read_stamp(deployment.reader.catalog.metadata, "").dtype if deployment.reader else ""
        return _verdict(True, f"It loads, with the torchao package{f' and dtype=torch.{dtype}' * bool(dtype)}.", RAN)
    fix = "use --layout torchao, and then verify --run diffusers"
    return _verdict(None, f"It has not been tried on this architecture in this form; {fix}.", NOT_RUN)


# fmt: off
MODEL_RULES: tuple[Rule[Deployment], ...] = (
        Rule((CT, FP8, COMFYUI), lambda s: s.model.is_diffusers, False,
             "It does not read this layout; use --target diffusers.", RAN),
        Rule((MODELOPT,), lambda s: s.model.is_diffusers, None, "It needs NVIDIA's modelopt package.", READ),
        Rule((TORCHAO,), lambda s: s.one_file, False, "One file has no config; name the pipeline's folder.", READ),
        Rule(EVERY, lambda s: s.model.is_denoiser and not s.model.is_diffusers, None,
             "It reads single-file checkpoints of some models only, and not quantized ones.", READ),
        DEPARTS,
    )
# fmt: on
