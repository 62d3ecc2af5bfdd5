"""What the user asks of a quantization."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from qconvert.inputs.calibration_file import Calibration
from qconvert.inputs.text_file import Document
from qconvert.plan.recipe import Recipe
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import Activations

Method = Literal["rtn", "gptq"]
KvCache = Literal["fp8"]
TOKENS = 32768


@dataclass(frozen=True)
class Calibrating:
    """What a method that runs the model runs it on."""

    text: Sequence[Document] | None  # None has the model sample its own
    tokens: int
    seed: int
    trust_remote_code: bool


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    rule: ScaleRule
    layout: str | None = None
    scale_format: Format | None = None
    activations: Activations | None = None
    calibration: Calibration | None = None
    targets: Sequence[str] = ()
    tensor_parallel: int = 1
    max_shard_size: int | None = None
    method: Method = "rtn"
    kv_cache: bool = False
    int8_activations: Activations | None = None  # for int8 layers, in place of `activations`
    # With no rule named, `rule` stands until the operations are known, and the planner then picks the best.
    picks_rule: bool = field(default=False, compare=False)

    @cached_property
    def fresh(self) -> bool:
        """Whether scales must be chosen anew, even for a source that has the scheme already."""
        return self.rule != ScaleRule() or self.method != "rtn"
