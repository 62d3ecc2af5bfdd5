"""The record of `compare`: its variants as a table, and as a plot of quality against size."""

import html
from collections.abc import Sequence

from qconvert.io.json_documents import Json
from qconvert.report import verdicts, wording

WORDS = 4  # the first columns hold text
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 720, 360, 70, 44, 16


def engines_of(variant: Json) -> str:
    shown = verdicts.relevant(variant["loads"], variant["layout"], [])
    return ", ".join(each["engine"] for each in shown if each["loads"]) or "none known"


def _format(variant: Json) -> str:
    words = ", ".join(variant["schemes"]) or "unquantized"
    if len(variant["schemes"]) == 1:  # of several, the precisions would not say which is whose
        words = " ".join((*variant.get("precisions", ()), words))
    if cache := variant.get("kv_cache"):
        words += f", {cache} KV cache"
    return words


def _quality(variants: Sequence[Json]) -> tuple[str, str] | None:
    """The key and the heading of what --logits measured."""
    measured = [each["logits"] for each in variants if "logits" in each]
    return (("cosine", "cosine") if "cosine" in measured[0] else ("kl", "KL")) if measured else None


def table(record: Json) -> tuple[list[str], list[list[str]]]:
    variants = record["summary"]["variants"]
    quality, rows = _quality(variants), []
    for each in variants:
        words = [each["name"], "passed" if each["passed"] else "failed", _format(each)]
        numbers = [
            wording.size(each["bytes"]),
            f"{each['bits_per_weight']:.2f}",
            wording.percent(each["relative_error"]),
        ]
        figure = [wording.number(each.get("logits", {}).get(quality[0]), ".4g")] if quality else []
        rows.append([*words, engines_of(each), *numbers, *figure])
    return [
        "variant",
        "gate",
        "format",
        "should load in",
        "size",
        "bits",
        "error",
        *(quality[1:] if quality else ()),
    ], rows


def plot(record: Json) -> str:
    """Inline SVG. Points are numbered, since names can be long and points close."""
    variants = record["summary"]["variants"]
    key, title = _quality(variants) or ("relative_error", "Relative error of the weights")
    figures = [each.get("logits", {}).get(key) if key != "relative_error" else each[key] for each in variants]
    if key == "cosine":
        figures, title = [None if each is None else max(1 - each, 0) for each in figures], "1 − cosine of embeddings"
    points = [(n, each, y) for n, (each, y) in enumerate(zip(variants, figures, strict=True), 1) if y is not None]
    widest = 1.1 * max([record["summary"]["source_bytes"], *(each["bytes"] for _, each, _ in points)]) or 1
    highest, floor = 1.1 * max((y for *_, y in points), default=0) or 1, _HEIGHT - _BOTTOM

    def place(size: float, y: float) -> tuple[float, float]:
        return _LEFT + size / widest * (_WIDTH - _LEFT - _EDGE), floor - y / highest * (floor - _EDGE)

    def label(x: float, y: float, words: str, more: str = "") -> str:
        return f'<text x="{x:.0f}" y="{y:.0f}" {more}>{html.escape(wording.printable(words))}</text>'

    parts, middle = [], 'text-anchor="middle"'
    for step in range(5):
        x, y = place(widest * step / 4, highest * step / 4)
        parts.append(f'<path d="M{_LEFT} {y:.0f}H{_WIDTH - _EDGE}M{x:.0f} {_EDGE}V{floor}" stroke="#8884"/>')
        shown = (
            wording.percent(highest * step / 4)
            if key == "relative_error"
            else wording.number(highest * step / 4, ".2g")
        )
        parts.append(label(_LEFT - 6, y + 4, shown, 'text-anchor="end"'))
        parts.append(
            label(x, floor + 18, wording.size(round(widest * step / 4)), 'text-anchor="end"' if step == 4 else middle)
        )
    for number, each, value in [
        (0, {"name": "the source", "passed": True, "bytes": record["summary"]["source_bytes"]}, 0),
        *points,
    ]:
        (x, y), colour = place(each["bytes"], value), ("#1a7f37" if each["passed"] else "#b3261e") if number else "#777"
        name = html.escape(wording.printable(each["name"]))
        parts.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="10" fill="{colour}"><title>{name}</title></circle>')
        parts.append(label(x, y + 4, str(number or "S"), f'{middle} fill="#fff" pointer-events="none"'))
    parts.append(label((_LEFT + _WIDTH) / 2, _HEIGHT - 4, "Size", middle))
    parts.append(label(-floor / 2, 14, title, f'{middle} transform="rotate(-90)"'))
    legend = "".join(f"<li>{html.escape(wording.printable(each['name']))}</li>" for each in variants)
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" style="max-width:{_WIDTH}px" role="img" font-size="12" '
        f'fill="currentColor" aria-label="{title} against size">{"".join(parts)}</svg>'
        f"<p>Lower and further left is better. S is the source, and a red variant failed its gate.</p><ol>{legend}</ol>"
    )
