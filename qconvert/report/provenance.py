"""How a record came about: its source, its command, its versions, and the thresholds that it was held to."""

import shlex
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import NamedTuple

from qconvert import defaults
from qconvert.io.json_documents import Json
from qconvert.report.wording import counted, number, percent, scheme_name, size

GATE_HEADINGS = ("gate", "result", "measured", "limit")
GATE_TEXT_COLUMNS = 2  # the rest hold numbers
_DEFAULTS = {"tensor_parallel": defaults.TENSOR_PARALLEL, "method": defaults.METHOD}
_OPTIONS_OF_A_RUN = ("tokens", "sequence_length", "reference")  # a check takes these only if it runs the model

_Spelling = Callable[[float | None], str]


class ThresholdRow(NamedTuple):
    """One row of the table under `GATE_HEADINGS`."""

    gate: str
    result: str  # "within" or "past"
    measured: str
    limit: str


def facts(record: Json) -> Iterator[tuple[str, str]]:
    """Yields a label and a line for the checkpoint, its source, the command and the versions of the libraries."""
    for label in ("checkpoint", "source"):
        if identity := record.get(label):
            name = identity["name"]
            if identity["revision"]:
                name += f" at {identity['revision']}"
            yield label, f"{name}, {size(identity['bytes'])} in {counted(identity['files'], 'file')}"
    yield "command", command(record)
    yield "versions", ", ".join(f"{name} {version}" for name, version in record["versions"].items())


def command(record: Json) -> str:
    """Returns the command that gives this result again, with no more of a local path than its last name."""
    options = dict(record.get("options", {}))
    options |= options.pop("as_given", {})
    if record.get("run", {}).get("output"):
        arguments, options = _conversion_arguments(record, options)
    else:
        arguments, options = _check_arguments(record, options)
    if options.get("reference"):
        options["reference"] = PurePath(options["reference"]).name
    words = ["qconvert", record["command"], *arguments]
    for name, value in options.items():
        words += _flag(name, value)
    return shlex.join(words)


def _conversion_arguments(record: Json, options: Json) -> tuple[list[str], Json]:
    """Returns a conversion's positional arguments, and its options with those that the record keeps elsewhere."""
    source = record["source"]
    run = record["run"]
    options = {"revision": source["revision"], **options}
    options["output"] = PurePath(run["output"]).name
    options["dry_run"] = run["dry_run"]
    return [source["name"]], options


def _check_arguments(record: Json, options: Json) -> tuple[list[str], Json]:
    """Returns the checkpoints that a command read, and its options with those that the record keeps elsewhere."""
    source = record.get("source") or {}
    checkpoint = record.get("checkpoint") or {"name": "CHECKPOINT", "revision": None}
    variants = record["summary"].get("variants", ())
    implied = {
        "revision": checkpoint["revision"],
        "against": source.get("name"),
        "against_revision": source.get("revision"),
        "logits": "logits" in record["summary"] or any("logits" in variant for variant in variants),
    }
    names = [variant["name"] for variant in variants] if variants else [checkpoint["name"]]
    options = implied | options
    if not options["logits"] and options.get("max_kl") is None:
        options = {name: value for name, value in options.items() if name not in _OPTIONS_OF_A_RUN}
    return names, options


def _flag(name: str, value: object) -> list[str]:
    """Spells an option as words of a command line. One that is unset or has its default value gives none."""
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is False or value == _DEFAULTS.get(name):
        return []
    if value is True:
        return [flag]
    if isinstance(value, dict):
        value = [f"{pattern}={scheme}" for pattern, scheme in value.items()]
    if not isinstance(value, list):
        return [flag, str(value)]
    words = []
    for item in value:
        words += [flag, str(item)]
    return words


def threshold_rows(record: Json) -> Iterator[ThresholdRow]:
    """Yields a row for each gate whose limit is a number. The findings tell of all the others."""
    summary = record["summary"]
    options = record.get("options", {})
    for limits in summary.get("limits", ()):
        scheme = scheme_name(limits["scheme"])
        yield _at_most(f"The worst tensor's error, {scheme}", limits["relative_error"], limits["max_error"], percent)
        if limits["max_block_error"] is not None:
            yield _at_most(f"The worst value, in steps, {scheme}", limits["block_error"], limits["max_block_error"])
    if options.get("min_quantized") is not None:
        yield _at_least("Parameters quantized", summary.get("quantized_share"), options["min_quantized"], percent)
    if options.get("max_size") is not None:
        yield _at_most("Size", summary.get("bytes"), options["max_size"], size)
    if options.get("max_kl") is not None:
        yield _at_most("KL divergence", summary.get("logits", {}).get("kl"), options["max_kl"])
    trial = summary.get("engine")
    if trial and trial["max_output_error"] is not None:
        yield _at_most(f"Output error in {trial['name']}", trial["output_error"], trial["max_output_error"])


def _at_most(gate: str, value: float | None, limit: float, spell: _Spelling = number) -> ThresholdRow:
    result = "within" if value is not None and value <= limit else "past"
    return ThresholdRow(gate, result, spell(value), f"at most {spell(limit)}")


def _at_least(gate: str, value: float | None, limit: float, spell: _Spelling) -> ThresholdRow:
    result = "within" if value is not None and value >= limit else "past"
    return ThresholdRow(gate, result, spell(value), f"at least {spell(limit)}")
