"""Runs the commands of the README's first table on a trained model, and measures each result's KL divergence.

    python -m benchmarks.readme_commands HuggingFaceTB/SmolLM2-1.7B-Instruct

Commands that run the model or need a diffusers pipeline are left out. transformers runs each output as its config
says, with any rounding of activations. It cannot load MLX's layout, so that output is dequantized first.
The exit status is 1 if an 8-bit result is above the limit.
"""

import argparse
import re
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.predictions import downloaded, held_out_tokens, kl_divergence, log_probabilities
from benchmarks.timing import QCONVERT, timed

README = Path(__file__).parent.parent / "README.md"
KL_LIMIT_IN_8_BITS = 0.03


def commands():
    """The flags of each `qconvert quantize MODEL` in the first table that does not run the model."""
    table = re.search(r"(^\|.*\n)+", README.read_text(), re.MULTILINE)[0]
    found = re.findall(r"`qconvert quantize MODEL ([^`]*)`", table)
    return [flags for flags in found if "--method" not in flags and "W8A8" not in flags]


def convert(source, flags, work):
    """Returns a folder that transformers loads, with the values that the command wrote."""
    output = work / "output"
    timed([*QCONVERT, "quantize", source, *shlex.split(flags), "-o", output])
    if "--target mlx" not in flags:
        return output
    timed([*QCONVERT, "dequantize", output, "-o", work / "dense"])
    return work / "dense"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--tokens", type=int, default=512, help="a multiple of 256, up to 2,048")
    arguments = parser.parse_args()
    source = downloaded(arguments.model)
    tokens = held_out_tokens(source, arguments.tokens)
    wanted = log_probabilities(source, tokens)
    too_far = []
    print("| Flags | KL |\n|---|--:|")
    for flags in commands():
        with tempfile.TemporaryDirectory() as work:
            kl = kl_divergence(wanted, log_probabilities(convert(source, flags, Path(work)), tokens))
        print(f"| `{flags}` | {kl:.4f} |", flush=True)
        has_8_bits = re.search(r"--scheme (fp8|int8)", flags)
        if has_8_bits and not kl <= KL_LIMIT_IN_8_BITS:
            too_far.append(flags)
    if too_far:
        sys.exit(f"Above {KL_LIMIT_IN_8_BITS}: {'; '.join(too_far)}")


if __name__ == "__main__":
    main()
