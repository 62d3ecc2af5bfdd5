"""The model card of an output: the source's, with its base model named and a section on what was done."""

import re
import shlex
from typing import Any

from qconvert.errors import InputError
from qconvert.report import text, verdicts
from qconvert.report.markdown import plain
from qconvert.storage.documents import Json

START, END = "<!-- qconvert: start -->", "<!-- qconvert: end -->"
_SECTION = re.compile(f"{START}.*?{END}\n?", re.DOTALL)


def parse_card(content: bytes, label: str) -> Any:
    from huggingface_hub import ModelCard

    try:
        written = content.decode("utf-8-sig").replace("\r\n", "\n")
        return ModelCard(written if written.lstrip().startswith("---") else f"---\n{{}}\n---\n{written}")
    except Exception as error:  # from the decoder, the YAML parser or the library's own checks
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(
            f"{label} is not a valid model card ({cause}). Correct it, or leave it out with --exclude."
        ) from None


def updated_card(content: bytes, base: str, record: Json, repository: str | None, class_name: str) -> bytes:
    """An earlier section of ours is replaced, and all else stays. `repository` is where it will be, if known."""
    card = parse_card(content, "The card")
    is_quantized, is_merged = bool(record["summary"]["schemes"]), bool(record["options"].get("adapter"))
    card.data.base_model = base
    card.data["base_model_relation"] = "finetune" if is_merged and record["command"] == "convert" else "quantized"
    made = "quantized" if is_quantized and record["command"] == "quantize" else "converted"
    merged = f", with the adapter {plain(record['options']['adapter'])} merged" if is_merged else ""
    lines = [START, f"## How this model was {made}", ""]
    link, version = f"[{plain(base)}](https://huggingface.co/{base})", record["versions"]["qconvert"]
    lines += [f"It is {link}{merged}, {made} by qconvert {version}."]
    lines += ["The figures compare it with its source, and `qconvert-report.json` has them for every tensor.", ""]
    lines += [f"- **{label}**: {plain(fact)}" for label, fact in (*text.facts(record), *verdicts.loads(record))]
    kept = _SECTION.sub("", card.text).strip("\n")
    lines += _serving(record, repository or "MODEL", class_name)
    card.text = "\n".join([*([kept, ""] if kept else ()), *lines, END, ""])
    return str(card.content).encode()


def _serving(record: Json, model: str, class_name: str) -> list[str]:
    """Only with engines that are known to load it."""
    engines, lines = {each["engine"] for each in record["loads"] if each["loads"]}, []
    if "vllm" in engines:
        cache = " --kv-cache-dtype fp8" * bool(record["options"].get("kv_cache"))
        lines += ["", "```sh", f"vllm serve {shlex.quote(model)}{cache}", "```"]
    if "transformers" in engines and class_name.isidentifier():
        loading = f'model = {class_name}.from_pretrained("{model}")'
        lines += ["", "```python", f"from transformers import {class_name}", "", loading, "```"]
    if "mlx" in engines and record["summary"]["layout"] == "mlx":
        lines += ["", "```sh", f"mlx_lm.chat --model {shlex.quote(model)}", "```"]
    said = "; MODEL stands for this repository or its folder" * (model == "MODEL")
    return ["", "### Serving it", "", f"Use an engine that loads it{said}.", *lines] if lines else []
