"""The model card of an output: the source's, less what is private or no longer true, and a section on what was done."""

import re
from collections.abc import Iterable
from contextlib import suppress

from qconvert.checkpoint.hub_ids import is_hub_id
from qconvert.checkpoint.local_paths import is_local_path, public_name, public_text, repository_of
from qconvert.errors import InputError
from qconvert.io.json_documents import Json
from qconvert.report.card import section
from qconvert.report.card.claims import correct_claims, keeps_values
from qconvert.report.card.front_matter import FrontMatter, split_card

# A link to the Hub whose target is really a local path, as trainers write for a model that they loaded from disk.
_LOCAL_HUB_LINK = re.compile(
    r"\[([^\]\n]{0,1024})\]\(https://huggingface\.co/((?:/|\.{1,2}/|~/|[A-Z]:)[^)\n]{0,1024})\)"
)
_HUB_NAMES = ("base_model", "datasets", "new_version")  # entries that the Hub wants as ids
MOST_CAUSE_CHARACTERS = 200  # of the YAML parser's message


def _parse(content: bytes) -> tuple[FrontMatter, str]:
    """Returns a card's front matter and its body. Raises ValueError if it is not UTF-8, or its YAML is invalid."""
    return split_card(content.decode("utf-8-sig").replace("\r\n", "\n"))


def check_card(content: bytes, label: str) -> None:
    """Raises InputError, naming the card by `label`, unless it can be parsed."""
    try:
        _parse(content)
    except ValueError as error:
        cause = " ".join(str(error).split())[:MOST_CAUSE_CHARACTERS].rstrip(".")
        raise InputError(
            f"{label} is not a valid model card ({cause}). Correct it, or leave it out with --exclude."
        ) from None


def public_card(content: bytes, local_paths: Iterable[str], is_from_hub: bool) -> bytes:
    """Returns the card without local paths: the given ones, and those that trainers write where a Hub id belongs.

    Other paths are taken out only if the card is not from the Hub, where they are its authors' examples.
    """
    original = content.decode(errors="surrogateescape")
    card = original
    paths = {path for path in local_paths if path.count("/") > 1}
    with suppress(ValueError):
        front, body = _parse(content)
        if dropped := _drop_paths(front):
            card = f"{front}{body}"
            paths |= dropped
    paths |= {link[2] for link in _LOCAL_HUB_LINK.finditer(card)}
    card = _LOCAL_HUB_LINK.sub(r"\1", card)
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
    """Returns the source's card with its claims corrected, and perhaps with a section on how the output was made.

    The section is written if --card gave a `base`, or if the card has one already, which would be stale. `repository`
    is where the output will be, if known, and `class_name` is the transformers class that loads it.
    """
    try:
        front, body = _parse(content)
    except ValueError:  # only without --card. The Hub reads no claims from such a card
        return _without_section(content)
    before = f"{front}{body}"
    earlier_base, earlier_adapters = section.earlier_origin(body)
    base = base or earlier_base
    body = section.without_section(body)
    if base:
        adapters = earlier_adapters if base == earlier_base else []  # those merges are still in the weights
        if adapter := record["options"].get("adapter"):
            adapters.append(adapter)
        _name_base(front, base, record, is_merged=bool(adapters))
        other_text = body.strip("\n")
        lines = [other_text, ""] if other_text else []
        lines.append(section.START)
        lines += section.how_it_was_made(base, adapters, record, has_other_text=bool(other_text))
        lines += section.how_to_serve_it(record, repository, class_name)
        lines.append(section.END)
        body = "\n".join(lines) + "\n"
    correct_claims(front, record, same_values=keeps_values(record))
    after = f"{front}{body}"
    return content if after == before else after.encode()


def card_of_replaced_weights(content: bytes, record: Json) -> bytes:
    """Returns a repository's card without qconvert's section, or any claim on the weights that this output replaces."""
    try:
        front, body = _parse(content)
    except ValueError:
        return _without_section(content)
    before = f"{front}{body}"
    correct_claims(front, record, same_values=False)
    after = f"{front}{section.without_section(body)}"
    return content if after == before else after.encode()


def _without_section(content: bytes) -> bytes:
    """Removes qconvert's section from a card that cannot be parsed, and leaves every other byte."""
    return section.without_section(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _name_base(front: FrontMatter, base: str, record: Json, is_merged: bool) -> None:
    """Sets the base model and its relation.

    The Hub has no relation for a cast, and a quantized fine-tune is no quantization of the base.
    """
    front.set("base_model", base)
    front.set("tags", [tag for tag in front.strings("tags") if not tag.startswith("base_model:")])
    if is_merged:
        front.set("base_model_relation", "finetune")
    elif section.action_of(record) == "quantized":
        front.set("base_model_relation", "quantized")
    else:
        front.remove("base_model_relation")
