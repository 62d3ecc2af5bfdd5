"""The record as one self-contained page, with no script."""

from collections.abc import Iterable, Iterator, Sequence

from qconvert.io.json_documents import Json
from qconvert.report import provenance, variants, verdicts, wording
from qconvert.report.public import public_record
from qconvert.report.renderers import heat_map, layer_plot, quality_plot
from qconvert.report.renderers.escaping import escape_html
from qconvert.report.summary_facts import summary_facts
from qconvert.report.wording import Fact

MOST_FINDINGS = 500
STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: light-dark(#595959, #aaa); }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.25rem; line-height: 1.7; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
h1 span { color: #fff; background: #b3261e; border-radius: .3rem; padding: .15rem .6rem; margin-right: .4rem; }
h1 span.passed { background: #1a7f37; } h1 span.qualified { background: #8a5a00; }
dl { display: grid; grid-template-columns: minmax(6rem, 9.5rem) 1fr; gap: .2rem 1.2rem; }
dt, p, th { color: var(--soft); } dd { margin: 0; } dd, li { overflow-wrap: anywhere; }
div { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .9rem; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top; }
td { overflow-wrap: break-word; max-width: 30rem; } .number { text-align: right; white-space: nowrap; }
td:nth-child(2) { white-space: nowrap; }
"""
LEGEND = (
    ("W8A8, W4A16", "The bits of the weights, and of the activations that an engine multiplies them by."),
    (
        "error",
        "The norm of a tensor's difference from its source, over the source's norm. SNR is the same in decibels.",
    ),
    ("cosine", "The cosine of the angle between a tensor and its source."),
    ("max abs", "The largest difference of one value."),
    ("steps", "The worst value's error in quantization steps of its block. Rounding to nearest gives 0.5."),
    ("clipped, flushed", "The shares of values that lay outside their block's range, and that became zero."),
    ("KL", "The mean KL divergence of the model's predictions from the source's, in nats. 0 is identical."),
    ("±", "One standard error of that mean, from how it varies between consecutive parts of the text."),
    ("usual", "The range that qconvert gives on several small trained models."),
    ("should load", "A prediction, from trials of this architecture in this form. Only verify --run runs the engine."),
)


def render(record: Json) -> str:
    """Returns the text of the page, which names no local folder."""
    record = public_record(record)
    verdict, detail = verdicts.headline(record)
    lines = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>qconvert {record['command']}: {verdict.lower()}</title>",
        f"<style>{STYLE}{heat_map.STYLE}</style></head><body>",
        f'<h1><span class="{_badge_class(verdict, record)}">{verdict}</span> {escape_html(detail)}</h1>',
    ]
    if "error" not in record:
        lines += [section for section in _sections(record) if section]
    lines.append("</body></html>\n")
    return "\n".join(lines)


def _badge_class(verdict: str, record: Json) -> str:
    if verdicts.is_qualified(verdict):
        return "qualified"
    return "passed" if record["passed"] else "failed"


def _sections(record: Json) -> Iterator[str]:
    """Yields the parts of the page that follow its heading. One with nothing to show is empty."""
    yield from _findings(record["findings"])
    if record["command"] == "compare":
        headings, rows = variants.table(record)
        yield _table(headings, rows, variants.TEXT_COLUMNS)
        yield _fact_list("Result", summary_facts(record))
        yield f"<h2>Quality against size</h2>{quality_plot.render(record)}"
    else:
        notes = [("note", note) for note in record["notes"]]
        yield _fact_list("Result", [*summary_facts(record), *notes])
    yield layer_plot.render(record)
    yield _fact_list("Engines", verdicts.loads(record))
    yield _fact_list("Checks and gates", wording.checks(record))
    if thresholds := list(provenance.threshold_rows(record)):
        yield _table(provenance.GATE_HEADINGS, thresholds, provenance.GATE_TEXT_COLUMNS)
    yield _fact_list("How it was made", provenance.facts(record))
    if worst := wording.worst(record):
        table = _table(wording.STATISTIC_HEADINGS, map(wording.statistics_row, worst), wording.STATISTIC_TEXT_COLUMNS)
        yield f"<h2>Worst tensors</h2>{table}"
    yield from heat_map.render(record)
    yield _fact_list("Legend", LEGEND)


def _findings(findings: Sequence[Json]) -> Iterator[str]:
    if not findings:
        return
    rows = map(wording.finding_row, findings[:MOST_FINDINGS])
    yield "<h2>Findings</h2>"
    yield _table(wording.FINDING_HEADINGS, rows, text_columns=len(wording.FINDING_HEADINGS))
    if len(findings) > MOST_FINDINGS:
        yield f"<p>{len(findings) - MOST_FINDINGS:,} more are in the JSON report.</p>"


def _fact_list(title: str, facts: Iterable[Fact]) -> str:
    """Returns a heading and a list of definitions, or nothing if there are no facts."""
    items = "".join(f"<dt>{escape_html(label)}</dt><dd>{escape_html(line)}</dd>" for label, line in facts)
    return f"<h2>{title}</h2><dl>{items}</dl>" if items else ""


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int) -> str:
    """Returns a table whose columns after the first `text_columns` are set as numbers."""
    head = _table_row("th", headings, text_columns)
    body = "".join(_table_row("td", row, text_columns) for row in rows)
    return f"<div><table>{head}{body}</table></div>"


def _table_row(tag: str, cells: Sequence[str], text_columns: int) -> str:
    elements = []
    for column, cell in enumerate(cells):
        attributes = "" if column < text_columns else ' class="number"'
        elements.append(f"<{tag}{attributes}>{escape_html(cell)}</{tag}>")
    return f"<tr>{''.join(elements)}</tr>\n"
