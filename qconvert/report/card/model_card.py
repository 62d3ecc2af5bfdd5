"""The model card of an output: the source's, less what is private or no longer true, and a section on what was done."""

import html
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress

from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.local_paths import is_local_path, public_name, public_text, repository_of
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.report import verdicts, wording
from qconvert.report.card.claims import correct_claims
from qconvert.report.card.front_matter import FrontMatter, split_card
from qconvert.report.renderers.markdown import plain

START, END = "<!-- qconvert: start -->", "<!-- qconvert: end -->"
# If the closing mark was deleted, the section runs to the next heading of its level.
_SECTION = re.compile(rf"{START}(?:.*?{END}\n?|\s*[^\n]*.*?(?=\n##? |\Z))", re.DOTALL)
_EARLIER_BASE = re.compile(r"^It is \[[^\]\n]*\]\(https://huggingface\.co/([^)\s]+)\)", re.MULTILINE)
_EARLIER_ADAPTER = re.compile(r", with the adapters? (.*?) merged, ")
_HUB_LINK = re.compile(r"\[([^\]\n]{0,1024})\]\(https://huggingface\.co/((?:/|\.{1,2}/|~/|[A-Z]:)[^)\n]{0,1024})\)")
_HUB_NAMES = ("base_model", "datasets", "new_version")  # entries that the Hub wants as ids


def _parse(content: bytes) -> tuple[FrontMatter, str]:
    """Raises ValueError."""
    return split_card(content.decode("utf-8-sig").replace("\r\n", "\n"))


def check_card(content: bytes, label: str) -> None:
    try:
        _parse(content)
    except ValueError as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise InputError(
            f"{label} is not a valid model card ({cause}). Correct it, or leave it out with --exclude."
        ) from None


def public_card(content: bytes, local_paths: Iterable[str], is_from_hub: bool) -> bytes:
    """The card without local paths: the given ones, and those that trainers write where a Hub id belongs.

    Other paths are taken out only if the card is not from the Hub, where they are its authors' examples.
    """
    card = original = content.decode(errors="surrogateescape")
    paths = {path for path in local_paths if path.count("/") > 1}
    with suppress(ValueError):
        front, body = _parse(content)
        if found := _drop_paths(front):
            card = f"{front}{body}"
            paths |= found
    paths |= {link[2] for link in _HUB_LINK.finditer(card)}
    card = _HUB_LINK.sub(r"\1", card)
    for path in sorted(paths, key=len, reverse=True):
        card = card.replace(path, public_name(path))
    if not is_from_hub:
        card = public_text(card)
    return content if card == original else card.encode(errors="surrogateescape")


def _drop_paths(front: FrontMatter) -> set[str]:
    """Takes local paths out of the entries that name repositories, and returns them."""
    paths = set()
    for key in (*_HUB_NAMES, "tags"):
        kept = []
        for value in front.strings(key):
            name = value.split(":", 2)[-1] if value.startswith("base_model:") else value
            is_relative = key != "tags" and "/" in name and not is_hub_id(name)
            if not (is_local_path(name) or name.startswith("./") or is_relative):
                kept.append(value)
                continue
            paths.add(name)
            if repository := repository_of(name):
                kept.append(value.replace(name, repository))
        front.set(key, kept[0] if key == "base_model" and len(kept) == 1 else kept)
    return paths


def updated_card(content: bytes, base: str | None, record: Json, repository: str | None, class_name: str) -> bytes:
    """`base` is that of --card, and `repository` is where the output will be, if known.

    A section of ours is written if there is a `base`, or if the card has one already, which would be stale.
    """
    try:
        front, body = _parse(content)
    except ValueError:  # only without --card. The Hub reads no claims from such a card
        return _without_section(content)
    before = f"{front}{body}"
    earlier = "".join(_SECTION.findall(body))
    earlier_base = found[1] if (found := _EARLIER_BASE.search(earlier)) else None
    base = base or earlier_base
    body = _SECTION.sub("", body)
    if base:
        adapters: list[str] = []
        if base == earlier_base:  # its merge is still in the weights
            adapters += map(html.unescape, _EARLIER_ADAPTER.findall(earlier))
        adapters += filter(None, [record["options"].get("adapter")])
        _name_base(front, base, record, bool(adapters))
        kept = body.strip("\n")
        section = _section(base, adapters, record, bool(kept))
        section += _serving(record, repository or "MODEL", class_name)
        body = "\n".join([*([kept, ""] if kept else ()), START, *section, END, ""])
    correct_claims(front, record, _keeps_values(record))
    after = f"{front}{body}"
    return content if after == before else after.encode()


