"""How a record came about: its source, its command, its versions, and the gates that it was held to."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath

from qconvert.report import text
from qconvert.storage.documents import Json

GATE_HEADINGS = ("gate", "result", "measured", "limit")
_DEFAULTS = {"tensor_parallel": 1, "method": "rtn"}


def facts(record: Json) -> Iterator[tuple[str, str]]:
    for label in ("checkpoint", "source"):
        if each := record.get(label):
            revision = f" at {each['revision']}" if each["revision"] else ""
            yield (
                label,
                f"{each['name']}{revision}, {text.size(each['bytes'])} in {text.counted(each['files'], 'file')}",
            )
    yield "command", command(record)
    yield "versions", ", ".join(f"{name} {version}" for name, version in record["versions"].items())


def command(record: Json) -> str:
    """With the options that bear on the result, and with no more of a local path than its last name."""
    source, summary, options = record.get("source") or {}, record["summary"], dict(record.get("options", {}))
    words, output = ["qconvert", record["command"]], record.get("run", {}).get("output")
    if output:
        words.append(source["name"])
        options = {"revision": source["revision"], **options, "output": PurePath(output).name}
    else:
        checkpoint = record.get("checkpoint") or {"name": "CHECKPOINT", "revision": None}
        variants = summary.get("variants", [checkpoint])
        words += [PurePath(each["name"]).name if "variants" in summary else each["name"] for each in variants]
        logits = any("logits" in each for each in (summary, *variants))
        theirs = {"against": source.get("name"), "against_revision": source.get("revision"), "logits": logits}
        options = {"revision": checkpoint.get("revision"), **theirs, **options}
    options["calibration"] = options.get("calibration") and "FILE"
    if _is_default_rule(options.get("scale_rule"), summary):
        options["scale_rule"] = None
    options["dry_run"] = record.get("run", {}).get("dry_run")
    for name, value in options.items():
        if isinstance(value, dict):
            value = [f"{pattern}={scheme}" for pattern, scheme in value.items()]
        is_given = value not in (None, False, _DEFAULTS.get(name)) or (value == 0 and name.startswith("max"))
        for each in (value if isinstance(value, list) else [value]) if is_given and value is not None else ():
            words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    return shlex.join(words)


def _is_default_rule(rule: str | None, summary: Json) -> bool:
    """Naming a rule where all values were kept would ask for them to be rounded again."""
    if summary.get("source_schemes") and summary.get("relative_error") == 0:
        return True
    return rule == "max" and all(precision.startswith("W8") for precision in summary.get("precisions", ()))


def gates(record: Json) -> Iterator[tuple[str, str, str, str]]:
    """Those with a number for a limit. The findings have all the rest."""
    summary, options = record["summary"], record.get("options", {})

    def row(gate: str, value: float | None, limit: float, form: str, least: bool = False) -> tuple[str, str, str, str]:
        shown = {"share": text.percent, "size": text.size}.get(form, text.number)
        passed = value is not None and (value >= limit if least else value <= limit)
        return (
            gate,
            "within" if passed else "past",
            shown(value),
            f"{'at least' if least else 'at most'} {shown(limit)}",
        )

    for each in summary.get("limits", ()):
        scheme = text.scheme_name(each["scheme"])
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
