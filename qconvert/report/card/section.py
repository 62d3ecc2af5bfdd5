"""The section of a model card that says how qconvert made the model, and how to serve it."""

import html
import re
import shlex

from qconvert.io.json_documents import Json
from qconvert.report import verdicts
from qconvert.report.card.claims import keeps_values
from qconvert.report.renderers.escaping import escape_markdown
from qconvert.report.renderers.markdown import bullets
from qconvert.report.summary_facts import summary_facts

START = "<!-- qconvert: start -->"
END = "<!-- qconvert: end -->"
PLACEHOLDER = "MODEL"  # stands for the repository, where that is not known
# If the closing mark was deleted, the section runs to the next heading of its level.
_SECTION = re.compile(rf"{START}(?:.*?{END}\n?|\s*[^\n]*.*?(?=\n##? |\Z))", re.DOTALL)
_BASE = re.compile(r"^It is \[[^\]\n]*\]\(https://huggingface\.co/([^)\s]+)\)", re.MULTILINE)
_ADAPTERS = re.compile(r", with the adapters? (.*?) merged, ")


def without_section(card: str) -> str:
    """Returns a card's text without any section that qconvert wrote."""
    return _SECTION.sub("", card)


def earlier_origin(card: str) -> tuple[str | None, list[str]]:
    """Returns the base model and the merged adapters that a section from an earlier run names."""
    section = "".join(_SECTION.findall(card))
    match = _BASE.search(section)
    base = match[1] if match else None
    adapters = [html.unescape(name) for name in _ADAPTERS.findall(section)]
    return base, adapters


def action_of(record: Json) -> str:
    """Returns what this run did, as a participle such as "quantized"."""
    if record["command"] == "quantize":
        return "quantized" if record["summary"]["schemes"] else "converted"
    if record["command"] == "dequantize":
        return "dequantized"
    return "cast" if record["options"].get("dtype") else "converted"


def how_it_was_made(base: str, adapters: list[str], record: Json, has_other_text: bool) -> list[str]:
    """Returns the lines that name the base and the adapters, and give the record's figures."""
    action = action_of(record)
    origin = f"[{escape_markdown(base)}](https://huggingface.co/{base})"
    if adapters:
        noun = "adapter" if len(adapters) == 1 else "adapters"
        origin += f", with the {noun} {escape_markdown(' and '.join(adapters))} merged"
    reference = _reference(record, is_merged=bool(adapters))
    lines = [
        f"## How this model was {action}",
        "",
        f"It is {origin}, {action} by qconvert {record['versions']['qconvert']}.",
        f"The figures compare it with {reference}, and `qconvert-report.json` has them for every tensor.",
    ]
    if has_other_text and not keeps_values(record):
        lines.append("The rest of this card was written for its source, and no score there was measured on this model.")
    lines.append("")
    lines += bullets(summary_facts(record))
    lines += bullets(verdicts.loads(record))
    return lines


def _reference(record: Json, is_merged: bool) -> str:
    """Names what the record's figures were measured against."""
    if schemes := record["summary"].get("source_schemes"):
        names = escape_markdown(", ".join(schemes))
        return f"the {names} checkpoint that it was made from, not with the unquantized model"
    return "the merged model before rounding" if is_merged else "its source"


def how_to_serve_it(record: Json, repository: str | None, class_name: str) -> list[str]:
    """Returns the lines with an example for each engine that is known to load the model, or none if no engine is."""
    model = repository or PLACEHOLDER
    engines = {entry["engine"] for entry in record["loads"] if entry["loads"]}
    examples = []
    if "vllm" in engines:
        command = f"vllm serve {shlex.quote(model)}"
        if record["summary"].get("kv_cache") == "fp8":
            command += " --kv-cache-dtype fp8"
        examples += ["", "```sh", command, "```"]
    if "sglang" in engines:
        command = f"python -m sglang.launch_server --model-path {shlex.quote(model)}"
        if record["summary"].get("kv_cache") == "fp8":
            command += " --kv-cache-dtype fp8_e4m3"
        examples += ["", "```sh", command, "```"]
    if "transformers" in engines and class_name.isidentifier():
        loading = f'model = {class_name}.from_pretrained("{model}")'
        examples += ["", "```python", f"from transformers import {class_name}", "", loading, "```"]
    if "mlx" in engines and record["summary"]["layout"] == "mlx":
        examples += ["", "```sh", f"mlx_lm.chat --model {shlex.quote(model)}", "```"]
    if not examples:
        return []
    advice = "Use an engine that loads it"
    if model == PLACEHOLDER:
        advice += f"; {PLACEHOLDER} stands for this repository or its folder"
    return ["", "### Serving it", "", f"{advice}.", *examples]
