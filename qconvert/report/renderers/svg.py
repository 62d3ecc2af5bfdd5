"""The frame and the text of the HTML report's plots, which are inline SVG."""

from collections.abc import Iterable

from qconvert.report.renderers.escaping import escape_html

# In pixels, of which y counts downward.
WIDTH = 720
HEIGHT = 360
LEFT = 70
RIGHT = WIDTH - 16
TOP = 16
BOTTOM = HEIGHT - 44
GRID_STEPS = 4
GRID_COLOUR = "#8884"
HEADROOM = 1.1  # an axis runs to this many times its largest value
CENTRED = 'text-anchor="middle"'
RIGHT_ALIGNED = 'text-anchor="end"'


def text(x: float, y: float, words: str, attributes: str) -> str:
    """Returns an element that shows the words as text, whatever they hold."""
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape_html(words)}</text>'


def plot(elements: Iterable[str], x_title: str, y_title: str) -> str:
    """Returns a whole plot of these elements, with a title on each axis."""
    titles = text((LEFT + WIDTH) / 2, HEIGHT - 4, x_title, CENTRED)
    titles += text(-BOTTOM / 2, 14, y_title, f'{CENTRED} transform="rotate(-90)"')
    label = escape_html(f"{y_title} against {x_title.lower()}")
    return (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" style="max-width:{WIDTH}px" role="img" font-size="12" '
        f'fill="currentColor" aria-label="{label}">{"".join(elements)}{titles}</svg>'
    )
