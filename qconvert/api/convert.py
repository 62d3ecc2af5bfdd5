"""dequantize and convert: the two verbs that write a dense checkpoint."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from qconvert import pipeline
from qconvert.api.guard import guarded, refuse_unknown
from qconvert.api.reporting import reported
from qconvert.inputs.locate import Source
from qconvert.io.json_documents import Json
from qconvert.options import WriteOptions, adapter_name, dense_format_of, max_shard_size_of
from qconvert.plan.conversion import Conversion, dense_conversion, dequantization
from qconvert.plan.steps import StepOptions


@reported
def dequantize(source: Source = ".", *, dtype: str | None = None, **options: Unpack[WriteOptions]) -> Json:
    """Decode a quantized checkpoint exactly, into `dtype` or else the model's own, verify it and publish it."""
    refuse_unknown("dequantize", options, WriteOptions)
    with guarded():
        max_shard_size = max_shard_size_of(options)
        dense_format = dense_format_of("--dtype", dtype)

        def plan() -> Conversion:
            return dequantization(pipeline.read(source, options), dense_format, max_shard_size)

        return pipeline.convert(plan, options)


@reported
def convert(
    source: Source = ".", *, dtype: str | None = None, adapter: Source | None = None, **options: Unpack[WriteOptions]
) -> Json:
    """Cast a checkpoint, merge a LoRA adapter into it or reshard it, verify the dense result and publish it."""
    refuse_unknown("convert", options, WriteOptions)
    with guarded():
        max_shard_size = max_shard_size_of(options)

        def plan() -> Conversion:
            steps = StepOptions(adapter=adapter, dtype=dense_format_of("--dtype", dtype))
            parts = pipeline.read(source, options, steps)
            return with_steps_recorded(dense_conversion(parts, max_shard_size), steps)

        return pipeline.convert(plan, options)


def with_steps_recorded(conversion: Conversion, steps: StepOptions) -> Conversion:
    """Returns the conversion with its steps in its settings, and their files among those that it never overwrites."""
    step_settings = {"adapter": adapter_name(steps.adapter), "dtype": steps.dtype.name if steps.dtype else None}
    overlay = conversion.source.overlay
    step_files = {Path(extent.file) for extent in overlay.values() if os.path.isabs(extent.file)}
    return replace(
        conversion,
        settings=conversion.settings | step_settings,
        input_files=[*conversion.input_files, *step_files],
    )
