"""The commands. Each passes its flags to the function of the same name in `qconvert.api`, which has the defaults."""

import textwrap
from typing import Any

import click

from qconvert import defaults
from qconvert.cli import choices, flags
from qconvert.cli.choices import LazyChoice, completing
from qconvert.cli.flags import PATH
from qconvert.cli.help import Group
from qconvert.schemes.presets import ALIASES, PRESETS
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES

_SCHEME_LIST_WIDTH = 74


def _scheme_lists() -> str:
    """Returns the end of `quantize --help`, which names every scheme."""
    lists = {
        "Schemes": ", ".join(SCHEMES),
        "llm-compressor's names, in any case": ", ".join(PRESETS),
        "Also for MLX": "intB-groupG-affine, where B is 2, 3, 4, 5, 6 or 8 and G is 32, 64 or 128",
    }
    paragraphs = []
    for title, names in lists.items():
        folded = textwrap.fill(names, _SCHEME_LIST_WIDTH, break_on_hyphens=False)
        # \b keeps click from folding the paragraph again, which would break names at their hyphens.
        paragraphs.append(f"\b\n{title}:\n{textwrap.indent(folded, '  ')}")
    return "\n\n".join(paragraphs)


def _run(command: str, as_json: bool, quiet: bool = False, debug: bool = False, **arguments: Any) -> int:
    """Runs a command with the flags that were given, and returns its exit status."""
    from qconvert.cli.running import run_command

    given = {name: value for name, value in arguments.items() if value is not None}
    # --debug may stand before the command's name too.
    debug = debug or click.get_current_context().find_root().params["debug"]
    return run_command(command, given, as_json=as_json, quiet=quiet, debug=debug)


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="qconvert")
@click.option("--debug", is_flag=True, hidden=True)
def cli(**_: Any) -> None:
    """Quantize, dequantize and verify safetensors checkpoints.

    \b
    Examples:
      qconvert quantize model/ --scheme fp8-token --target vllm
      qconvert verify model-fp8-token/ --against model/
      qconvert inspect model-fp8-token/

    Exit status: 0 done and verified, 1 a gate failed, 2 bad usage or input, 3 disk, network or device failure,
    130 interrupted.
    """


