"""The spelling of figures, findings and table rows, which the terminal and every report share."""

import heapq
from collections.abc import Iterator, Sequence
from operator import itemgetter

from qconvert.io.json_documents import Json

UNRESOLVED = "unresolved"  # the scheme of a tensor, or the layout, that cannot be told
NO_VALUE = "–"
FINDING_HEADINGS = ("severity", "code", "subject", "problem", "effect", "fix")
STATISTIC_HEADINGS = ("tensor", "scheme", "error", "SNR dB", "cosine", "max abs", "steps", "clipped", "flushed")
STATISTIC_TEXT_COLUMNS = 2  # the rest hold numbers
WORST_TENSORS = 10  # in a report's table of them
_FINDING_KEYS = ("severity", "code", "subject", "problem", "effect", "mend")
_UNITS = ((10**12, "TB"), (10**9, "GB"), (10**6, "MB"), (10**3, "kB"))
# From these on, three digits would round to 1000, which Python spells with an exponent.
_ROUNDS_TO_ONE = 0.9995
_MOST_BYTES_IN_THREE_DIGITS = 9.995e14
_MOST_SHARE_IN_THREE_DIGITS = 9

Fact = tuple[str, str]  # a label, and the line that follows it


def printable(text: str) -> str:
    """Spells out control and direction characters, so that a name from a checkpoint can do nothing but be read."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def size(count: float | None) -> str:
    """Spells a number of bytes to three digits in decimal units, such as `1.23 GB`."""
    if count is None:
        return NO_VALUE
    if count >= _MOST_BYTES_IN_THREE_DIGITS:
        return f"{count / 1e12:,.0f} TB"
    for unit_bytes, unit in _UNITS:
        if count >= _ROUNDS_TO_ONE * unit_bytes:
            return f"{count / unit_bytes:.3g} {unit}"
    return f"{count} B"


def number(value: float | None, form: str = ".3g") -> str:
    """Spells a number by a format specification, or a dash for None."""
    return NO_VALUE if value is None else format(value, form)


def percent(value: float | None) -> str:
    """Spells a share, where 1 is the whole, as a percentage."""
    if value is None:
        return NO_VALUE
    if value < _MOST_SHARE_IN_THREE_DIGITS:
        return f"{100 * value:.3g}%"
    return f"{100 * value:,.0f}%"


def shape(sizes: Sequence[int]) -> str:
    """Spells a tensor's shape, such as `4096×128`."""
    return "×".join(map(str, sizes)) or "scalar"


def scheme_name(name: str) -> str:
    """Returns a record's name for a scheme as users are shown it."""
    return "unquantized" if name == "dense" else name


def counted(count: int, noun: str) -> str:
    """Spells a count with a noun whose plural ends in s, such as `1 file` or `1,024 files`."""
    plural = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural}"


def listed(items: Sequence[str]) -> str:
    """Spells a list as a sentence does, such as `a, b and c`."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def finding(entry: Json) -> str:
    """Spells a record's finding as its subject and three sentences."""
    # A baseline's `error` is a figure, which would read as a second severity.
    subject = "all weights" if entry["subject"] == "error" else entry["subject"]
    return f"{subject}: {entry['problem']}. {entry['effect']}. {entry['mend']}."


def checks(record: Json) -> Iterator[tuple[str, str]]:
    """Yields a label and a line for what was checked, for what was not, and for what the user has accepted."""
    ran = []
    skipped_by_reason: dict[str, list[str]] = {}
    for check in record.get("checks", ()):
        if not check["ran"]:
            skipped_by_reason.setdefault(check["note"], []).append(check["name"])
        elif check["note"]:
            ran.append(f"{check['name']} ({check['note']})")
        else:
            ran.append(check["name"])
    if ran:
        yield "checked", ", ".join(ran)
    if skipped_by_reason:
        yield "not checked", "; ".join(f"{', '.join(names)} ({reason})" for reason, names in skipped_by_reason.items())
    if waivers := record.get("waivers"):
        yield "waived", ", ".join(f"{entry['waiver']} ({counted(entry['findings'], 'finding')})" for entry in waivers)


def why_unread(record: Json) -> str | None:
    """Returns why the tensors' values were not read, or None if they were."""
    for check in record.get("checks", ()):
        if check["name"] == "values" and not check["ran"]:
            return str(check["note"])
    return None


def engine_result(trial: Json) -> str:
    """Spells the outcome of running an engine, from a summary's `engine`."""
    outcome = "passed" if trial["passed"] else "failed"
    words = f"ran with version {trial['version']} on {trial['device']}, and {outcome}"
    if trial["model"] and trial["finite"] is None:
        words += f", as {trial['model']}. With no GPU, only its loader ran, on the tensors' names and shapes"
    elif trial["model"]:
        outputs = "finite" if trial["finite"] else "not finite"
        words += f", as {trial['model']}; outputs {outputs}"
    if trial["output_error"] is not None:
        words += f", {number(trial['output_error'])} from the source's (limit {trial['max_output_error']:g})"
    return words


def worst(record: Json, count: int = WORST_TENSORS) -> list[Json]:
    """Returns the rows of the tensors with the largest relative error, the worst first.

    A norm that another tool rescaled differs from the source's on purpose, and does not count. In a record that
    passed, it is known by an error above the summary's largest.
    """
    error_of = itemgetter("relative_error")
    rows: Iterator[Json] = filter(error_of, record["tensors"])
    largest = record["summary"].get("max_relative_error")
    if largest and record["passed"]:
        rows = (row for row in rows if error_of(row) <= largest)
    return heapq.nlargest(count, rows, key=error_of)


def finding_row(entry: Json) -> list[str]:
    """Returns a finding's cells, under `FINDING_HEADINGS`."""
    return [entry[key] for key in _FINDING_KEYS]


def statistics_row(row: Json) -> list[str]:
    """Returns a tensor's cells, under `STATISTIC_HEADINGS`."""
    return [
        row["name"],
        scheme_name(row["scheme"]),
        percent(row["relative_error"]),
        number(row["snr_db"], ".1f"),
        number(row["cosine"], ".5f"),
        number(row["max_abs_error"]),
        number(row["block_error"], ".2f"),
        percent(row["clipped_share"]),
        percent(row["flushed_share"]),
    ]
