"""Relative error by layer and module, as HTML. Colour is for what differs from the other tensors of its scheme."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.models.names import expert_in, in_any_expert
from qconvert.report import wording
from qconvert.report.renderers.escaping import escape_html

MOST_STACKS = 40  # each has a table
MOST_LAYERS = 300
MOST_MODULES = 40
MOST_OUTLIERS_NAMED = 8
RATIOS = (1.1, 1.25, 1.5, 2)  # to the scheme's median, from which each deeper colour starts
OUTLIER_RATIO = RATIOS[1]
NO_LAYER = -1  # the row of tensors that are in no stack of layers
_STACK_LAYER_MODULE = re.compile(r"((?:.*?\.)??)([0-9]{1,9})\.(.*)", re.DOTALL)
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
    """One tensor. Of the experts that share a place in the map, the one that sorts last by these fields is shown."""

    is_failed: bool
    ratio: float  # of its error to the median of its scheme
    error: float
    name: str


_Stack = dict[tuple[int, str], Cell]  # by layer number and module


def render(record: Json) -> Iterator[str]:
    """Yields the lines of the map's section, or none if no tensor has been rounded and measured."""
    rows = [row for row in record["tensors"] if _is_mapped(row)]
    if not rows:
        return
    medians = _medians(rows)
    failed = {finding["subject"] for finding in record["findings"] if finding["severity"] == "error"}
    cells = []
    for row in rows:
        error = row["relative_error"]
        cells.append(Cell(row["name"] in failed, error / medians[row["scheme"]], error, row["name"]))
    cells.sort()
    yield "<h2>Relative error by layer and module</h2>"
    yield from _colour_key(medians)
    yield from _outliers([cell for cell in reversed(cells) if cell.is_failed or cell.ratio >= OUTLIER_RATIO])
    for name, stack in sorted(_stacks(cells).items())[:MOST_STACKS]:
        yield from _table(name, stack)


def _is_mapped(row: Json) -> bool:
    """Whether a tensor was compared with its source, and is not simply a copy."""
    if row["relative_error"] is None:
        return False
    return bool(row["relative_error"]) or row["scheme"] != "dense"


def _medians(rows: list[Json]) -> dict[str, float]:
    """Returns each scheme's median error. Since errors are divided by it, the largest error or 1 stands in for zero."""
    errors_by_scheme = defaultdict(list)
    for row in rows:
        errors_by_scheme[row["scheme"]].append(row["relative_error"])
    return {scheme: median(errors) or max(errors) or 1 for scheme, errors in errors_by_scheme.items()}


def _stacks(sorted_cells: list[Cell]) -> dict[str, _Stack]:
    """Places the cells by stack, such as `model.layers.`. A later cell takes the place of an earlier one."""
    stacks: dict[str, _Stack] = defaultdict(dict)
    for cell in sorted_cells:
        name = cell.name.removesuffix(".weight")
        if match := _STACK_LAYER_MODULE.fullmatch(name):
            stack, layer, module = match.groups()
            stacks[stack][int(layer), in_any_expert(module)] = cell
        else:
            stacks[""][NO_LAYER, name] = cell
    return stacks


def _colour_key(medians: dict[str, float]) -> Iterator[str]:
    usual = [f"{wording.percent(error)} for {wording.scheme_name(scheme)}" for scheme, error in medians.items()]
    listed = escape_html(", ".join(usual))
    yield f"<p>Colour compares a tensor with the median of its scheme: {listed}. A cell of experts shows"
    yield " the worst of them, with its number if it stands out.</p>"
    labels = [f"under {RATIOS[0]}×"] + [f"from {ratio}×" for ratio in RATIOS]
    swatches = "".join(f'<span class="h{level}">{label}</span> ' for level, label in enumerate(labels))
    yield f'<p class="key">{swatches}<span class="failed">failed a gate</span></p>'


def _outliers(worst_first: list[Cell]) -> Iterator[str]:
    if not worst_first:
        yield f"<p>No tensor is at {OUTLIER_RATIO} times its median or more.</p>"
        return
    yield f"<p>{wording.counted(len(worst_first), 'tensor')} failed, or reached {OUTLIER_RATIO} times the median."
    yield "The worst are:</p><ul>"
    for cell in worst_first[:MOST_OUTLIERS_NAMED]:
        yield f"<li>{escape_html(cell.name)}: {wording.percent(cell.error)}, which is {cell.ratio:.2f}×</li>"
    yield "</ul>"


def _table(name: str, stack: _Stack) -> Iterator[str]:
    """Yields one stack's table, with a row for each layer and a column for each module."""
    layers = sorted({layer for layer, _ in stack})
    modules = sorted({module for _, module in stack})
    shown_modules = modules[:MOST_MODULES]
    headings = "".join(f"<th>{escape_html(module).replace('.', '.<br>')}</th>" for module in shown_modules)
    yield f'<div><table class="heat"><tr><th>{escape_html(name.rstrip("."))}</th>{headings}</tr>'
    for layer in layers[:MOST_LAYERS]:
        label = "" if layer == NO_LAYER else layer
        cells = "".join(_table_cell(stack.get((layer, module))) for module in shown_modules)
        yield f"<tr><th>{label}</th>{cells}</tr>"
    yield "</table></div>"
    if len(layers) > MOST_LAYERS or len(modules) > MOST_MODULES:
        yield "<p>This map is cut short. The JSON and CSV reports have every tensor.</p>"


def _table_cell(cell: Cell | None) -> str:
    if cell is None:
        return "<td></td>"
    level = bisect_right(RATIOS, cell.ratio)
    classes = f"h{level} failed" if cell.is_failed else f"h{level}"
    text = wording.percent(cell.error)
    expert = expert_in(cell.name)
    if expert and (level or cell.is_failed):
        text += f" #{expert.number}"
    return f'<td class="{classes}" title="{escape_html(cell.name)}">{text}</td>'
