"""Lines, lists and tables that fit a terminal without breaking a name or a number. In a log nothing is folded."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from qconvert.report.wording import printable

GAP, INDENT = "  ", "    "
_UNIT = re.compile(r"(?<=\d) (?=(?:[kMGT]?B|dB|s)\b)")
_GLUE = "\0"  # which `printable` never leaves in a text


class Screen:
    """All goes out as plain text, never as rich's markup, and no line ends in a space."""

    def __init__(self, stream: IO[str]) -> None:
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
        self._console = Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)
        self.width = self._console.width if self._console.is_terminal else 1 << 30

    def say(self, words: str = "", label: str = "", style: str = "", indent: str = "") -> None:
        """`label` starts the first line, and `indent` the others."""
        glued, label = _UNIT.sub(_GLUE, printable(words)), printable(label)
        options = {"break_long_words": False, "break_on_hyphens": False}
        lines = textwrap.wrap(glued, self.width, initial_indent=label, subsequent_indent=indent, **options)  # type: ignore[arg-type]
        shown = Text("\n".join(lines).replace(_GLUE, " ") or label.rstrip())
        shown.stylize(style, 0, len(label.rstrip()))
        self._console.print(shown)

    def facts(self, facts: Iterable[tuple[str, str]]) -> None:
        facts = list(facts)
        width = max((len(label) for label, _ in facts), default=0) + len(GAP)
        for label, fact in facts:
            self.say(fact, label.ljust(width), "bold", " " * width)

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[str]], words: int, spare: Sequence[str] = ()
    ) -> None:
        """The first `words` columns hold text. Those that are `spare` are dropped in turn until the rest fit.

        If that is not enough, each row's first cell gets a line of its own.
        """
        cells = [list(headings), *([printable(cell) for cell in row] for row in rows)]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

        def fitting(first: int, room: int) -> tuple[list[int], bool]:
            for count in range(len(spare) + 1):
                kept = [n for n in range(first, len(headings)) if headings[n] not in spare[:count]]
                if fits := sum(widths[n] + len(GAP) for n in kept) - len(GAP) <= room:
                    break
            return kept, fits

        def line(row: Sequence[str], kept: Sequence[int]) -> str:
            pads = ((n, " " * (widths[n] - cell_len(row[n]))) for n in kept)
            return GAP.join(row[n] + pad if n < words else pad + row[n] for n, pad in pads).rstrip()

        kept, is_whole = fitting(0, self.width)
        kept, fits = (kept, True) if is_whole else fitting(1, self.width - len(INDENT))
        self._console.print()
        for number, row in enumerate(cells):
            lines = [line(row, kept)] if is_whole else [row[0], *[INDENT + line(row, kept)] * fits]
            self._console.print(Text("\n".join(lines).rstrip(), "" if number else "bold"))
            if not fits:
                self.say("; ".join(filter(None, (row[n] for n in kept))), INDENT, indent=INDENT)
