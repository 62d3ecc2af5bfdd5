"""The table of results: a row for each conversion, and what each engine made of it."""

from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).parents[2] / "fixtures" / "engines" / "results.tsv"
SOURCE = "source"  # the case of the unquantized control
LOADS, FAILS, NOT_TRIED = "y", "n", "-"
# Where in a row's outcomes each engine's lie: two versions of transformers, the older first, and vLLM on each GPU.
COLUMNS = {"transformers": slice(0, 2), "vllm": slice(2, 5)}


class Row(NamedTuple):
    source: str
    case: str
    use: str  # "table" if the product's tables are made from it, or else "check"
    fingerprint: str
    outcomes: str
    transformers_problem: str = ""
    vllm_problem: str = ""

    def loads(self, engine):
        """In the newer transformers, or on every GPU that loads the source. None if it was not tried."""
        own = self.outcomes[COLUMNS[engine]][engine == "transformers" :].replace(NOT_TRIED, "")
        return FAILS not in own if own else None


def read_results():
    """The version in each column, and the rows."""
    if not TABLE.exists():
        return [], []
    _, versions, _, *lines = TABLE.read_text().splitlines()
    return versions.split("\t")[1:], [Row(*line.split("\t")) for line in lines]


def write_results(versions, rows):
    lines = ["# Written by `make engines`. Outcomes: two versions of transformers, then vLLM at SM80, SM90 and SM100."]
    lines += ["\t".join(("# versions", *versions)), "# " + "\t".join(Row._fields)]
    lines += ["\t".join(row).rstrip("\t") for row in sorted(rows, key=lambda row: row.source)]
    TABLE.parent.mkdir(exist_ok=True)
    TABLE.write_text("\n".join(lines) + "\n")
