"""The catalogue of findings: every code that a finding can have, and what is known of each.

Programs rely on these codes, so none is renamed or reused. A test holds docs/verify.md to this list.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self

Severity = Literal["error", "warning"]


@dataclass(frozen=True, slots=True)
class CodeFacts:
    """What holds for every finding of one code."""

    meaning: str
    severity: Severity = "error"  # the usual one; a finding may state the other
    affects_loading: bool = True  # False if engines load the model all the same, and only its numbers are wrong
    can_be_waived: bool = True


class FindingCode(StrEnum):
    """The stable name of one kind of finding. Its value is what records hold and what `--waive` takes."""

    facts: CodeFacts

    def __new__(cls, code: str, *facts: CodeFacts) -> Self:
        # `facts` is starred so that type checkers also accept the lookup `FindingCode("max-error")`.
        member = str.__new__(cls, code)
        member._value_ = code
        (member.facts,) = facts
        return member

    # Files and the index
    BROKEN_FILE = "broken-file", CodeFacts("A file cannot be read, or does not parse")
    MISSING_FILE = "missing-file", CodeFacts("A file that the model needs, or that its source has, is missing")
    INDEX_MISMATCH = "index-mismatch", CodeFacts("The index lists a tensor that its shard does not hold")
    DUPLICATE_TENSOR = "duplicate-tensor", CodeFacts("A tensor is stored twice")
    NO_INDEX = "no-index", CodeFacts("The shards have no index", severity="warning")
    INDEX_METADATA = "index-metadata", CodeFacts("The index has no `metadata` object", severity="warning")
    UNINDEXED_TENSOR = (
        "unindexed-tensor",
        CodeFacts("A shard holds a tensor that the index does not list", severity="warning"),
    )
    UNINDEXED_FILE = (
        "unindexed-file",
        CodeFacts("A file outside the index holds tensors that no shard does", severity="warning"),
    )
    STRAY_FILE = "stray-file", CodeFacts("A safetensors file is not one of the model's shards", severity="warning")
    UNUSED_FILE = (
        "unused-file",
        CodeFacts("A file has a name that loaders look for, but the config names other weights", severity="warning"),
    )
    ADAPTER = "adapter", CodeFacts("A PEFT adapter lies beside the full weights")
    LINKED_FILE = (
        "linked-file",
        CodeFacts("A copied file is a link that leads out of the source's folder", severity="warning"),
    )
    LOCAL_PATH = "local-path", CodeFacts("A file names a path on the machine that made it")
    CACHED_COPY = (
        "cached-copy",
        CodeFacts("The Hub was not asked, so the cached copy may be old or incomplete", severity="warning"),
    )

    # Layout and config
    MISSING_PART = "missing-part", CodeFacts("A quantized weight lacks one of its tensors, such as a scale")
    MISFIT_PART = "misfit-part", CodeFacts("A tensor's shape or dtype is not the one that the config implies")
    ORPHAN_PART = "orphan-part", CodeFacts("A scale or another part belongs to no weight")
    NEEDS_FLAG = "needs-flag", CodeFacts("The tensors do not say how to decode them, so an option must")
    NOT_IGNORED = "not-ignored", CodeFacts("The config declares a layer quantized, and it is not")
    NOT_DECLARED = "not-declared", CodeFacts("A layer is quantized, and the config does not say so")
    MISSING_INPUT_SCALE = "missing-input-scale", CodeFacts("A layer with static activations has no input scale")
    BAD_CONFIG = "bad-config", CodeFacts("The quantization config is malformed, or disagrees with the tensors")
    MIXED_CONVENTIONS = (
        "mixed-conventions",
        CodeFacts("Some weights are stored in another convention than the config's", severity="warning"),
    )
    QUANTIZED_EMBEDDING = (
        "quantized-embedding",
        CodeFacts("An embedding is quantized, which few loaders can run", severity="warning"),
    )
    QUANTIZED_CONV1D = "quantized-conv1d", CodeFacts("A Conv1D layer is quantized, which loaders cannot run")
    FUSED_SCHEME = "fused-scheme", CodeFacts("Layers that engines fuse have different schemes")
    MISSING_TENSOR = "missing-tensor", CodeFacts("A tensor that the config implies, or that the source has, is missing")
    TARGET = "target", CodeFacts("An engine of `--target` is not known to load the checkpoint")

    # Stored values
    DIGEST = "digest", CodeFacts("A tensor does not have the digest that was stored for it", affects_loading=False)
    NON_FINITE = "non-finite", CodeFacts("A value is NaN or infinite")
    BAD_SCALE = "bad-scale", CodeFacts("A scale is NaN, infinite, negative or zero")
    DEAD_LAYER = "dead-layer", CodeFacts("A linear layer is all zeros", affects_loading=False)
    FUSED_SCALE = "fused-scale", CodeFacts("Layers that engines fuse have different global scales")
    UNCALIBRATED = "uncalibrated", CodeFacts("The calibration text never reaches some layers", severity="warning")

    # Differences from the source
    CONFIG_DIFFERS = "config-differs", CodeFacts("A config value differs from the source's")
    SIDE_FILE_DIFFERS = (
        "side-file-differs",
        CodeFacts("A tokenizer or another side file means something else than the source's"),
    )
    EXTRA_TENSOR = "extra-tensor", CodeFacts("The source has no such tensor", severity="warning")
    SHAPE_DIFFERS = "shape-differs", CodeFacts("A tensor's shape differs from the source's")
    COPY_DIFFERS = (
        "copy-differs",
        CodeFacts("A tensor or file that should be a copy differs from the source's", affects_loading=False),
    )
    ADAPTER_DIFFERS = (
        "adapter-differs",
        CodeFacts("A merged weight does not hold the adapter's update", affects_loading=False),
    )
    BAD_TRANSFORM = (
        "bad-transform",
        CodeFacts("The file that says how the source was transformed is missing or altered", affects_loading=False),
    )
    MAX_ERROR = "max-error", CodeFacts("A tensor's relative error is past its limit", affects_loading=False)
    BLOCK_ERROR = (
        "block-error",
        CodeFacts("A value is further from the source's than rounding explains", affects_loading=False),
    )
    SCALE_BIAS = (
        "scale-bias",
        CodeFacts("A tensor is larger or smaller than the source's by a uniform factor", affects_loading=False),
    )
    CHANNEL_ERROR = (
        "channel-error",
        CodeFacts("A row or column is further from the source's than rounding explains", affects_loading=False),
    )
    RESCALING = (
        "rescaling",
        CodeFacts(
            "A norm and the layers that it feeds are rescaled by factors that do not cancel", affects_loading=False
        ),
    )
    FLUSHED = "flushed", CodeFacts("An unusual share of a tensor's values became zero", severity="warning")

    # Limits that the user sets
    MIN_QUANTIZED = "min-quantized", CodeFacts("A smaller share of the parameters is quantized than `--min-quantized`")
    MAX_SIZE = "max-size", CodeFacts("The shards are larger than `--max-size`")
    MAX_KL = "max-kl", CodeFacts("The KL divergence from the source is past `--max-kl`, or unknown")
    RUINED = "ruined", CodeFacts("The model was run, and its predictions are far from the source's")
    REGRESSION = "regression", CodeFacts("The release is worse than its baseline")
    NOT_COMPARED = "not-compared", CodeFacts("The release, or one of its figures, cannot be compared with the baseline")
    UNUSED_WAIVER = (
        "unused-waiver",
        CodeFacts("A waiver matches no finding. This one cannot be waived", severity="warning", can_be_waived=False),
    )

    # Running the model
    LOAD = "load", CodeFacts("The model does not load whole or does not run, so it cannot be measured")
    RUN_FAILED = "run-failed", CodeFacts("The engine raised an error or crashed")
    RUN_TIMEOUT = "run-timeout", CodeFacts("The engine took longer than `--run-timeout`")
    RUN_MISSING = "run-missing", CodeFacts("The engine found no values for a parameter")
    RUN_UNUSED = "run-unused", CodeFacts("The engine left a tensor unread")
    RUN_NON_FINITE = "run-non-finite", CodeFacts("The engine gave NaN or infinity")
    RUN_DIFFERS = (
        "run-differs",
        CodeFacts("The engine's outputs are further from the source's than `--max-output-error`"),
    )
