"""The hidden state's error after each layer, as a plot in inline SVG with a line for each checkpoint."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.report import wording
from qconvert.report.renderers import svg
from qconvert.report.renderers.escaping import escape_html
from qconvert.report.renderers.svg import BOTTOM, LEFT, RIGHT, TOP

# Okabe and Ito's colours, which readers with colour blindness can tell apart. Further lines repeat them with dashes.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
DASHES = ("none", "8 4", "2 3")
MOST_TICKS = 16
_EXPLANATION = (
    "The hidden state's distance from the source's after each layer, over its norm, as a mean over the tokens. "
    "A step up is a layer that adds error."
)


class _Line(NamedTuple):
    name: str
    layers: Sequence[Json]  # as in `summary.logits`
    colour: str
    dashes: str

    @property
    def stroke(self) -> str:
        return f'fill="none" stroke="{self.colour}" stroke-width="2" stroke-dasharray="{self.dashes}"'


@dataclass(frozen=True)
class _Axes:
    """The number of layers, and the error at the top of the plot."""

    layer_count: int
    error: float

    def x(self, index: int) -> float:
        return LEFT + (index + 0.5) / self.layer_count * (RIGHT - LEFT)

    def y(self, error: float) -> float:
        return BOTTOM - error / self.error * (BOTTOM - TOP)


def render(record: Json) -> str:
    """Returns a heading, the plot and its legend, or nothing if no layer's error was measured."""
    lines = _lines(record)
    errors = [layer["error"] for line in lines for layer in line.layers if layer["error"] is not None]
    if not errors:
        return ""
    axes = _Axes(max(len(line.layers) for line in lines), svg.HEADROOM * max(errors) or 1)
    elements = list(_grid(axes))
    for line in lines:
        elements += _drawing(line, axes)
    plot = svg.plot(elements, "Layer", "Relative error of the hidden state")
    legend = _legend(lines) if "variants" in record["summary"] else ""
    return f"<h2>Error by layer</h2>{plot}<p>{escape_html(_EXPLANATION)}</p>{legend}"


def _lines(record: Json) -> list[_Line]:
    """Returns a line for each variant that has layers, or for the record's one checkpoint."""
    lines: list[_Line] = []
    for summary in record["summary"].get("variants") or [record["summary"]]:
        layers = summary.get("logits", {}).get("layers")
        if layers:
            repeats, colour_index = divmod(len(lines), len(COLOURS))
            lines.append(_Line(summary.get("name", ""), layers, COLOURS[colour_index], DASHES[repeats % len(DASHES)]))
    return lines


def _grid(axes: _Axes) -> Iterator[str]:
    """Yields the grid's lines, and the labels of both axes."""
    for step in range(svg.GRID_STEPS + 1):
        error = axes.error * step / svg.GRID_STEPS
        y = axes.y(error)
        yield f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke="{svg.GRID_COLOUR}"/>'
        yield svg.text(LEFT - 6, y + 4, wording.percent(error), svg.RIGHT_ALIGNED)
    for index in range(0, axes.layer_count, math.ceil(axes.layer_count / MOST_TICKS)):
        yield svg.text(axes.x(index), BOTTOM + 18, str(index), svg.CENTRED)


def _drawing(line: _Line, axes: _Axes) -> Iterator[str]:
    """Yields a line, which breaks where a layer has no figure, and a dot with a tooltip for each layer."""
    path = []
    dots = []
    command = "M"
    for index, layer in enumerate(line.layers):
        if layer["error"] is None:
            command = "M"
            continue
        x = axes.x(index)
        y = axes.y(layer["error"])
        path.append(f"{command}{x:.1f} {y:.1f}")
        command = "L"
        tooltip = escape_html(f"{line.name} {layer['name']}: {wording.percent(layer['error'])}".strip())
        dots.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{line.colour}"><title>{tooltip}</title></circle>')
    yield f'<path d="{"".join(path)}" {line.stroke}/>'
    yield from dots


def _legend(lines: Sequence[_Line]) -> str:
    items = []
    for line in lines:
        sample = f'<svg width="32" height="10" aria-hidden="true"><path d="M0 5H32" {line.stroke}/></svg>'
        items.append(f"<li>{sample} {escape_html(line.name)}</li>")
    return f'<ul style="list-style:none">{"".join(items)}</ul>'
