"""What a record proves, in words: its first line, and a line for each engine that matters."""

import re
from collections.abc import Iterator

from qconvert.io.json_documents import Json
from qconvert.report.wording import counted, engine_result

NO_ENGINE = ", but no engine is known to load it"


def headline(record: Json) -> tuple[str, str]:
    """The verdict, and what it rests on."""
    if refusal := record.get("error"):
        return "Stopped", refusal["message"].removeprefix("error: ")
    run = record.get("run", {})
    errors = sum(entry["severity"] == "error" for entry in record["findings"])
    if not record["passed"]:
        return "Failed", counted(errors, "error") + "; nothing was written" * ("output" in run)
    if record["command"] == "compare":
        return "Passed", f"{counted(len(record['summary']['variants']), 'variant')}, each checked against the source"
    doubt = NO_ENGINE * (not any(entry["loads"] for entry in record["loads"]))
    if run.get("dry_run"):
        return f"Dry run{doubt}", f"would write {run['output']}"
    ran, summary = {check["name"] for check in record.get("checks", ()) if check["ran"]}, record["summary"]
    proven = ["matches its source within the limits" if record["source"] else "is consistent"]
    proven += [f"ran in {_title(summary['engine']['name'])}"] if "engine" in ran else []
    rest = "; it was not compared with a source" * (not record["source"])
    if waived := sum(each["findings"] for each in record.get("waivers", ())):
        rest += f"; {counted(waived, 'finding')} waived"
    verdict, name = ("Verified", run["output"]) if "output" in run else ("Passed", record["checkpoint"]["name"])
    return verdict + doubt, f"{name} {' and '.join(proven)}{rest}"


def _title(engine: str) -> str:
    """Returns an engine's name in a sentence. A stored record may have one that this release does not know."""
    from qconvert.engines import ENGINES  # `inspect` has to start quickly

    return ENGINES[engine].title if engine in ENGINES else engine


def is_qualified(verdict: str) -> bool:
    return verdict.endswith(NO_ENGINE)


def relevant(loads: list[Json], layout: str, targets: list[str]) -> list[Json]:
    """Those that load it, were asked for, or are what its layout is for. The record has the others all the same."""
    reasons = {entry["engine"]: entry["reason"] for entry in loads}
    is_pipeline = "diffusers" in reasons and "diffusion models" in reasons["vllm"]
    usual = (layout,) if layout in ("mlx", "comfyui") else ("diffusers",) if is_pipeline else ("vllm", "transformers")
    shown = (each for each in loads if each["loads"] or each["engine"] in (*usual, *targets))
    return [each for each in shown if not (is_pipeline and each["engine"] == "transformers")]


def loads(record: Json) -> Iterator[tuple[str, str]]:
    """An engine that ran has its result. Of the others there is only a prediction, which says "should" or "will"."""
    summary, options = record["summary"], record.get("options", {})
    asked = [*options.get("target", ()), options.get("run")]
    for entry in relevant(record["loads"], summary.get("layout", ""), asked):
        title = _title(entry["engine"])
        if (engine := summary.get("engine")) and engine["name"] == entry["engine"]:
            yield title, engine_result(engine)
            continue
        version = re.search(r"\d+\.\d+", entry["evidence"]) if entry["engine"] != "comfyui" else None
        if entry["loads"]:
            words = re.sub("^It (?:is not quantized, so it )?loads", "should load", entry["reason"])
        else:
            words = f"{'unknown' if entry['loads'] is None else 'will not load'}. {entry['reason']}"
        basis = " That is from reading its source." * entry["evidence"].startswith("read")
        yield f"{title} {version[0]}" if version else title, words + basis
