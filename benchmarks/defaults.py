"""Each scheme's default scale rule beside the other, in KL divergence on a trained model.

    python -m benchmarks.defaults WORK HuggingFaceTB/SmolLM2-1.7B-Instruct

Weights come from `--layout dense`, and transformers runs them.
Each figure is kept in the work folder, so a run that is stopped carries on where it was.
"""

import argparse
import json
import shutil
from pathlib import Path

import qconvert
from benchmarks.predictions import downloaded, held_out_tokens, kl_divergence, log_probabilities
from qconvert.plan.quantize.default_scale_rule import gains_from_search
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES

AFFINE = tuple(f"int{bits}-group64-affine" for bits in (3, 4, 6, 8))
SEARCHED_IN_8_BITS = ("int8-row", "int8-group128", "fp8-token", "fp8-block128", "mxfp8")


def settings():
    """Each is a scheme and a scale rule, where None stands for the default."""
    for name in (*SCHEMES, *AFFINE):
        yield name, None
        scheme = (SCHEMES | MLX_SCHEMES)[name]
        if gains_from_search(scheme):
            yield name, "max"
        elif scheme.element.bits < 8 or name in SEARCHED_IN_8_BITS:
            yield name, "search"


def measure(source, output, tokens, wanted, scheme, rule):
    record = qconvert.quantize(source, scheme, scale_rule=rule, layout="dense", output=output, overwrite=True)
    if not record["passed"]:
        raise SystemExit(f"{scheme} fails its own checks: {record['findings'][0]}")
    return {"rule": record["options"]["scale_rule"], "kl": kl_divergence(wanted, log_probabilities(output, tokens))}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, help="a folder for the figures, and for one output at a time")
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--tokens", type=int, default=512, help="a multiple of 256, up to 2,048")
    parser.add_argument("--only", nargs="+", metavar="SCHEME", help="measure these schemes alone")
    parser.add_argument("--no-alternatives", action="store_true", help="measure the defaults alone")
    arguments = parser.parse_args()
    source = downloaded(arguments.model)
    work = arguments.work / f"{Path(arguments.model).name}-{arguments.tokens}"
    work.mkdir(parents=True, exist_ok=True)
    tokens = held_out_tokens(source, arguments.tokens)
    wanted = log_probabilities(source, tokens)
    print("| Scheme | Scale rule | Default | KL |\n|---|---|---|--:|")
    for scheme, rule in settings():
        if arguments.only and scheme not in arguments.only:
            continue
        if arguments.no_alternatives and rule:
            continue
        kept = work / f"{scheme}.{rule}.json"
        if not kept.exists():
            kept.write_text(json.dumps(measure(source, work / "output", tokens, wanted, scheme, rule)))
        found = json.loads(kept.read_text())
        is_default = "no" if rule else "yes"
        print(f"| {scheme} | {found['rule']} | {is_default} | {found['kl']:.4f} |", flush=True)
    shutil.rmtree(work / "output", ignore_errors=True)


if __name__ == "__main__":
    main()
