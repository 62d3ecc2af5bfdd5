"""The record as one self-contained page, with no script."""

import html
import re
from collections.abc import Iterable, Sequence

from qconvert.models.names import in_any_expert
from qconvert.report import text, variants
from qconvert.storage.documents import Json

MOST_FINDINGS, MOST_LAYERS, MOST_MODULES = 500, 300, 40
_LAYER = re.compile(r"((?:.*?\.)??)([0-9]{1,9})\.(.*)", re.DOTALL)
STYLE = """
:root { color-scheme: light dark; --line: #8884; --soft: #777; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
h1 { font-size: 1.4rem; overflow-wrap: anywhere; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
h1 span { color: #fff; background: #b3261e; border-radius: .3rem; padding: .15rem .6rem; margin-right: .4rem; }
h1 span.passed { background: #1a7f37; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1.2rem; }
dt, p, th { color: var(--soft); } dd { margin: 0; overflow-wrap: anywhere; }
div { overflow-x: auto; } table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .7rem; border-bottom: 1px solid var(--line); text-align: left; vertical-align: top; }
td { overflow-wrap: break-word; max-width: 30rem; } .number { text-align: right; white-space: nowrap; }
.heat { font-size: .8rem; margin-bottom: 1rem; } .heat th { font-weight: 500; vertical-align: bottom; }
.heat th, .heat td { border: 0; padding: .1rem .6rem; text-align: center; }
.heat td[title] { color: #000; border: 1px solid Canvas; min-width: 3rem; }
.heat td.failed { outline: 2px solid #b3261e; outline-offset: -2px; font-weight: 700; }
"""


def _text(words: str) -> str:
    return html.escape(text.printable(words))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = ("" if number < words else ' class="number"' for number in range(len(cells)))
        tagged = (f"<{tag}{kind}>{_text(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True))
        return f"<tr>{''.join(tagged)}</tr>\n"

    return f"<div><table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table></div>"


def _heat_maps(record: Json) -> list[str]:
    """One map for each stack of layers. A cell of experts shows the worst of them."""
    known = (row for row in record["tensors"] if row["relative_error"] is not None)
    if not (rows := [row for row in known if row["relative_error"] or row["scheme"] != "dense"]):
        return []
    stacks: dict[str, dict[tuple[int, str], Json]] = {}
    for row in sorted(rows, key=lambda row: row["relative_error"]):
        name = row["name"].removesuffix(".weight")
        found = _LAYER.fullmatch(name)
        stack, layer, module = (found[1], int(found[2]), in_any_expert(found[3])) if found else ("", -1, name)
        stacks.setdefault(stack, {})[layer, module] = row
    low, high = (pick(row["relative_error"] for row in rows) for pick in (min, max))
    failed = {finding["subject"] for finding in record["findings"] if finding["severity"] == "error"}

    def cell(row: Json | None) -> str:
        if row is None:
            return "<td></td>"
        # The scale spans at least a tenth of the worst error, so that noise does not look like a pattern.
        heat = (row["relative_error"] - low) / (max(high - low, high / 10) or 1)
        look = f'style="background:hsl({50 - 42 * heat:.0f} 90% {92 - 30 * heat:.0f}%)"'
        look += ' class="failed"' if row["name"] in failed else ""
        return f'<td {look} title="{_text(row["name"])}">{text.percent(row["relative_error"])}</td>'

    parts = [
        "<h2>Relative error by layer and module</h2>",
        f"<p>From {text.percent(low)} (pale) to {text.percent(high)} (dark). A failed tensor is outlined.</p>",
    ]
    for stack, cells in sorted(stacks.items())[:MOST_MODULES]:
        layers, modules = sorted({layer for layer, _ in cells}), sorted({module for _, module in cells})
        head = "".join(f"<th>{_text(module).replace('.', '.<br>')}</th>" for module in modules[:MOST_MODULES])
        parts.append(f'<div><table class="heat"><tr><th>{_text(stack.rstrip("."))}</th>{head}</tr>')
        for layer in layers[:MOST_LAYERS]:
            line = "".join(cell(cells.get((layer, module))) for module in modules[:MOST_MODULES])
            parts.append(f"<tr><th>{'' if layer == -1 else layer}</th>{line}</tr>")
        parts.append("</table></div>")
        if len(layers) > MOST_LAYERS or len(modules) > MOST_MODULES:
            parts.append("<p>This map is cut short. The JSON and CSV reports have every tensor.</p>")
    return parts


def render(record: Json) -> str:
    verdict, detail = text.headline(record)
    facts, findings = text.overview(record), record["findings"]
    parts = [
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">',
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>qconvert {record['command']}: {verdict.lower()}</title><style>{STYLE}</style></head><body>",
        f'<h1><span class="{"passed" if record["passed"] else "failed"}">{verdict}</span> {_text(detail)}</h1>',
        "<dl>" + "".join(f"<dt>{label}</dt><dd>{_text(fact)}</dd>" for label, fact in facts) + "</dl>",
    ]
    if record["command"] == "compare":
        parts += [
            _table(*variants.table(record), variants.WORDS),
            "<h2>Quality against size</h2>",
            variants.plot(record),
        ]
    parts.append("<h2>Findings</h2>")
    rows = map(text.finding_row, findings[:MOST_FINDINGS])
    parts.append(_table(text.FINDING_HEADINGS, rows, 6) if findings else "<p>None.</p>")
    if len(findings) > MOST_FINDINGS:
        parts.append(f"<p>{len(findings) - MOST_FINDINGS:,} more are in the JSON report.</p>")
    if worst := text.worst(record, 10):
        parts += ["<h2>Worst tensors</h2>", _table(text.STATISTIC_HEADINGS, map(text.statistics_row, worst), 2)]
    return "\n".join([*parts, *_heat_maps(record), f"<p>qconvert {record['versions']['qconvert']}</p></body></html>\n"])
