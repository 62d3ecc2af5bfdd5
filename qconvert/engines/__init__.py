"""Which engines load which output, and how we know. Each engine is one file."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from qconvert.engines import transformers, vllm
from qconvert.engines.case import Setting
from qconvert.engines.comfyui import COMFY
from qconvert.engines.rules import Outcome
from qconvert.engines.vllm_names import lists_of
from qconvert.layouts.weight import Weight

TABLE = {"transformers": transformers.TRANSFORMERS, "vllm": vllm.VLLM, "comfyui": COMFY}
ENGINES = tuple(TABLE)
RANKS = {False: 0, None: 1, True: 2}  # by `loads`, from the worst


@dataclass(frozen=True)
class Verdict:
    engine: str
    loads: bool | None  # None if we do not know
    reason: str  # with the fix, if it does not load
    evidence: str  # such as "ran with transformers 5.27" or "read in vLLM 0.35"
    gpus: Mapping[str, bool] | None = None  # by generation, where they differ; `loads` is then False

    @property
    def rank(self) -> int:
        return RANKS[self.loads]


def verdicts(setting: Setting) -> list[Verdict]:
    """One for each engine, from headers and the config alone."""
    return [
        Verdict(name, *_worst([*engine.objections(setting), engine.support(setting)])) for name, engine in TABLE.items()
    ]


def engines_agree(setting: Setting) -> Callable[[Weight], bool]:
    """Tells whether each engine that has the architecture builds a weight's layer as that weight is stored."""
    model, lists = setting.model, cache(lambda: lists_of(setting.reader, setting.model.vllm))

    def agree(weight: Weight) -> bool:
        answers = [vllm.is_described(setting, found, weight)] if (found := lists()) else []
        answers += [transformers.is_described(setting, weight)] if model.architecture else []
        return bool(answers) and all(answers)

    return agree


def _worst(outcomes: list[Outcome]) -> Outcome:
    """A failure outranks a doubt, and a doubt success. A GPU is named as loading only if nothing speaks against it."""
    worst = min(outcomes, key=lambda each: (RANKS[each.loads], each.gpus is not None))
    if worst.gpus is None:
        return worst
    if any(each.loads is None for each in outcomes):
        return worst._replace(gpus={gpu: False for gpu, loads in worst.gpus.items() if not loads})
    gpus = {gpu: all(each.gpus.get(gpu, True) for each in outcomes if each.gpus) for gpu in worst.gpus}
    others = " and ".join(gpu for gpu in gpus if gpus[gpu])
    return worst._replace(gpus=gpus, reason=f"{worst.reason} It loads on {others}." if others else worst.reason)
