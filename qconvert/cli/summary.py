"""A record, shown in the terminal or in a log."""

import sys
from collections.abc import Sequence

from qconvert.cli.folding import fold
from qconvert.cli.screen import Screen
from qconvert.io.json_documents import Json
from qconvert.report import variants, verdicts, wording

MOST_ROWS = 300
MOST_FINDINGS = 3  # of each kind
WORST_SHOWN = 5


def show_findings(record: Json, errors_only: bool) -> None:
    kinds: dict[tuple[str, str], list[Json]] = {}
    for finding in record.get("findings", ()):
        if finding["severity"] == "error" or not errors_only:
            kinds.setdefault((finding["severity"], finding["code"]), []).append(finding)
    screen = Screen(sys.stderr)
    for (severity, code), findings in kinds.items():
        lines = [f"{wording.finding(finding)} [{code}]" for finding in findings[:MOST_FINDINGS]]
        if (more := len(findings) - MOST_FINDINGS) > 0:
            lines.append(f"{more:,} more of the kind {code}; --json lists them all.")
        for line in lines:
            screen.say(line, f"{severity}: ", "bold red" if severity == "error" else "yellow", "  ")


def show(record: Json) -> None:
    screen = Screen(sys.stdout)
    if record["command"] == "devices":
        _devices(screen, record["devices"])
    elif record["command"] == "calibrate":
        summary, output = record["summary"], record["run"]["output"]
        screen.say(f"Recorded {summary['modules']:,} layers over {summary['tokens']:,} tokens in {output}")
    elif record["command"] == "inspect":
        screen.facts(wording.facts(record))
        _contents(screen, record["tensors"])
    else:
        _result(screen, record)
    if record.get("notes"):
        screen.say()
    for note in record.get("notes", ()):
        screen.say(note, "note: ", "cyan", "  ")


def _result(screen: Screen, record: Json) -> None:
    verdict, detail = verdicts.headline(record)
    style = "bold yellow" if verdicts.is_qualified(verdict) else "bold green" if record["passed"] else "bold red"
    screen.say(detail, f"{verdict}: ", style, "  ")
    for facts in ([*wording.facts(record), *wording.checks(record)], list(verdicts.loads(record))):
        if facts:
            screen.say()
            screen.facts(facts)
    if record["command"] == "compare":
        screen.table(*variants.table(record), variants.WORDS, ("bits",))
    elif record["run"].get("dry_run"):
        folded = _folded(screen, record["tensors"])
        rows = (
            [name, wording.scheme_name(row["scheme"]), row["reason"], *_amounts(each)] for name, row, each in folded
        )
        screen.table(("tensor", "scheme", "reason", "shape", "count", "size"), rows, 3, ("count", "shape"))
    elif worst := wording.worst(record, WORST_SHOWN):
        spare = "flushed", "clipped", "max abs", "cosine", "SNR dB", "steps"
        screen.table(("worst tensors", *wording.STATISTIC_HEADINGS[1:]), map(wording.statistics_row, worst), 2, spare)


def _folded(screen: Screen, rows: Sequence[Json]) -> list[tuple[str, Json, list[Json]]]:
    folded = fold(rows)
    if len(folded) > MOST_ROWS:
        screen.say(f"The first {MOST_ROWS} of {len(folded):,} rows follow; --json lists every tensor.")
    return folded[:MOST_ROWS]


def _amounts(group: Sequence[Json]) -> list[str]:
    """A folded row's shape, count and size."""
    return [wording.shape(group[0]["shape"]), f"{len(group):,}", wording.size(sum(row["bytes"] for row in group))]


def _values(group: Sequence[Json]) -> list[str]:
    """A folded row's minimum, maximum, zeros and non-finite values."""
    lows, highs, *counts = (
        [row[key] for row in group if row[key] is not None] for key in ("min", "max", "zeros", "non_finite")
    )
    ends = min(lows, default=None), max(highs, default=None)
    return [*map(wording.number, ends), *(f"{sum(each):,}" if each else "–" for each in counts)]


def _contents(screen: Screen, tensors: Sequence[Json]) -> None:
    stats, rows = any("zeros" in row for row in tensors), []
    for name, row, group in _folded(screen, tensors):
        dtypes = " + ".join(dict.fromkeys((row["dtype"], *(part["dtype"] for part in row["parts"].values()))))
        bits = "–" if row["scheme"] == wording.UNRESOLVED else f"{row['bits_per_weight']:.2f}"
        rows.append(
            [
                name,
                wording.scheme_name(row["scheme"]),
                dtypes,
                *_amounts(group),
                bits,
                *(_values(group) if stats else ()),
            ]
        )
    spare = "count", "bits/weight", "dtypes", *(("shape", "size") if stats else ())
    headings = ("tensor", "scheme", "dtypes", "shape", "count", "size", "bits/weight")
    screen.table(headings + (("min", "max", "zeros", "non-finite") if stats else ()), rows, 3, spare)


def _devices(screen: Screen, devices: Sequence[Json]) -> None:
    rows = (
        [
            each["device"],
            each["name"],
            each["compute_capability"] or "–",
            wording.size(each["memory_bytes"]),
            ", ".join(each["advertised"]) or "–",
            ", ".join(each["confirmed"]) or "–",
            each["note"] or "",
        ]
        for each in devices
    )
    screen.table(
        ("device", "name", "capability", "memory", "advertised", "confirmed", "note"),
        rows,
        7,
        ("capability", "advertised"),
    )