@cli.command(epilog=_scheme_lists())
@click.argument("source", default=".", type=PATH)
@click.option(
    "-s",
    "--scheme",
    metavar="SCHEME",
    shell_complete=completing((*SCHEMES, *ALIASES, *PRESETS, *MLX_SCHEMES)),
    help="For every linear layer, such as fp8-token (W8A8) or nvfp4 (W4A16). All are listed below.",
)
@flags.write_flags
@flags.source_flags
@click.option(
    "--skip", multiple=True, metavar="PATTERN", help="Leave the modules that match this glob unquantized. Repeatable."
)
@click.option(
    "--set",
    "rules",
    multiple=True,
    type=flags.assignment,
    metavar="PATTERN=SCHEME",
    help="Give matching modules another scheme. Repeatable; the last match wins.",
)
@click.option("--recipe", type=PATH, metavar="FILE", help="Take schemes, skips and the scale rule from a TOML file.")
@click.option(
    "--like", type=PATH, metavar="CHECKPOINT", help="Take schemes, skips, names and config from a checkpoint."
)
@click.option(
    "--budget",
    type=float,
    metavar="BITS",
    help="With a 4-bit scheme: lift the layers that gain most to 8 bits, up to this average.",
)
@click.option(
    "--layout",
    type=LazyChoice(choices.layouts),
    help="How the tensors are named and packed. dense stores the rounded values unquantized. "
    "Default: what the --target loads, or else vLLM and transformers.",
)
@flags.target_flags
@click.option(
    "--method",
    type=LazyChoice(choices.methods),
    help="rtn rounds to nearest (the default). gptq runs the model, and is far more accurate in 4 bits. "
    "tune is gptq guided by the model's predictions: more accurate again, and slower.",
)
@click.option(
    "--transform",
    type=LazyChoice(choices.transforms),
    help="Smooth or rotate the weights first. Default: auto with gptq, tune or int8 activations, and else none.",
)
@click.option(
    "--text",
    type=PATH,
    metavar="FILE",
    help="To fit to or judge on: text, JSON or CSV rows. Default: sampled or built-in text.",
)
@click.option(
    "--tokens",
    type=int,
    metavar="N",
    help=f"How many to run. Default: {defaults.METHOD_TOKENS} to fit, and {defaults.LOGITS_TOKENS} for --max-kl.",
)
@flags.sequence_length_flag
@click.option("--seed", type=int, metavar="N", help=f"For gptq and tune: of the sampling. Default: {defaults.SEED}.")
@click.option(
    "--trust-remote-code",
    is_flag=True,
    help="For a run of the model or an engine: run the checkpoint's own Python code.",
)
@click.option(
    "--scale-rule",
    type=LazyChoice(choices.scale_rules),
    help="How scales are chosen. Default: search with gptq, tune and most 4-bit schemes, and else max.",
)
@click.option("--margin", type=int, metavar="N", help="Leave 2^N of headroom in each scale.")
@click.option(
    "--scale-dtype",
    type=LazyChoice(choices.dense_dtypes),
    help="Default: the dtype in which the layout's loaders hold scales.",
)
@click.option(
    "--activations",
    type=LazyChoice(choices.activations),
    help="How engines treat inputs. Default: dynamic for FP8 weights, and else none.",
)
@click.option("--calibration", type=PATH, metavar="FILE", help="Statistics from `qconvert calibrate`.")
@click.option(
    "--kv-cache", type=LazyChoice(choices.kv_cache_formats), help="Store scales for the KV cache, from --calibration."
)
@click.option("--max-kl", type=float, metavar="X", help="Run the model too, and fail past this KL divergence.")
@flags.engine_flags
@flags.gate_flags
@flags.bare_pair_flags
@flags.machine_flags
@flags.output_flags
def quantize(rules: tuple[tuple[str, str], ...], **arguments: Any) -> int:
    """Quantize a checkpoint, and verify the result.

    SOURCE is a model folder (by default this one), a .safetensors file, an index or a Hub id. It may be quantized
    already. Embeddings, heads, norms and routers are recognised and left unquantized.

    \b
    Examples:
      qconvert quantize model/ --scheme fp8-token --target vllm
      qconvert quantize org/model --scheme nvfp4 --method gptq -o best-4-bit
      qconvert quantize model/ --scheme int4-group64 --target mlx
      qconvert quantize model/ -s nvfp4 --set '*.down_proj=fp8-token' --dry-run
      qconvert quantize new-architecture/ -s nvfp4 --target vllm --run vllm
      qconvert quantize fine-tune/ --like vendor-fp8/ -o fine-tune-fp8
    """
    schemes: dict[str, str] = {}
    for pattern, scheme in rules:
        schemes.pop(pattern, None)  # a pattern that is given twice counts where it came last
        schemes[pattern] = scheme
    return _run("quantize", set=schemes, **arguments)


@cli.command()
@click.argument("source", default=".", type=PATH)
@click.option(
    "--dtype",
    type=LazyChoice(choices.dense_dtypes),
    help="Of the decoded weights. Default: the model's own.",
)
@flags.write_flags
@flags.gate_flags
@flags.bare_pair_flags
@flags.machine_flags
@flags.output_flags
def dequantize(**arguments: Any) -> int:
    """Decode any tool's quantized checkpoint exactly, to BF16 or another dtype.

    SOURCE is a model folder (by default this one), a .safetensors file, an index or a Hub id.

    \b
    Examples:
      qconvert dequantize vendor-fp8/ --dtype bfloat16 -o model-bf16
      qconvert dequantize pairs.safetensors --block-size 128 --dtype float32
    """
    return _run("dequantize", **arguments)


@cli.command()
@click.argument("source", default=".", type=PATH)
@flags.source_flags
@flags.write_flags
@flags.gate_flags
@flags.bare_pair_flags
@flags.machine_flags
@flags.output_flags
def convert(**arguments: Any) -> int:
    """Merge a LoRA adapter, cast or reshard, without quantizing.

    SOURCE is a model folder (by default this one), a .safetensors file, an index or a Hub id. A folder may hold
    pytorch_model.bin, and a quantized source is decoded.

    \b
    Examples:
      qconvert convert model/ --dtype bfloat16 --max-shard-size 5GB
      qconvert convert org/base --adapter run/adapter --card org/base -o merged
    """
    return _run("convert", **arguments)


