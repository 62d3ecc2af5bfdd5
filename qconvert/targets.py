"""Which engines load which output, and how we know."""

from collections.abc import Sequence
from dataclasses import dataclass

from qconvert.layouts.weight import Weight
from qconvert.models.model import Model

ENGINES = ("transformers", "vllm", "comfyui")


@dataclass(frozen=True)
class Verdict:
    engine: str
    loads: bool | None  # None if we do not know
    reason: str  # with the way out, if it does not load
    evidence: str  # such as "ran with transformers 5.27" or "read in vLLM 0.35"


def verdicts(layout: str, weights: Sequence[Weight], model: Model, tensor_parallel: int = 1) -> list[Verdict]:
    """One for each engine, from headers alone. `weights` are all of the checkpoint's, dense ones included."""
    return [Verdict(engine, None, "", "") for engine in ENGINES]
