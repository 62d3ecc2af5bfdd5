"""Holds the product's verdicts to the stored results, with no engine at hand.

python -m tools.conformance.summary [--held-out]

The held-out architectures' contradictions are only counted, unless the flag asks to see them.
"""

import sys
import tempfile
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from qconvert.engines import ENGINES, Verdict, verdicts
from qconvert.schemes.scheme import SCHEMES
from tools.conformance.cases import Subject, fingerprint
from tools.conformance.headers import read_outlines, write_hollow
from tools.conformance.results import COLUMNS, SOURCE, Row, read_results
from tools.conformance.roster import REFERENCES, class_of, is_held_out

REFUSED = "refused"  # in place of a fingerprint
KINDS = {
    (True, True): "yes, and loads",
    (False, False): "no, and fails",
    (None, True): "unknown",
    (None, False): "unknown",
    (False, True): "no, yet loads",
    (True, False): "yes, yet fails",
}


class Judged(NamedTuple):
    row: Row
    verdict: Verdict
    is_current: bool  # whether the conversion still gives the output that was tried

    @property
    def kind(self):
        return KINDS[self.verdict.loads, self.row.loads(self.verdict.engine)]


def judged(chosen=lambda name: True):
    """Each output that an engine has tried, with the product's verdict on it."""
    outlines, (_, rows) = read_outlines(), read_results()
    for name, own in groupby((row for row in rows if chosen(row.source)), lambda row: row.source):
        with tempfile.TemporaryDirectory() as scratch:
            subject = Subject(
                name, outlines[name], write_hollow(outlines[name], Path(scratch, "source")), Path(scratch)
            )
            # Several cases may give one output. It counts once, and as a check only if no table was made from it.
            distinct = {row.fingerprint: row for row in sorted(own, key=lambda row: row.use)}
            for row in (row for row in distinct.values() if row.case != SOURCE and row.fingerprint != REFUSED):
                plan, deployment = subject.planned(row.case)
                is_current = fingerprint(subject, plan, row.case) == row.fingerprint
                for verdict in verdicts(deployment):
                    if verdict.engine in COLUMNS and row.loads(verdict.engine) is not None:
                        yield Judged(row, verdict, is_current)


def _group_of(row):
    if row.use == "table":
        return "Behind the tables"
    return "Inferred, on held-out architectures" if is_held_out(row.source) else "Inferred, on the others"


def table_of(found):
    """The counts of docs/conformance.md."""
    kinds = list(dict.fromkeys(KINDS.values()))
    lines = [f"| Engine | Outputs | Architectures | Count | {' | '.join(map(str.capitalize, kinds))} |"]
    lines.append("|---|---|" + "--:|" * (len(kinds) + 2))
    for engine in ("vllm", "sglang", "transformers"):
        for group in sorted({_group_of(each.row) for each in found}):
            own = [each for each in found if (each.verdict.engine, _group_of(each.row)) == (engine, group)]
            counts = Counter(each.kind for each in own)
            numbers = (len({class_of(each.row.source) for each in own}), len(own), *(counts[kind] for kind in kinds))
            lines.append(f"| {ENGINES[engine].title} | {group} | {' | '.join(f'{number:,}' for number in numbers)} |")
    return "\n".join(lines)


def schemes_table(rows):
    """The table of docs/engines.md: each scheme with no other option, on the two reference architectures."""
    by_case = {(row.source, row.case): row for row in rows}
    lines = ["| Scheme | vLLM | With experts | SGLang | With experts | transformers | With experts |", "|---" * 7 + "|"]
    for scheme in SCHEMES:
        own = [
            (by_case[source, scheme], engine)
            for engine in ("vllm", "sglang", "transformers")
            for source in REFERENCES.values()
        ]
        lines.append(f"| `{scheme}` | {' | '.join('yes' if row.loads(engine) else 'no' for row, engine in own)} |")
    return "\n".join(lines)


def report(found, shows_held_out=False):
    """Prints each verdict that the results contradict, and the totals. Returns the exit status."""
    for each in (each for each in found if shows_held_out or not is_held_out(each.row.source)):
        if ", yet " in each.kind or not each.is_current:
            row, engine = each.row, each.verdict.engine
            why = row.problem(engine) if each.verdict.loads else each.verdict.reason
            print(
                f"{engine}: {each.kind if each.is_current else 'stale'}: {row.source} {row.case} [{row.outcomes}] {why}"
            )
    print(table_of(found), schemes_table(read_results()[1]), sep="\n\n")
    return int(any(each.kind == "yes, yet fails" or not each.is_current for each in found))


if __name__ == "__main__":
    sys.exit(report(list(judged()), "--held-out" in sys.argv))