def card_of_replaced_weights(content: bytes, record: Json) -> bytes:
    """A repository's card, less our section and its claims on the weights that this output replaces."""
    try:
        front, body = _parse(content)
    except ValueError:
        return _without_section(content)
    before = f"{front}{body}"
    correct_claims(front, record, keeps_values=False)
    after = f"{front}{_SECTION.sub('', body)}"
    return content if after == before else after.encode()


def _without_section(content: bytes) -> bytes:
    return _SECTION.sub("", content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _keeps_values(record: Json) -> bool:
    """Whether the output computes exactly what its source does, as after resharding."""
    options, summary = record["options"], record["summary"]
    if summary["relative_error"] or options.get("adapter") or options.get("kv_cache") or options.get("activations"):
        return False
    return bool(summary["quantized_tensors"]) == bool(summary.get("source_schemes")) and not options.get("scheme")


def _action(record: Json) -> str:
    """What this run did, as a participle."""
    summary, command = record["summary"], record["command"]
    if command == "quantize":
        return "quantized" if summary["schemes"] else "converted"
    if command == "dequantize":
        return "dequantized"
    return "cast" if record["options"].get("dtype") else "converted"


def _name_base(front: FrontMatter, base: str, record: Json, is_merged: bool) -> None:
    """The Hub has no relation for a cast, and a quantized fine-tune is no quantization of the base."""
    front.set("base_model", base)
    front.set("tags", [tag for tag in front.strings("tags") if not tag.startswith("base_model:")])
    if is_merged:
        front.set("base_model_relation", "finetune")
    elif _action(record) == "quantized":
        front.set("base_model_relation", "quantized")
    else:
        front.remove("base_model_relation")


def _section(base: str, adapters: list[str], record: Json, has_other_text: bool) -> list[str]:
    action = _action(record)
    subject = f"[{plain(base)}](https://huggingface.co/{base})"
    if adapters:
        noun = "adapter" if len(adapters) == 1 else "adapters"
        subject += f", with the {noun} {plain(' and '.join(adapters))} merged"
    lines = [f"## How this model was {action}", ""]
    lines.append(f"It is {subject}, {action} by qconvert {record['versions']['qconvert']}.")
    reference = "its source"
    if schemes := record["summary"].get("source_schemes"):
        reference = f"the {plain(', '.join(schemes))} checkpoint that it was made from, not with the unquantized model"
    elif adapters:
        reference = "the merged model before rounding"
    lines.append(f"The figures compare it with {reference}, and `qconvert-report.json` has them for every tensor.")
    if has_other_text and not _keeps_values(record):
        lines.append("The rest of this card was written for its source, and no score there was measured on this model.")
    facts = (*wording.facts(record), *verdicts.loads(record))
    return [*lines, "", *(f"- **{plain(label)}**: {plain(fact)}" for label, fact in facts)]


def _serving(record: Json, model: str, class_name: str) -> list[str]:
    """Only with engines that are known to load it."""
    engines = {each["engine"] for each in record["loads"] if each["loads"]}
    lines = []
    if "vllm" in engines:
        command = f"vllm serve {shlex.quote(model)}"
        if record["summary"].get("kv_cache") == "fp8":
            command += " --kv-cache-dtype fp8"
        lines += ["", "```sh", command, "```"]
    if "transformers" in engines and class_name.isidentifier():
        loading = f'model = {class_name}.from_pretrained("{model}")'
        lines += ["", "```python", f"from transformers import {class_name}", "", loading, "```"]
    if "mlx" in engines and record["summary"]["layout"] == "mlx":
        lines += ["", "```sh", f"mlx_lm.chat --model {shlex.quote(model)}", "```"]
    if not lines:
        return []
    advice = "Use an engine that loads it"
    if model == "MODEL":
        advice += "; MODEL stands for this repository or its folder"
    return ["", "### Serving it", "", f"{advice}.", *lines]
