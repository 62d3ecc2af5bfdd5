"""Flags that several commands share, and the parsers of their values."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from qconvert import defaults
from qconvert.cli import choices
from qconvert.cli.choices import LazyChoice, completing

F = TypeVar("F", bound=Callable[..., Any])
# The library checks paths itself, and many of them may be Hub ids.
PATH = click.Path(readable=False)


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    """Returns one decorator that does what these would, if they were written above a function in this order."""

    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def share(text: str) -> float:
    """Parses a fraction such as 0.05 or 5%."""
    try:
        if text.endswith("%"):
            return float(text.removesuffix("%")) / 100
        return float(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 0.05 or 5%.") from None


def block(text: str) -> tuple[int, int]:
    """Parses a block's rows and columns, as in 1x32. One number stands for a square."""
    sides = text.lower().replace("×", "x").replace(",", "x").split("x")
    if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
        raise ValueError(f"{text!r} is not a size such as 128 or 1x32.")
    return int(sides[0]), int(sides[-1])


def assignment(text: str) -> tuple[str, str]:
    """Parses the PATTERN=SCHEME of `--set`."""
    pattern, _, scheme = text.rpartition("=")
    if not pattern:
        raise ValueError(f"{text!r} is not PATTERN=SCHEME, such as '*.down_proj=fp8-token'.")
    return pattern, scheme


output_flags = together(
    click.option("--json", "as_json", is_flag=True, help="Print the record as one JSON document."),
    click.option("-q", "--quiet", is_flag=True, help="Print no progress, warnings or summary of a run."),
    click.option("--debug", is_flag=True, help="Show what libraries print, and a traceback on an error."),
)
machine_flags = together(
    click.option("--revision", metavar="REV", help="The branch, tag or commit of a Hub id."),
    click.option(
        "--device",
        metavar="DEVICE",
        shell_complete=completing(("auto", "cpu", "cuda")),
        help=f"{defaults.DEVICE} (the default), cpu, cuda for every GPU, or cuda:0,2.",
    ),
    click.option("--threads", type=int, metavar="N", help="Default: the usable cores, up to 10, or 16 with a GPU."),
)
bare_pair_flags = together(
    click.option("--block-size", type=block, metavar="N|RxC", help="With no config: the block that a scale covers."),
    click.option(
        "--scale-axis",
        type=LazyChoice(choices.scale_axes),
        help="With no config: what a square weight's scale covers.",
    ),
    click.option("--scale-divides", is_flag=True, help="With no config: the scales divide."),
    click.option("--unscaled", is_flag=True, help="With no config: the FP8 weights truly have no scale."),
    click.option(
        "--scale-order",
        type=LazyChoice(choices.scale_orders),
        help="For ModelOpt's single files: how NVFP4 scales lie.",
    ),
)
report_flags = together(
    click.option(
        "--waive",
        multiple=True,
        metavar="CODE[:PATTERN]",
        help="Accept the findings with this code, or those whose subject matches a glob. Repeatable.",
    ),
    click.option(
        "--report",
        multiple=True,
        type=PATH,
        metavar="FILE",
        help="Write a .json, .md, .xml, .csv or .html report. Repeatable.",
    ),
)
gate_flags = together(
    click.option(
        "--max-error",
        type=share,
        metavar="X",
        help="Fail a tensor past this relative error: 0.05 or 5%. Default: by scheme.",
    ),
    click.option(
        "--max-block-error",
        type=float,
        metavar="STEPS",
        help="Fail a value that is off by more quantization steps. Rounding gives 0.5. Default: by method.",
    ),
    click.option(
        "--min-quantized", type=share, metavar="SHARE", help="Fail under this share of parameters: 0.8 or 80%."
    ),
    click.option("--max-size", metavar="SIZE", help="Fail if the shards take more: 40GB or 38GiB."),
    report_flags,
    click.option("--ray", metavar="ADDRESS", help="Spread the shards over a Ray cluster: HOST:PORT, auto or local."),
)
write_flags = together(
    click.option("-o", "--output", type=PATH, metavar="OUT", help="Default: a sibling named after the result."),
    click.option(
        "--overwrite", is_flag=True, help="Replace an earlier checkpoint at OUT, once the new one has passed."
    ),
    click.option("--dry-run", is_flag=True, help="Show each decision and the output's size, from headers alone."),
    click.option("--max-shard-size", metavar="SIZE", help="Reshard: 5GB. Default: follow the source's shards."),
    click.option("--push-to-hub", metavar="REPO", help="Upload the verified result; a new repo is private."),
    click.option(
        "--card", metavar="BASE_REPO", help="Update the model card: its base model, figures and how to serve it."
    ),
    click.option("--exclude", multiple=True, metavar="GLOB", help="Leave matching side files out. Repeatable."),
    click.option(
        "--include", multiple=True, metavar="GLOB", help="Also copy matching files that no loader uses. Repeatable."
    ),
)
source_flags = together(
    click.option("--adapter", type=PATH, metavar="DIR", help="Merge this PEFT LoRA adapter: a folder or a Hub id."),
    click.option("--dtype", type=LazyChoice(choices.dense_dtypes), help="Cast the tensors that stay unquantized."),
)
against_flags = together(
    click.option("--against-revision", metavar="REV", help="The revision of SOURCE, if that is a Hub id."),
    click.option("--adapter", type=PATH, metavar="DIR", help="Take SOURCE with this PEFT LoRA adapter merged."),
    click.option(
        "--logits", is_flag=True, help="Also compare the models' predictions, as served. Needs the extra `eval`."
    ),
)
target_flags = together(
    click.option(
        "--target",
        multiple=True,
        type=LazyChoice(choices.engines),
        help="The engine that must load it. Repeatable.",
    ),
    click.option("--tensor-parallel", type=int, metavar="N", help="Check engines' splits over N GPUs too."),
)
engine_flags = together(
    click.option(
        "--run",
        type=LazyChoice(choices.runnable_engines),
        help="Also load it in this engine, and run a few tokens if it finds a device.",
    ),
    click.option(
        "--engine-python", type=PATH, metavar="PATH", help="The Python that has the engine. Default: this one."
    ),
    click.option(
        "--run-timeout", type=float, metavar="SECONDS", help="For each model in the engine. Default: 900, and 40 a GB."
    ),
)
sequence_length_flag = click.option(
    "--sequence-length",
    type=int,
    metavar="N",
    help="Compare predictions on sequences of N tokens. A rounded KV cache shows in long ones. Default: 512.",
)
logits_flags = together(
    click.option(
        "--tokens", type=int, metavar="N", help=f"For --logits: how many to run. Default: {defaults.LOGITS_TOKENS}."
    ),
    sequence_length_flag,
    click.option(
        "--reference",
        type=PATH,
        metavar="FILE",
        help="For --logits: keep the source's run here, or reuse it from here.",
    ),
)
model_flags = together(
    click.option("--text", type=PATH, metavar="FILE", help="Text, JSON or CSV rows to run. Default: sampled text."),
    click.option("--trust-remote-code", is_flag=True, help="Let the engine run code that came with the checkpoint."),
)
