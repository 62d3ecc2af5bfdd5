"""The table of results: a row for each conversion, and what each engine made of it."""

from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).parents[2] / "fixtures" / "engines" / "results.tsv"
SOURCE = "source"  # the case of the unquantized control
LOADS, FAILS, NOT_TRIED = "y", "n", "-"
PENDING = "?"  # it is still to be tried, as after an engine's version has changed
# Where in a row's outcomes each engine's lie: two transformers, the older first, and the others on each GPU.
COLUMNS = {"transformers": slice(0, 2), "vllm": slice(2, 5), "sglang": slice(5, 8)}
ENGINE_OF_COLUMN = [engine for engine, columns in COLUMNS.items() for _ in range(columns.start, columns.stop)]
SERVING = ("vllm", "sglang")
LONGEST_PROBLEM = 100


class Row(NamedTuple):
    source: str
    case: str
    use: str  # "table" if the product's tables are made from it, or else "check"
    fingerprint: str
    outcomes: str = PENDING * len(ENGINE_OF_COLUMN)
    transformers_problem: str = ""
    vllm_problem: str = ""
    sglang_problem: str = ""

    def loads(self, engine):
        """In the newer transformers, or on every GPU that loads the source. None if it was not tried."""
        own = set(self.outcomes[COLUMNS[engine]][engine == "transformers" :]) & {LOADS, FAILS}
        return FAILS not in own if own else None

    def problem(self, engine):
        return getattr(self, f"{engine}_problem")

    def with_answers(self, problems):
        """Returns the row with these answers, by column: None if it did not try, "" if it loaded, or else why not."""
        outcomes = list(self.outcomes)
        firsts = {}
        for column, problem in problems.items():
            outcomes[column] = NOT_TRIED if problem is None else FAILS if problem else LOADS
            engine = ENGINE_OF_COLUMN[column]
            is_newer = engine == "transformers" and problem
            if is_newer or not firsts.get(f"{engine}_problem"):
                firsts[f"{engine}_problem"] = (problem or "")[:LONGEST_PROBLEM]
        return self._replace(outcomes="".join(outcomes), **firsts)

    def pending_for(self, engines):
        """Returns the row with these engines' outcomes still to come."""
        pairs = zip(self.outcomes, ENGINE_OF_COLUMN, strict=True)
        return self._replace(outcomes="".join(PENDING if engine in engines else each for each, engine in pairs))


def read_results():
    """Returns the versions, of the two transformers and of each other engine, and the rows."""
    _, versions, _, *lines = TABLE.read_text().splitlines()
    return versions.split("\t")[1:], [Row(*line.split("\t")) for line in lines]


def write_results(versions, rows):
    lines = ["# Written by `make engines`. Outcomes: two transformers, then vLLM and SGLang at SM80, SM90 and SM100."]
    lines += ["\t".join(("# versions", *versions)), "# " + "\t".join(Row._fields)]
    lines += ["\t".join(row).rstrip("\t") for row in sorted(rows, key=lambda row: row.source)]
    TABLE.write_text("\n".join(lines) + "\n")
