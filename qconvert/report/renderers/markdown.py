"""The record as Markdown, for a job summary or a model card."""

import html
import re
from collections.abc import Iterable, Sequence

from qconvert.io.json_documents import Json
from qconvert.report import variants, verdicts, wording
from qconvert.report.public import public_record

MOST_FINDINGS = 100  # GitHub drops a job summary past 1 MiB
# Markup, maths, and the starts of what a site would turn into a link or a mention.
_ACTIVE = re.compile(r"[\\`*\[\]|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def plain(words: str) -> str:
    escaped = html.escape(wording.printable(words), quote=False)
    return _ACTIVE.sub(lambda found: f"&#{ord(found[0])};", escaped)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> list[str]:
    rule = ["---" if number < words else "--:" for number in range(len(headings))]
    return ["", *(f"| {' | '.join(cells)} |" for cells in (headings, rule, *(list(map(plain, row)) for row in rows)))]


def render(record: Json) -> str:
    record = public_record(record)
    verdict, detail = verdicts.headline(record)
    lines = [f"## qconvert {record['command']}: {verdict.lower()}", "", f"Result: {plain(detail)}", ""]
    facts = (
        *wording.facts(record),
        *verdicts.loads(record),
        *wording.checks(record),
        *(("note", n) for n in record["notes"]),
    )
    lines += [f"- **{plain(label)}**: {plain(fact)}" for label, fact in facts]
    if "variants" in record["summary"]:
        lines += _table(*variants.table(record), variants.WORDS)
    if findings := record["findings"]:
        rows = map(wording.finding_row, findings[:MOST_FINDINGS])
        lines += ["", "### Findings", *_table(wording.FINDING_HEADINGS, rows, 6)]
        if len(findings) > MOST_FINDINGS:
            lines += ["", f"{len(findings) - MOST_FINDINGS:,} more are in the JSON report."]
    if worst := wording.worst(record, 10):
        lines += ["", "### Worst tensors", *_table(wording.STATISTIC_HEADINGS, map(wording.statistics_row, worst), 2)]
    return "\n".join(lines) + "\n"
