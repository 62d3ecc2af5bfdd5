"""What a record proves, in words: its first line, and a line for each engine that matters."""

import re
from collections.abc import Iterator, Sequence

from qconvert.io.json_documents import Json
from qconvert.report.wording import counted, engine_result

NO_ENGINE = ", but no engine is known to load it"
_VERSION = re.compile(r"\d+\.\d+")
_IT_LOADS = re.compile("^It (?:is not quantized, so it )?loads")


def headline(record: Json) -> tuple[str, str]:
    """Returns the verdict, such as "Verified" or "Failed", and the words that say what it rests on."""
    if refusal := record.get("error"):
        return "Stopped", refusal["message"].removeprefix("error: ")
    run = record.get("run", {})
    if not record["passed"]:
        error_count = sum(finding["severity"] == "error" for finding in record["findings"])
        detail = counted(error_count, "error")
        if "output" in run:
            detail += "; nothing was written"
        return "Failed", detail
    if record["command"] == "compare":
        variants = record["summary"]["variants"]
        detail = f"{counted(len(variants), 'variant')}, each checked against the source"
        if unmeasured_roundings(variants):
            detail += " by its weights; accuracy was not measured"
        return "Passed", detail
    doubt = "" if any(entry["loads"] for entry in record["loads"]) else NO_ENGINE
    if run.get("dry_run"):
        return f"Dry run{doubt}", f"would write {run['output']}"
    if "output" in run:
        return f"Verified{doubt}", f"{run['output']} {_what_was_proven(record)}"
    return f"Passed{doubt}", f"{record['checkpoint']['name']} {_what_was_proven(record)}"


def _what_was_proven(record: Json) -> str:
    """Returns the words that follow the name of a checkpoint that has passed."""
    words = "matches its source within the limits" if record["source"] else "is consistent"
    is_unmeasured = record["source"] and unmeasured_roundings([record["summary"]])
    if is_unmeasured:
        words += " on its weights"
    if any(check["name"] == "engine" and check["ran"] for check in record.get("checks", ())):
        trial = record["summary"]["engine"]
        words += f" and {'loaded' if trial['finite'] is None else 'ran'} in {_title(trial['name'])}"
    if not record["source"]:
        words += "; it was not compared with a source"
    if is_unmeasured:
        words += "; its accuracy was not measured"
    if waived := sum(waiver["findings"] for waiver in record.get("waivers", ())):
        words += f"; {counted(waived, 'finding')} waived"
    return words


def run_time_roundings(summary: Json) -> list[str]:
    """Returns what an engine rounds as it runs the checkpoint, of "activations" and "kv_cache"."""
    rounded = []
    if any(not precision.endswith("A16") for precision in summary.get("precisions", ())):
        rounded.append("activations")
    if summary.get("kv_cache"):
        rounded.append("kv_cache")
    return rounded


def unmeasured_roundings(summaries: Sequence[Json]) -> list[str]:
    """Returns what an engine rounds as it runs any of these checkpoints whose predictions were not compared."""
    rounded = set()
    for summary in summaries:
        if not summary.get("logits"):
            rounded.update(run_time_roundings(summary))
    return sorted(rounded)


def is_diffusion_model(loads: list[Json]) -> bool:
    """Whether a record's list of verdicts shows a diffusion model, which no engine for language models runs."""
    reasons = {entry["engine"]: entry["reason"] for entry in loads}
    return "diffusers" in reasons and "diffusion models" in reasons["vllm"]


def _title(engine: str) -> str:
    """Returns an engine's name in a sentence. A stored record may have one that this release does not know."""
    from qconvert.engines import ENGINES  # `inspect` has to start quickly

    return ENGINES[engine].title if engine in ENGINES else engine


def is_qualified(verdict: str) -> bool:
    """Whether a verdict from `headline` passes the checkpoint, but knows of no engine that loads it."""
    return verdict.endswith(NO_ENGINE)


def relevant(loads: list[Json], layout: str, targets: list[str]) -> list[Json]:
    """Picks the engines worth showing: those that load the checkpoint, were asked for, or are what its layout is for.

    `loads` is a record's list of verdicts, which has the other engines all the same.
    """
    is_pipeline = is_diffusion_model(loads)
    if layout in ("mlx", "comfyui"):
        expected = [layout]
    elif is_pipeline:
        expected = ["diffusers"]
    else:
        expected = ["vllm", "sglang", "transformers"]
    shown = [entry for entry in loads if entry["loads"] or entry["engine"] in expected + targets]
    if is_pipeline:
        return [entry for entry in shown if entry["engine"] != "transformers"]
    return shown


def loads(record: Json) -> Iterator[tuple[str, str]]:
    """Yields a label and a line for each relevant engine: the result of its run if it ran, or else a prediction."""
    summary = record["summary"]
    options = record.get("options", {})
    asked_for = [*options.get("target", ()), options.get("run")]
    trial = summary.get("engine")
    for entry in relevant(record["loads"], summary.get("layout", ""), asked_for):
        if trial and trial["name"] == entry["engine"]:
            yield _title(entry["engine"]), engine_result(trial)
        else:
            yield _title_with_version(entry), _prediction(entry)


def _title_with_version(entry: Json) -> str:
    """Returns an engine's title, with the version that a prediction's evidence names."""
    title = _title(entry["engine"])
    version = _VERSION.search(entry["evidence"])
    if version is None or entry["engine"] == "comfyui":
        return title
    return f"{title} {version[0]}"


def _prediction(entry: Json) -> str:
    """Words a verdict with "should" or "will", since the engine has not run on this checkpoint."""
    if entry["loads"]:
        words = _IT_LOADS.sub("should load", entry["reason"])
    elif entry["loads"] is None:
        words = f"unknown. {entry['reason']}"
    else:
        words = f"will not load. {entry['reason']}"
    if entry["evidence"].startswith("read"):
        words += " That is from reading its source."
    return words
