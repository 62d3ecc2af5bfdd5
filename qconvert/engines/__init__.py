"""Which engines load which output, and how we know. Each engine is one file."""

from dataclasses import replace

from qconvert.engines.case import Deployment
from qconvert.engines.comfyui.rules import COMFY
from qconvert.engines.diffusers import rules as diffusers
from qconvert.engines.interface import Verdict as Verdict
from qconvert.engines.mlx import rules as mlx
from qconvert.engines.transformers import rules as transformers
from qconvert.engines.vllm import rules as vllm
from qconvert.weights.weight import Weight

TABLE = {engine.name: engine for engine in (transformers.TRANSFORMERS, vllm.VLLM, COMFY, mlx.MLX, diffusers.DIFFUSERS)}
ENGINES = tuple(TABLE)


def verdicts(deployment: Deployment) -> list[Verdict]:
    """One for each engine, from headers and the config alone."""
    return [verdict_of(name, deployment) for name in TABLE]


def verdict_of(name: str, deployment: Deployment) -> Verdict:
    if name == transformers.NAME and deployment.model.is_diffusers:  # `--target transformers` has always meant both
        return replace(verdict_of(diffusers.NAME, deployment), engine=name)
    return _worst([*TABLE[name].objections(deployment), TABLE[name].support(deployment)])


def engines_agree(deployment: Deployment, weight: Weight) -> bool:
    """Whether each engine that has the architecture builds this weight's layer as the weight is stored."""
    answers = [deployment.vllm_agrees(weight)] if deployment.vllm_lists else []
    answers += [transformers.is_described(deployment, weight)] if deployment.model.architecture else []
    return bool(answers) and all(answers)


def _worst(found: list[Verdict]) -> Verdict:
    """A failure outranks a doubt, and a doubt success. A GPU is named as loading only if nothing speaks against it."""
    worst = min(found, key=lambda each: (each.rank, each.gpus is not None))
    if worst.gpus is None:
        return worst
    if any(each.loads is None for each in found):
        return replace(worst, gpus={gpu: False for gpu, loads in worst.gpus.items() if not loads})
    gpus = {gpu: all(each.gpus.get(gpu, True) for each in found if each.gpus) for gpu in worst.gpus}
    others = " and ".join(gpu for gpu in gpus if gpus[gpu])
    return replace(worst, gpus=gpus, reason=f"{worst.reason} It loads on {others}." if others else worst.reason)
