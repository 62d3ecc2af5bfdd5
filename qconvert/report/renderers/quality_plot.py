"""The variants of `compare` as a plot of error against size, in inline SVG."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.report import variants, wording
from qconvert.report.renderers import svg
from qconvert.report.renderers.escaping import escape_html
from qconvert.report.renderers.svg import BOTTOM, LEFT, RIGHT, TOP

SOURCE_COLOUR = "#777"
PASSED_COLOUR = "#1a7f37"
FAILED_COLOUR = "#b3261e"
_TITLES = {None: "Relative error of the weights", "kl": "KL", "cosine": "1 − cosine of embeddings"}


class _Point(NamedTuple):
    label: str  # a number, since names can be long and points close
    name: str
    colour: str
    size: int  # in bytes
    error: float


@dataclass(frozen=True)
class _Axes:
    """The values at the far ends of the axes. Both start at zero."""

    size: float
    error: float

    def pixel(self, size: float, error: float) -> tuple[float, float]:
        x = LEFT + size / self.size * (RIGHT - LEFT)
        y = BOTTOM - error / self.error * (BOTTOM - TOP)
        return x, y


def render(record: Json) -> str:
    """Returns the plot and its legend. The error is what --logits measured, or else that of the weights."""
    summary = record["summary"]
    measure = variants.logits_measure(summary["variants"])
    title = _TITLES[measure]
    points = list(_points(summary, measure))
    axes = _Axes(
        size=svg.HEADROOM * max(point.size for point in points) or 1,
        error=svg.HEADROOM * _largest_error(points) or 1,
    )
    elements = list(_grid(axes, is_percentage=measure is None))
    for point in points:
        elements += _marker(point, axes)
    legend = "".join(f"<li>{escape_html(variant['name'])}</li>" for variant in summary["variants"])
    explanation = "Lower and further left is better. S is the source, and a red variant failed its gate."
    return f"{svg.plot(elements, 'Size', title)}<p>{explanation}</p><ol>{legend}</ol>"


def _points(summary: Json, measure: str | None) -> Iterator[_Point]:
    """Yields the source's point, and then one for each variant that has been measured."""
    yield _Point("S", "the source", SOURCE_COLOUR, summary["source_bytes"], error=0)
    for number, variant in enumerate(summary["variants"], start=1):
        error = _error_of(variant, measure)
        if error is not None:
            colour = PASSED_COLOUR if variant["passed"] else FAILED_COLOUR
            yield _Point(str(number), variant["name"], colour, variant["bytes"], error)


def _largest_error(points: list[_Point]) -> float:
    _source, *measured = points
    return max((point.error for point in measured), default=0)


def _error_of(variant: Json, measure: str | None) -> float | None:
    figure: float | None = variant.get("logits", {}).get(measure) if measure else variant["relative_error"]
    if figure is not None and measure == "cosine":
        return max(1 - figure, 0)
    return figure


def _grid(axes: _Axes, is_percentage: bool) -> Iterator[str]:
    """Yields the grid's lines, and the labels of both axes."""
    for step in range(svg.GRID_STEPS + 1):
        size = axes.size * step / svg.GRID_STEPS
        error = axes.error * step / svg.GRID_STEPS
        x, y = axes.pixel(size, error)
        yield f'<path d="M{LEFT} {y:.0f}H{RIGHT}M{x:.0f} {TOP}V{BOTTOM}" stroke="{svg.GRID_COLOUR}"/>'
        error_label = wording.percent(error) if is_percentage else wording.number(error, ".2g")
        yield svg.text(LEFT - 6, y + 4, error_label, svg.RIGHT_ALIGNED)
        alignment = svg.RIGHT_ALIGNED if step == svg.GRID_STEPS else svg.CENTRED
        yield svg.text(x, BOTTOM + 18, wording.size(round(size)), alignment)


def _marker(point: _Point, axes: _Axes) -> Iterator[str]:
    x, y = axes.pixel(point.size, point.error)
    tooltip = f"<title>{escape_html(point.name)}</title>"
    yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="10" fill="{point.colour}">{tooltip}</circle>'
    yield svg.text(x, y + 4, point.label, f'{svg.CENTRED} fill="#fff" pointer-events="none"')
