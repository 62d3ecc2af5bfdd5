"""The record as Markdown, for a job summary or a model card."""

from collections.abc import Iterable, Sequence

from qconvert.io.json_documents import Json
from qconvert.report import variants, verdicts, wording
from qconvert.report.public import public_record
from qconvert.report.renderers.escaping import escape_markdown
from qconvert.report.summary_facts import summary_facts
from qconvert.report.wording import Fact

MOST_FINDINGS = 100  # GitHub drops a job summary past 1 MiB


def render(record: Json) -> str:
    """Returns the text of the Markdown file, which names no local folder."""
    record = public_record(record)
    verdict, detail = verdicts.headline(record)
    lines = [f"## qconvert {record['command']}: {verdict.lower()}", "", f"Result: {escape_markdown(detail)}", ""]
    lines += bullets(summary_facts(record))
    lines += bullets(verdicts.loads(record))
    lines += bullets(wording.checks(record))
    lines += bullets(("note", note) for note in record["notes"])
    if "variants" in record["summary"]:
        headings, rows = variants.table(record)
        lines += _table(headings, rows, variants.TEXT_COLUMNS)
    if record["findings"]:
        lines += _findings(record["findings"])
    if worst := wording.worst(record):
        lines += ["", "### Worst tensors"]
        lines += _table(wording.STATISTIC_HEADINGS, map(wording.statistics_row, worst), wording.STATISTIC_TEXT_COLUMNS)
    return "\n".join(lines) + "\n"


def bullets(facts: Iterable[Fact]) -> list[str]:
    """Returns a line of a list for each fact, with its label in bold."""
    return [f"- **{escape_markdown(label)}**: {escape_markdown(line)}" for label, line in facts]


def _findings(findings: Sequence[Json]) -> list[str]:
    rows = map(wording.finding_row, findings[:MOST_FINDINGS])
    lines = ["", "### Findings"]
    lines += _table(wording.FINDING_HEADINGS, rows, text_columns=len(wording.FINDING_HEADINGS))
    if len(findings) > MOST_FINDINGS:
        lines += ["", f"{len(findings) - MOST_FINDINGS:,} more are in the JSON report."]
    return lines


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> list[str]:
    """Returns a blank line and a table's lines. Columns after the first `text_columns` are aligned to the right."""
    alignments = ["---" if column < text_columns else "--:" for column in range(len(headings))]
    lines = ["", _table_line(headings), _table_line(alignments)]
    lines += [_table_line(map(escape_markdown, row)) for row in rows]
    return lines


def _table_line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
