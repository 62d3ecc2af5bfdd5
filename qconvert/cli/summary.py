"""A record, shown in the terminal or in a log."""

import sys
from collections import defaultdict
from collections.abc import Sequence

from qconvert.cli.folding import FoldedRow, fold
from qconvert.cli.screen import Screen, screen_on
from qconvert.io.json_documents import Json
from qconvert.report import variants, verdicts, wording
from qconvert.report.summary_facts import summary_facts

MAX_ROWS = 300
MAX_FINDINGS_OF_A_KIND = 3
WORST_TENSORS_SHOWN = 5
_NOTHING = "–"


def show_findings(record: Json, errors_only: bool) -> None:
    """Prints the first few findings of each severity and code on stderr, and says how many more there are."""
    by_kind: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for finding in record.get("findings", ()):
        if finding["severity"] == "error" or not errors_only:
            by_kind[finding["severity"], finding["code"]].append(finding)

    screen = screen_on(sys.stderr)
    for (severity, code), findings in by_kind.items():
        lines = [f"{wording.finding(finding)} [{code}]" for finding in findings[:MAX_FINDINGS_OF_A_KIND]]
        not_shown = len(findings) - len(lines)
        if not_shown:
            lines.append(f"{not_shown:,} more of the kind {code}; --json lists them all.")
        style = "bold red" if severity == "error" else "yellow"
        for line in lines:
            screen.say(line, label=f"{severity}: ", style=style, indent="  ")


def show(record: Json) -> None:
    """Prints any command's result on stdout, and then its notes."""
    screen = screen_on(sys.stdout)
    command = record["command"]
    if command == "devices":
        _show_devices(screen, record["devices"])
    elif command == "calibrate":
        summary = record["summary"]
        output = record["run"]["output"]
        screen.say(f"Recorded {summary['modules']:,} layers over {summary['tokens']:,} tokens in {output}")
    elif command == "inspect":
        screen.facts(summary_facts(record))
        _show_contents(screen, record["tensors"])
    else:
        _show_verdict(screen, record)
        _show_details(screen, record)

    notes = record.get("notes", ())
    if notes:
        screen.say()
    for note in notes:
        screen.say(note, label="note: ", style="cyan", indent="  ")


def _show_verdict(screen: Screen, record: Json) -> None:
    """Prints whether a checkpoint passed, its facts and checks, and the engines that load it."""
    verdict, detail = verdicts.headline(record)
    if verdicts.is_qualified(verdict):
        style = "bold yellow"
    elif record["passed"]:
        style = "bold green"
    else:
        style = "bold red"
    screen.say(detail, label=f"{verdict}: ", style=style, indent="  ")

    facts_and_checks = [*summary_facts(record), *wording.checks(record)]
    engines = list(verdicts.loads(record))
    for facts in (facts_and_checks, engines):
        if facts:
            screen.say()
            screen.facts(facts)


def _show_details(screen: Screen, record: Json) -> None:
    """Prints the table under a verdict: the variants of a comparison, a dry run's decisions, or the worst tensors."""
    if record["command"] == "compare":
        headings, rows = variants.table(record)
        screen.table(headings, rows, text_columns=variants.TEXT_COLUMNS, optional=("bits",))
    elif record["run"].get("dry_run"):
        _show_decisions(screen, record["tensors"])
    else:
        _show_worst_tensors(screen, record)


def _show_decisions(screen: Screen, tensors: Sequence[Json]) -> None:
    rows = []
    for name, example, group in _folded(screen, tensors):
        rows.append([name, wording.scheme_name(example["scheme"]), example["reason"], *_shape_count_size(group)])
    headings = ("tensor", "scheme", "reason", "shape", "count", "size")
    screen.table(headings, rows, text_columns=3, optional=("count", "shape"))


def _show_worst_tensors(screen: Screen, record: Json) -> None:
    worst = wording.worst(record, WORST_TENSORS_SHOWN)
    if not worst:
        return
    headings = ("worst tensors", *wording.STATISTIC_HEADINGS[1:])
    optional = ("flushed", "clipped", "max abs", "cosine", "SNR dB", "steps")
    screen.table(headings, map(wording.statistics_row, worst), text_columns=2, optional=optional)


def _show_contents(screen: Screen, tensors: Sequence[Json]) -> None:
    """Prints the table of `inspect`, which has more columns with `--stats`."""
    has_stats = any("zeros" in tensor for tensor in tensors)
    headings = ["tensor", "scheme", "dtypes", "shape", "count", "size", "bits/weight"]
    optional = ["count", "bits/weight", "dtypes"]
    if has_stats:
        headings += ["min", "max", "zeros", "non-finite"]
        optional += ["shape", "size"]

    rows = []
    for name, example, group in _folded(screen, tensors):
        is_unresolved = example["scheme"] == wording.UNRESOLVED
        bits = _NOTHING if is_unresolved else f"{example['bits_per_weight']:.2f}"
        row = [name, wording.scheme_name(example["scheme"]), _dtypes(example), *_shape_count_size(group), bits]
        if has_stats:
            row += _value_stats(group)
        rows.append(row)
    screen.table(headings, rows, text_columns=3, optional=optional)


def _show_devices(screen: Screen, devices: Sequence[Json]) -> None:
    headings = ("device", "name", "capability", "memory", "advertised", "confirmed", "note")
    rows = []
    for device in devices:
        row = [
            device["device"],
            device["name"],
            device["compute_capability"] or _NOTHING,
            wording.size(device["memory_bytes"]),
            ", ".join(device["advertised"]) or _NOTHING,
            ", ".join(device["confirmed"]) or _NOTHING,
            device["note"] or "",
        ]
        rows.append(row)
    screen.table(headings, rows, text_columns=len(headings), optional=("capability", "advertised"))


def _folded(screen: Screen, tensors: Sequence[Json]) -> list[FoldedRow]:
    """Returns the folded rows that are to be shown, and says so on the screen if that is not all of them."""
    folded = fold(tensors)
    if len(folded) > MAX_ROWS:
        screen.say(f"The first {MAX_ROWS} of {len(folded):,} rows follow; --json lists every tensor.")
    return folded[:MAX_ROWS]


def _dtypes(row: Json) -> str:
    """Returns the distinct dtypes of the tensors that store a weight, as in "F8_E4M3 + F32"."""
    part_dtypes = [part["dtype"] for part in row["parts"].values()]
    return " + ".join(dict.fromkeys([row["dtype"], *part_dtypes]))


def _shape_count_size(group: Sequence[Json]) -> list[str]:
    total_bytes = sum(row["bytes"] for row in group)
    return [wording.shape(group[0]["shape"]), f"{len(group):,}", wording.size(total_bytes)]


def _value_stats(group: Sequence[Json]) -> list[str]:
    """Returns a folded row's minimum, its maximum, and its counts of zeros and of non-finite values."""
    lowest = min(_measured(group, "min"), default=None)
    highest = max(_measured(group, "max"), default=None)
    cells = [wording.number(lowest), wording.number(highest)]
    for key in ("zeros", "non_finite"):
        counts = _measured(group, key)
        cells.append(f"{sum(counts):,}" if counts else _NOTHING)
    return cells


def _measured(group: Sequence[Json], key: str) -> list[float]:
    return [row[key] for row in group if row[key] is not None]
