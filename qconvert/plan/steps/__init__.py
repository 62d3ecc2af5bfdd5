"""The steps that change a source's weights before they are quantized, in the order in which they apply.

A step takes the source's parts and returns them as they are to be read from then on. It computes no values: each
weight only says what to do to a tile as that is read. Every verb opens its source through `apply_steps`, so quantize,
convert, verify, compare and calibrate all see the same changed model.

To add a step, give its option a field in `StepOptions` and its function a place in `STEPS`. The function returns the
parts unchanged unless its option is set, and imports its own folder only then, so that other commands start quickly.
"""

from collections.abc import Callable
from dataclasses import dataclass

from qconvert.errors import InputError
from qconvert.inputs.locate import Source
from qconvert.plan.source import StoredModel
from qconvert.schemes.formats import Format


@dataclass(frozen=True)
class StepOptions:
    """The steps that the user asks for. By default there are none."""

    adapter: Source | None = None
    dtype: Format | None = None


NO_STEPS = StepOptions()
Step = Callable[[list[StoredModel], StepOptions], list[StoredModel]]


def _merge_adapter(parts: list[StoredModel], options: StepOptions) -> list[StoredModel]:
    """The step of `--adapter`, which lays a LoRA adapter over the model."""
    if options.adapter is None:
        return parts
    from qconvert.inputs.adapter_folder import open_adapter
    from qconvert.plan.steps.adapter.step import adapted

    if len(parts) > 1:
        raise InputError(f"--adapter is for one model, and this pipeline has {len(parts)} denoisers. Name one.")
    return [adapted(parts[0], open_adapter(options.adapter))]


def _cast(parts: list[StoredModel], options: StepOptions) -> list[StoredModel]:
    """The step of `--dtype`, which gives another dtype to the tensors that stay unquantized."""
    if options.dtype is None:
        return parts
    return [part.in_dtype(options.dtype) for part in parts]


STEPS: tuple[Step, ...] = (_merge_adapter, _cast)


def apply_steps(parts: list[StoredModel], options: StepOptions) -> list[StoredModel]:
    """Returns the parts of a source as they are after every step that `options` asks for."""
    for step in STEPS:
        parts = step(parts, options)
    return parts