@cli.command()
@click.argument("path", default=".", type=PATH)
@click.option("--stats", is_flag=True, help="Read every value too: ranges, zeros and non-finite counts.")
@flags.bare_pair_flags
@flags.machine_flags
@flags.output_flags
def inspect(**arguments: Any) -> int:
    """Show a checkpoint's layout, schemes, shapes and sizes.

    PATH is a model folder (by default this one), a .safetensors file, an index or a Hub id. Only headers are read,
    unless --stats is given.

    \b
    Examples:
      qconvert inspect shard.safetensors
      qconvert inspect org/model --json
    """
    return _run("inspect", **arguments)


@cli.command()
@click.argument("checkpoint", type=PATH)
@click.option("--against", type=PATH, metavar="SOURCE", help="Also measure its error against this checkpoint.")
@flags.against_flags
@click.option("--baseline", type=PATH, metavar="REPORT", help="Fail where it is worse than this earlier JSON report.")
@click.option(
    "--tolerance",
    type=flags.share,
    metavar="SHARE",
    help="For --baseline. Default: 5% in error, 10% in KL and 1% in size.",
)
@flags.target_flags
@click.option("--max-kl", type=float, metavar="X", help="Fail past this KL divergence, in nats a token.")
@flags.engine_flags
@click.option(
    "--max-output-error",
    type=flags.share,
    metavar="X",
    help="Fail if the engine's outputs are this far from the source's. Default: 0.9.",
)
@flags.model_flags
@flags.logits_flags
@flags.gate_flags
@flags.bare_pair_flags
@flags.machine_flags
@flags.output_flags
def verify(**arguments: Any) -> int:
    """Audit a checkpoint from any tool, and gate a release on it.

    \b
    Examples:
      qconvert verify model-nvfp4/ --target vllm
      qconvert verify model-nvfp4/ --against model/ --report report.html
      qconvert verify model-nvfp4/ --against model/ --logits --max-kl 0.2
      qconvert verify model-nvfp4/ --run vllm --engine-python venv/bin/python
    """
    return _run("verify", **arguments)


@cli.command()
@click.argument("checkpoints", nargs=-1, required=True, type=PATH)
@click.option("--against", required=True, type=PATH, metavar="SOURCE", help="The checkpoint that they were made from.")
@flags.against_flags
@flags.model_flags
@flags.logits_flags
@flags.report_flags
@flags.bare_pair_flags
@flags.machine_flags
@flags.output_flags
def compare(**arguments: Any) -> int:
    """Show variants of one model side by side: size, bits, error, KL and engines.

    \b
    Example:
      qconvert compare fp8/ nvfp4/ --against model/ --logits --report all.html
    """
    return _run("compare", **arguments)


@cli.command()
@click.argument("source", default=".", type=PATH)
@click.option(
    "-o", "--output", required=True, type=PATH, metavar="FILE", help="The statistics, as a .safetensors file."
)
@click.option("--overwrite", is_flag=True, help="Replace an earlier calibration file.")
@click.option("--adapter", type=PATH, metavar="DIR", help="Run SOURCE with this PEFT LoRA adapter merged.")
@flags.model_flags
@click.option("--tokens", type=int, metavar="N", help=f"How many tokens to run. Default: {defaults.CALIBRATE_TOKENS}.")
@click.option("--seed", type=int, metavar="N", help=f"For the sampled text. Default: {defaults.SEED}.")
@flags.machine_flags
@flags.output_flags
def calibrate(**arguments: Any) -> int:
    """Run a model and record what each linear layer sees. Needs the extra `eval`.

    \b
    Examples:
      qconvert calibrate model/ -o stats.safetensors
      qconvert quantize model/ --scheme FP8 --calibration stats.safetensors
    """
    return _run("calibrate", **arguments)


@cli.command()
@flags.output_flags
def devices(**arguments: Any) -> int:
    """List the devices, and the dtypes that each can multiply.

    \b
    Example:
      qconvert devices --json
    """
    return _run("devices", **arguments)
