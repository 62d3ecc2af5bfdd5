"""The record as one self-contained page, with no script."""

from collections.abc import Iterable, Iterator, Sequence

from qconvert.io.json_documents import Json
from qconvert.report import provenance, variants, verdicts, wording
from qconvert.report.public import public_record
from qconvert.report.renderers import heat_map
from qconvert.report.renderers.heat_map import escaped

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
    ("usual", "The range that qconvert gives on several small trained models."),
    ("should load", "A prediction, from trials of this architecture in this form. Only verify --run runs the engine."),
)


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = ("" if number < words else ' class="number"' for number in range(len(cells)))
        tagged = (f"<{tag}{kind}>{escaped(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(tagged)}</tr>\n"

    return f"<div><table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table></div>"


def _list(title: str, facts: Iterable[tuple[str, str]]) -> str:
    items = "".join(f"<dt>{escaped(label)}</dt><dd>{escaped(fact)}</dd>" for label, fact in facts)
    return f"<h2>{title}</h2><dl>{items}</dl>" if items else ""


def _sections(record: Json) -> Iterator[str]:
    if "error" in record:
        return
    if findings := record["findings"]:
        yield "<h2>Findings</h2>"
        yield _table(wording.FINDING_HEADINGS, map(wording.finding_row, findings[:MOST_FINDINGS]), 6)
    if len(findings) > MOST_FINDINGS:
        yield f"<p>{len(findings) - MOST_FINDINGS:,} more are in the JSON report.</p>"
    if record["command"] == "compare":
        yield _table(*variants.table(record), variants.WORDS)
        yield f"<h2>Quality against size</h2>{variants.plot(record)}"
    else:
        yield _list("Result", [*wording.facts(record), *(("note", note) for note in record["notes"])])
    yield _list("Engines", verdicts.loads(record))
    yield _list("Checks and gates", wording.checks(record))
    if rows := list(provenance.threshold_rows(record)):
        yield _table(provenance.GATE_HEADINGS, rows, 2)
    yield _list("How it was made", provenance.facts(record))
    if worst := wording.worst(record, 10):
        yield f"<h2>Worst tensors</h2>{_table(wording.STATISTIC_HEADINGS, map(wording.statistics_row, worst), 2)}"
    yield from heat_map.render(record)
    yield _list("Legend", LEGEND)


def render(record: Json) -> str:
    record = public_record(record)
    verdict, detail = verdicts.headline(record)
    look = "qualified" if verdicts.is_qualified(verdict) else "passed" if record["passed"] else "failed"
    head = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>qconvert {record['command']}: {verdict.lower()}</title>",
        f"<style>{STYLE}{heat_map.STYLE}</style></head><body>",
        f'<h1><span class="{look}">{verdict}</span> {escaped(detail)}</h1>',
    ]
    return "\n".join([*head, *filter(None, _sections(record)), "</body></html>\n"])
