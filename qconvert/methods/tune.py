"""GPTQ under the metric of the source's own predictions. `gptq/output_metric.py` has what it adds to GPTQ."""

from dataclasses import replace

from qconvert.methods.gptq import GPTQ
from qconvert.methods.method import ModelPass


def _load_pass() -> ModelPass:
    from qconvert.methods.gptq.layer_pass import CompensationPass

    return CompensationPass(TUNE.name, weighs_outputs=True)


TUNE = replace(GPTQ, traits=replace(GPTQ.traits, name="tune"), title="Tuned GPTQ", load_pass=_load_pass)
