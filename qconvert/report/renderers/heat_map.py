"""Relative error by layer and module, as HTML. Colour is for what differs from the other tensors of its scheme."""

import html
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.models.names import expert_in, in_any_expert
from qconvert.report import wording

MOST_LAYERS, MOST_MODULES, MOST_NAMED = 300, 40, 8
RATIOS = (1.1, 1.25, 1.5, 2)  # to the scheme's median, from which each deeper colour starts
_LAYER = re.compile(r"((?:.*?\.)??)([0-9]{1,9})\.(.*)", re.DOTALL)
STYLE = """
.heat { font-size: .78rem; margin: .5rem 0 1rem; } .heat th { font-weight: 500; vertical-align: bottom; }
.heat th, .heat td { border: 0; padding: .05rem .45rem; text-align: center; white-space: nowrap; }
.heat td[title] { border: 1px solid Canvas; min-width: 2.6rem; }
.key span { padding: .1rem .5rem; white-space: nowrap; }
.h0 { background: #8881; color: var(--soft); } .h1 { background: #fde9b0; color: #000; }
.h2 { background: #fbbf6b; color: #000; } .h3 { background: #ee7b45; color: #000; }
.h4 { background: #a11d1d; color: #fff; }
.heat .failed, .key .failed { outline: 2px solid CanvasText; outline-offset: -2px; font-weight: 700; }
"""


class Cell(NamedTuple):
    """In the order by which one stands for a layer's experts."""

    is_failed: bool
    ratio: float
    error: float
    name: str


def escaped(words: str) -> str:
    return html.escape(wording.printable(words))


def render(record: Json) -> Iterator[str]:
    known = (row for row in record["tensors"] if row["relative_error"] is not None)
    if not (rows := [row for row in known if row["relative_error"] or row["scheme"] != "dense"]):
        return
    errors = defaultdict(list)
    for row in rows:
        errors[row["scheme"]].append(row["relative_error"])
    medians = {scheme: median(each) or max(each) or 1 for scheme, each in errors.items()}
    failed = {finding["subject"] for finding in record["findings"] if finding["severity"] == "error"}
    cells = sorted(
        Cell(row["name"] in failed, row["relative_error"] / medians[row["scheme"]], row["relative_error"], row["name"])
        for row in rows
    )
    stacks: dict[str, dict[tuple[int, str], Cell]] = defaultdict(dict)
    for cell in cells:
        found = _LAYER.fullmatch(name := cell.name.removesuffix(".weight"))
        stack, layer, module = (found[1], int(found[2]), in_any_expert(found[3])) if found else ("", -1, name)
        stacks[stack][layer, module] = cell
    yield "<h2>Relative error by layer and module</h2>"
    yield from _key(medians, [cell for cell in reversed(cells) if cell.is_failed or cell.ratio >= RATIOS[1]])
    for stack, own in sorted(stacks.items())[:MOST_MODULES]:
        yield from _map(stack, own)


def _key(medians: dict[str, float], outliers: list[Cell]) -> Iterator[str]:
    usual = ", ".join(f"{wording.percent(each)} for {wording.scheme_name(scheme)}" for scheme, each in medians.items())
    yield f"<p>Colour compares a tensor with the median of its scheme: {escaped(usual)}. A cell of experts shows"
    yield " the worst of them, with its number if it stands out.</p>"
    labels = (f"under {RATIOS[0]}×", *(f"from {ratio}×" for ratio in RATIOS))
    swatches = "".join(f'<span class="h{level}">{label}</span> ' for level, label in enumerate(labels))
    yield f'<p class="key">{swatches}<span class="failed">failed a gate</span></p>'
    if not outliers:
        yield f"<p>No tensor is at {RATIOS[1]} times its median or more.</p>"
        return
    yield f"<p>{wording.counted(len(outliers), 'tensor')} failed, or reached {RATIOS[1]} times the median."
    yield "The worst are:</p><ul>"
    for cell in outliers[:MOST_NAMED]:
        yield f"<li>{escaped(cell.name)}: {wording.percent(cell.error)}, which is {cell.ratio:.2f}×</li>"
    yield "</ul>"


def _map(stack: str, cells: dict[tuple[int, str], Cell]) -> Iterator[str]:
    layers, modules = sorted({layer for layer, _ in cells}), sorted({module for _, module in cells})
    head = "".join(f"<th>{escaped(module).replace('.', '.<br>')}</th>" for module in modules[:MOST_MODULES])
    yield f'<div><table class="heat"><tr><th>{escaped(stack.rstrip("."))}</th>{head}</tr>'
    for layer in layers[:MOST_LAYERS]:
        line = "".join(_cell(cells.get((layer, module))) for module in modules[:MOST_MODULES])
        yield f"<tr><th>{'' if layer == -1 else layer}</th>{line}</tr>"
    yield "</table></div>"
    if len(layers) > MOST_LAYERS or len(modules) > MOST_MODULES:
        yield "<p>This map is cut short. The JSON and CSV reports have every tensor.</p>"


def _cell(cell: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    level, expert = bisect_right(RATIOS, cell.ratio), expert_in(cell.name)
    which = f" #{expert.number}" if expert and (level or cell.is_failed) else ""
    look = f"h{level}{' failed' * cell.is_failed}"
    return f'<td class="{look}" title="{escaped(cell.name)}">{wording.percent(cell.error)}{which}</td>'
