"""How a record came about: its source, its command, its versions, and the gates that it was held to."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath

from qconvert import defaults
from qconvert.io.json_documents import Json
from qconvert.report import wording

GATE_HEADINGS = ("gate", "result", "measured", "limit")
_DEFAULTS = {"tensor_parallel": defaults.TENSOR_PARALLEL, "method": defaults.METHOD}


def facts(record: Json) -> Iterator[tuple[str, str]]:
    for label in ("checkpoint", "source"):
        if each := record.get(label):
            revision = f" at {each['revision']}" if each["revision"] else ""
            yield (
                label,
                f"{each['name']}{revision}, {wording.size(each['bytes'])} in {wording.counted(each['files'], 'file')}",
            )
    yield "command", command(record)
    yield "versions", ", ".join(f"{name} {version}" for name, version in record["versions"].items())


def command(record: Json) -> str:
    """The command that gives this result again, with no more of a local path than its last name."""
    options = dict(record.get("options", {}))
    options |= options.pop("as_given", {})
    run = record.get("run", {})
    source = record.get("source") or {}
    if run.get("output"):
        arguments = [source["name"]]
        options = {"revision": source["revision"], **options, "output": PurePath(run["output"]).name}
        options["dry_run"] = run["dry_run"]
    else:
        checkpoint = record.get("checkpoint") or {"name": "CHECKPOINT", "revision": None}
        variants = record["summary"].get("variants", ())
        arguments = [each["name"] for each in variants or [checkpoint]]
        implied = {
            "revision": checkpoint["revision"],
            "against": source.get("name"),
            "against_revision": source.get("revision"),
            "logits": any("logits" in each for each in (record["summary"], *variants)),
        }
        options = implied | options
    flags = [word for name, value in options.items() for word in _flag(name, value)]
    return shlex.join(["qconvert", record["command"], *arguments, *flags])


def _flag(name: str, value: object) -> list[str]:
    """An option as words of a command line. One that is unset or has its default value gives none."""
    flag = f"--{name.replace('_', '-')}"
    if value is None or value is False or value == _DEFAULTS.get(name):
        return []
    if value is True:
        return [flag]
    if isinstance(value, dict):
        value = [f"{pattern}={scheme}" for pattern, scheme in value.items()]
    values = value if isinstance(value, list) else [value]
    return [word for each in values for word in (flag, str(each))]


def threshold_rows(record: Json) -> Iterator[tuple[str, str, str, str]]:
    """Those with a number for a limit. The findings have all the rest."""
    summary, options = record["summary"], record.get("options", {})

    def row(gate: str, value: float | None, limit: float, form: str, least: bool = False) -> tuple[str, str, str, str]:
        shown = {"share": wording.percent, "size": wording.size}.get(form, wording.number)
        passed = value is not None and (value >= limit if least else value <= limit)
        return (
            gate,
            "within" if passed else "past",
            shown(value),
            f"{'at least' if least else 'at most'} {shown(limit)}",
        )

    for each in summary.get("limits", ()):
        scheme = wording.scheme_name(each["scheme"])
        yield row(f"The worst tensor's error, {scheme}", each["relative_error"], each["max_error"], "share")
        if each["max_block_error"] is not None:
            yield row(f"The worst value, in steps, {scheme}", each["block_error"], each["max_block_error"], "")
    if options.get("min_quantized") is not None:
        yield row("Parameters quantized", summary.get("quantized_share"), options["min_quantized"], "share", True)
    if options.get("max_size") is not None:
        yield row("Size", summary.get("bytes"), options["max_size"], "size")
    if options.get("max_kl") is not None:
        yield row("KL divergence", summary.get("logits", {}).get("kl"), options["max_kl"], "")
    if (engine := summary.get("engine")) and engine["max_output_error"] is not None:
        yield row(f"Output error in {engine['name']}", engine["output_error"], engine["max_output_error"], "")
