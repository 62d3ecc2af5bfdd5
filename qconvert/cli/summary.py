"""A record, shown in the terminal. All of it goes out as plain text, never as rich's markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from qconvert.cli.folding import fold
from qconvert.report import text, variants
from qconvert.report.text import printable
from qconvert.storage.documents import Json

MOST_ROWS = 300
MOST_FINDINGS = 3  # of each kind
WORST_SHOWN = 5


def _console(stream: IO[str]) -> Console:
    if hasattr(stream, "reconfigure"):
        stream.reconfigure(errors="backslashreplace")
    # In a log, a line is better long than folded.
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=None if stream.isatty() else 400)


def _table(console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> None:
    """The first `words` columns hold text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="left" if number < words else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console.print()
    console.print(table)


def _facts(console: Console, facts: Iterable[tuple[str, str]]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, fact in facts:
        grid.add_row(label, Text(printable(fact)))
    console.print(grid)


def show_findings(record: Json, errors_only: bool) -> None:
    kinds: dict[tuple[str, str], list[Json]] = {}
    for finding in record.get("findings", ()):
        if finding["severity"] == "error" or not errors_only:
            kinds.setdefault((finding["severity"], finding["code"]), []).append(finding)
    console = _console(sys.stderr)
    for (severity, code), findings in kinds.items():
        label = (f"{severity}: ", "bold red" if severity == "error" else "yellow")
        for finding in findings[:MOST_FINDINGS]:
            console.print(Text.assemble(label, printable(f"{text.finding(finding)} [{code}]")), soft_wrap=True)
        if (more := len(findings) - MOST_FINDINGS) > 0:
            console.print(Text.assemble(label, f"{more:,} more of the kind {code}; --report lists them all."))


def show(record: Json) -> None:
    console = _console(sys.stdout)
    if record["command"] == "devices":
        _devices(console, record["devices"])
    elif record["command"] == "calibrate":
        summary, output = record["summary"], printable(record["run"]["output"])
        console.print(f"Recorded {summary['modules']:,} layers over {summary['tokens']:,} tokens in {output}")
    elif record["command"] == "inspect":
        _facts(console, text.facts(record))
        _contents(console, record["tensors"])
    else:
        _result(console, record)
    for note in record.get("notes", ()):
        console.print(Text.assemble(("note: ", "cyan"), printable(note)), soft_wrap=True)


def _result(console: Console, record: Json) -> None:
    if record["run"].get("dry_run"):
        folded = _folded(console, record["tensors"])
        rows = ([name, row["scheme"], row["reason"], *_amounts(group)] for name, row, group in folded)
        _table(console, ("tensor", "scheme", "reason", "shape", "count", "size"), rows, 3)
        console.print()
    verdict, detail = text.headline(record)
    style = "bold green" if record["passed"] else "bold red"
    console.print(Text.assemble((verdict, style), "  ", printable(detail)), soft_wrap=True)
    _facts(console, [*text.facts(record), *text.checks(record)])
    if record["command"] == "compare":
        _table(console, *variants.table(record), variants.WORDS)
        return
    if worst := text.worst(record, WORST_SHOWN):
        _table(console, ("worst tensors", *text.STATISTIC_HEADINGS[1:]), map(text.statistics_row, worst), 2)
    console.print()
    _facts(console, text.loads(record))


def _folded(console: Console, rows: Sequence[Json]) -> list[tuple[str, Json, list[Json]]]:
    folded = fold(rows)
    if len(folded) > MOST_ROWS:
        console.print(f"The first {MOST_ROWS} of {len(folded):,} rows follow; --json lists every tensor.")
    return folded[:MOST_ROWS]


def _amounts(group: Sequence[Json]) -> list[str]:
    """A folded row's shape, count and size."""
    return [text.shape(group[0]["shape"]), f"{len(group):,}", text.size(sum(row["bytes"] for row in group))]


def _values(group: Sequence[Json]) -> list[str]:
    """A folded row's minimum, maximum, zeros and non-finite values."""
    lows, highs, *counts = (
        [row[key] for row in group if row[key] is not None] for key in ("min", "max", "zeros", "non_finite")
    )
    ends = min(lows, default=None), max(highs, default=None)
    return [*map(text.number, ends), *(f"{sum(each):,}" if each else "–" for each in counts)]


def _contents(console: Console, tensors: Sequence[Json]) -> None:
    stats, rows = any("zeros" in row for row in tensors), []
    for name, row, group in _folded(console, tensors):
        dtypes = " + ".join(dict.fromkeys((row["dtype"], *(part["dtype"] for part in row["parts"].values()))))
        bits = f"{row['bits_per_weight']:.2f}"
        rows.append([name, row["scheme"], dtypes, *_amounts(group), bits, *(_values(group) if stats else ())])
    headings = ("tensor", "scheme", "dtypes", "shape", "count", "size", "bits/weight")
    _table(console, headings + (("min", "max", "zeros", "non-finite") if stats else ()), rows, 3)


def _devices(console: Console, devices: Sequence[Json]) -> None:
    rows = (
        [
            each["device"],
            each["name"],
            each["compute_capability"] or "–",
            text.size(each["memory_bytes"]),
            ", ".join(each["advertised"]) or "–",
            ", ".join(each["confirmed"]) or "–",
            each["note"] or "",
        ]
        for each in devices
    )
    _table(console, ("device", "name", "capability", "memory", "advertised", "confirmed", "note"), rows, 7)
