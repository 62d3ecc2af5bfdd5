"""What the user asks of a quantization."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from qconvert import defaults
from qconvert.inputs.calibration_file import Calibration
from qconvert.inputs.locate import Source
from qconvert.inputs.text_file import Document, read_text
from qconvert.plan.method_traits import ROUND_TO_NEAREST, MethodTraits
from qconvert.plan.recipe import Recipe
from qconvert.schemes.formats import Format
from qconvert.schemes.scaling import ScaleRule
from qconvert.weights.weight import Activations

KvCache = Literal["fp8"]


@dataclass(frozen=True)
class Dataset:
    """The text that a model is run on, by `calibrate` or by a method such as GPTQ."""

    # The rows of `--text`. None has the model sample its own text, starting from `seed`.
    documents: Sequence[Document] | None
    tokens: int
    seed: int
    # Whether the checkpoint's own Python code may tokenize the text and run on it.
    trust_remote_code: bool
    # So many tokens of the first rows are not fitted to, since the result is to be judged on them.
    held_out_tokens: int = 0


def read_dataset(
    text: Source | None, tokens: int, seed: int, trust_remote_code: bool, held_out_tokens: int = 0
) -> Dataset:
    """Returns what a model is to be run on, with as much of the file of `--text` as so many tokens need."""
    documents = None if text is None else read_text(text, tokens + held_out_tokens)
    return Dataset(documents, tokens, seed, trust_remote_code, held_out_tokens)


@dataclass(frozen=True)
class Request:
    """The options of `quantize` that the planner acts on, once they have been checked and their files read."""

    recipe: Recipe
    rule: ScaleRule
    # None, here and for the next two, leaves the choice to the planner.
    layout: str | None = None
    scale_format: Format | None = None
    activations: Activations | None = None
    # The statistics that `qconvert calibrate` recorded.
    calibration: Calibration | None = None
    # The engines that must load the result.
    targets: Sequence[str] = ()
    # By engine, the verdicts that need not hold up the work, since that engine will be given the output.
    left_to_run: Mapping[str, Collection[bool | None]] = field(default_factory=dict, compare=False)
    tensor_parallel: int = defaults.TENSOR_PARALLEL
    # In bytes. None follows the source's shards.
    max_shard_size: int | None = None
    method: MethodTraits = ROUND_TO_NEAREST
    kv_cache: bool = False
    # For int8 layers, in place of `activations`.
    int8_activations: Activations | None = None
    # With no rule named, `rule` stands until the operations are known, and the planner then picks the best.
    picks_rule: bool = field(default=False, compare=False)

    @cached_property
    def fresh(self) -> bool:
        """Whether scales must be chosen anew, even for a source that has the scheme already."""
        return self.rule != ScaleRule() or self.method.runs_model
