"""The engines that we know. A new one is a folder beside this file, and a line here."""

from dataclasses import replace

from qconvert.engines.comfyui.engine import ComfyUi
from qconvert.engines.deployment import Deployment
from qconvert.engines.diffusers.engine import Diffusers
from qconvert.engines.interface import COMFYUI, CT, FP8, MODELOPT, Engine, Verdict
from qconvert.engines.mlx.engine import MlxLm
from qconvert.engines.sglang.engine import Sglang
from qconvert.engines.transformers.engine import Transformers
from qconvert.engines.vllm.engine import Vllm

# A record lists its verdicts in this order.
_ENGINES = (
    Transformers(),
    Vllm(),
    ComfyUi(),
    MlxLm(),
    Diffusers(),
    Sglang(),
)
ENGINES: dict[str, Engine] = {engine.name: engine for engine in _ENGINES}
RUNNABLE = tuple(engine.name for engine in _ENGINES if engine.runner)  # the values of `verify --run`

# The engines that an output is for when there is no --target. Where no file suits both, the first prevails.
DEFAULT_ENGINES = ("vllm", "transformers")
# The layouts that are tried first, in this order, without a --target and with one.
DEFAULT_LAYOUTS = (CT, FP8)
TARGETED_LAYOUTS = (*DEFAULT_LAYOUTS, MODELOPT, COMFYUI)


def verdicts(deployment: Deployment) -> list[Verdict]:
    """Returns each engine's verdict on a checkpoint, from its headers and its config alone."""
    return [_verdict_of(engine, deployment) for engine in _ENGINES]


def _verdict_of(engine: Engine, deployment: Deployment) -> Verdict:
    stand_in = engine.stand_in(deployment)
    if stand_in is None:
        return engine.verdict(deployment)
    return replace(ENGINES[stand_in].verdict(deployment), engine=engine.name)
