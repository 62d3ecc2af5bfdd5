"""Lines, lists and tables that fit a terminal without breaking a name or a number. In a log nothing is folded."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from qconvert.report.wording import printable

GAP = "  "
INDENT = "    "
_LOG_WIDTH = 1 << 30
_SPACE_BEFORE_UNIT = re.compile(r"(?<=\d) (?=(?:[kMGT]?B|dB|s)\b)")
# Stands for such a space while a text is folded. `printable` never leaves this character in a text.
_NO_BREAK = "\0"


@dataclass(frozen=True)
class _Columns:
    """The columns of a table. They are referred to by their numbers."""

    headings: Sequence[str]
    widths: Sequence[int]
    text_columns: int  # so many at the start are aligned left, and the others right
    optional: Sequence[str]  # the headings of those that may be dropped, in that order

    def fitting(self, first: int, room: int) -> tuple[list[int], bool]:
        """Returns the columns from `first` on, less as few optional ones as may be, and whether those fit the room."""
        shown = list(range(first, len(self.headings)))
        for heading in self.optional:
            if self._width(shown) <= room:
                break
            shown = [column for column in shown if self.headings[column] != heading]
        return shown, self._width(shown) <= room

    def line(self, row: Sequence[str], shown: Sequence[int]) -> str:
        """Returns these columns of a row, aligned."""
        cells = []
        for column in shown:
            cell = row[column]
            padding = " " * (self.widths[column] - cell_len(cell))
            cells.append(cell + padding if column < self.text_columns else padding + cell)
        return GAP.join(cells).rstrip()

    def _width(self, shown: Sequence[int]) -> int:
        return sum(self.widths[column] for column in shown) + len(GAP) * (len(shown) - 1)


@dataclass(frozen=True)
class Screen:
    """A terminal or a log. All goes out as plain text, never as rich's markup, and no line ends in a space."""

    console: Console
    width: int

    def say(self, words: str = "", label: str = "", style: str = "", indent: str = "") -> None:
        """Prints a paragraph. `label` starts its first line, in a style of rich's, and `indent` starts the others."""
        label = printable(label)
        protected = _SPACE_BEFORE_UNIT.sub(_NO_BREAK, printable(words))
        lines = textwrap.wrap(
            protected,
            self.width,
            initial_indent=label,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        paragraph = "\n".join(lines).replace(_NO_BREAK, " ")
        text = Text(paragraph or label.rstrip())
        text.stylize(style, 0, len(label.rstrip()))
        self.console.print(text)

    def facts(self, facts: Iterable[tuple[str, str]]) -> None:
        """Prints labels in one column, and their facts in another."""
        facts = list(facts)
        label_width = max((len(label) for label, _ in facts), default=0) + len(GAP)
        for label, fact in facts:
            self.say(fact, label.ljust(label_width), style="bold", indent=" " * label_width)

    def table(
        self, headings: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int, optional: Sequence[str] = ()
    ) -> None:
        """Prints a table whose first `text_columns` are aligned left.

        The columns whose headings are `optional` are dropped in turn until the rest fit. If that is not enough, each
        row's first cell gets a line of its own. If even then they do not fit, the other cells become a paragraph.
        """
        cells = [list(headings)]
        for row in rows:
            cells.append([printable(cell) for cell in row])
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        columns = _Columns(headings, widths, text_columns, optional)

        shown, fits_one_line = columns.fitting(first=0, room=self.width)
        fits_two_lines = False
        if not fits_one_line:
            shown, fits_two_lines = columns.fitting(first=1, room=self.width - len(INDENT))

        self.console.print()
        for number, row in enumerate(cells):
            style = "bold" if number == 0 else ""
            if fits_one_line:
                self._print(columns.line(row, shown), style)
            elif fits_two_lines:
                self._print(f"{row[0]}\n{INDENT}{columns.line(row, shown)}", style)
            else:
                self._print(row[0], style)
                other_cells = [row[column] for column in shown if row[column]]
                self.say("; ".join(other_cells), label=INDENT, indent=INDENT)

    def _print(self, text: str, style: str) -> None:
        self.console.print(Text(text.rstrip(), style))


def screen_on(stream: IO[str]) -> Screen:
    """Returns a screen that writes to this stream. A character that its encoding lacks is written as an escape."""
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    console = Console(file=stream, markup=False, emoji=False, highlight=False, soft_wrap=True)
    return Screen(console, console.width if console.is_terminal else _LOG_WIDTH)
