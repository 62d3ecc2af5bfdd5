"""The variants of `compare` as a plot of error against size, in inline SVG."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.report import variants, wording
from qconvert.report.renderers.escaping import escape_html

# In pixels, of which y counts downward.
WIDTH = 720
HEIGHT = 360
LEFT = 70
RIGHT = WIDTH - 16
TOP = 16
BOTTOM = HEIGHT - 44
GRID_STEPS = 4
HEADROOM = 1.1  # each axis runs to this many times its largest value
SOURCE_COLOUR = "#777"
PASSED_COLOUR = "#1a7f37"
FAILED_COLOUR = "#b3261e"
_TITLES = {None: "Relative error of the weights", "kl": "KL", "cosine": "1 − cosine of embeddings"}
_CENTRED = 'text-anchor="middle"'
_RIGHT_ALIGNED = 'text-anchor="end"'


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
        size=HEADROOM * max(point.size for point in points) or 1,
        error=HEADROOM * _largest_error(points) or 1,
    )
    elements = list(_grid(axes, is_percentage=measure is None))
    for point in points:
        elements += _marker(point, axes)
    elements.append(_text((LEFT + WIDTH) / 2, HEIGHT - 4, "Size", _CENTRED))
    elements.append(_text(-BOTTOM / 2, 14, title, f'{_CENTRED} transform="rotate(-90)"'))
    legend = "".join(f"<li>{escape_html(variant['name'])}</li>" for variant in summary["variants"])
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" style="max-width:{WIDTH}px" role="img" font-size="12" '
        f'fill="currentColor" aria-label="{title} against size">{"".join(elements)}</svg>'
        f"<p>Lower and further left is better. S is the source, and a red variant failed its gate.</p><ol>{legend}</ol>"
    )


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
    for step in range(GRID_STEPS + 1):
        size = axes.size * step / GRID_STEPS
        error = axes.error * step / GRID_STEPS
        x, y = axes.pixel(size, error)
        yield f'<path d="M{LEFT} {y:.0f}H{RIGHT}M{x:.0f} {TOP}V{BOTTOM}" stroke="#8884"/>'
        error_label = wording.percent(error) if is_percentage else wording.number(error, ".2g")
        yield _text(LEFT - 6, y + 4, error_label, _RIGHT_ALIGNED)
        yield _text(x, BOTTOM + 18, wording.size(round(size)), _RIGHT_ALIGNED if step == GRID_STEPS else _CENTRED)


def _marker(point: _Point, axes: _Axes) -> Iterator[str]:
    x, y = axes.pixel(point.size, point.error)
    tooltip = f"<title>{escape_html(point.name)}</title>"
    yield f'<circle cx="{x:.0f}" cy="{y:.0f}" r="10" fill="{point.colour}">{tooltip}</circle>'
    yield _text(x, y + 4, point.label, f'{_CENTRED} fill="#fff" pointer-events="none"')


def _text(x: float, y: float, text: str, attributes: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape_html(text)}</text>'
