"""GPTQ (Frantar et al. 2022), a decoder layer at a time. Start reading at `layer_pass.py`."""

import math

from qconvert.methods.method import Method, ModelPass, Tolerance
from qconvert.plan.method_traits import MethodTraits


def _load_pass() -> ModelPass:
    from qconvert.methods.gptq.layer_pass import CompensationPass

    return CompensationPass(GPTQ.name, weighs_outputs=False)


GPTQ = Method(
    MethodTraits("gptq", runs_model=True, gives_input_scales=True, moves_weights=True),
    title="GPTQ",
    # Wider than for other tools' GPTQ, since ours also makes up for the errors of earlier layers.
    tolerance=Tolerance(steps=math.inf, growth=3, ruin=0.5, gain=0.06),
    scale_rule="search",
    load_pass=_load_pass,
)
