"""`--budget` beside random choices of the same size, in KL divergence on a trained model.

    python -m benchmarks.budget WORK openai-community/gpt2 --flags "--method gptq --tokens 2048 --layout dense"

Each random choice goes through the fused sets in a random order, and lifts each that still fits to the scheme that
the budget chose. Each figure is kept in WORK as it is measured.
"""

import argparse
import random
import shlex
from pathlib import Path

from benchmarks.predictions import downloaded
from benchmarks.releases import Bench, print_header, print_row
from qconvert.pipeline import read
from qconvert.plan.quantize.bit_budget import fill, fused_sets, patterns_for, stored_bits
from qconvert.plan.quantize.planner import unsharded_quantize
from qconvert.plan.recipe import make_recipe
from qconvert.plan.request import Request
from qconvert.schemes.scaling import ScaleRule

COARSE = "nvfp4"
BITS = 5.5
DRAWS = 5


def random_lifts(source, finer, seed):
    """Returns the `--set` flags of one random choice."""
    model = read(source, {})[0]

    def sets_in(scheme):
        request = Request(make_recipe(scheme), ScaleRule(), layout="dense")
        return fused_sets(model, unsharded_quantize(model, request).operations)

    coarse_sets = sets_in(COARSE)
    finer_sets = sets_in(finer)
    costs = {
        key: stored_bits(model, finer_sets[key]) - stored_bits(model, members) for key, members in coarse_sets.items()
    }
    operations = [operation for members in coarse_sets.values() for operation in members]
    room = BITS * sum(operation.target.parameters for operation in operations) - stored_bits(model, operations)
    taken = fill(random.Random(seed).sample(list(costs), len(costs)), costs, room)
    patterns = [pattern for key in taken for pattern in patterns_for(coarse_sets[key])]
    return " ".join(f"--set {shlex.quote(pattern)}={finer}" for pattern in patterns)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("--flags", default="--method gptq", help="for every release")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to judge on")
    arguments = parser.parse_args()
    work = arguments.work / Path(arguments.model).name
    work.mkdir(parents=True, exist_ok=True)
    bench = Bench(downloaded(arguments.model), work, arguments.tokens)
    flags = f"-s {COARSE} {arguments.flags}"

    print_header()
    chosen = bench.kept("budget", bench.release, f"{flags} --budget {BITS}")
    (finer,) = set(chosen["summary"]["schemes"]) - {COARSE}
    print_row(f"--budget {BITS}, with {finer}", chosen)
    for seed in range(DRAWS):
        lifts = random_lifts(bench.source, finer, seed)
        print_row(f"random choice {seed}", bench.kept(f"random-{seed}", bench.release, f"{flags} {lifts}"))


if __name__ == "__main__":
    main()
