"""What a card's front matter claims of its source, corrected to what is true of the output."""

import re

from qconvert.io.json_documents import Json
from qconvert.report.card.front_matter import FrontMatter

# Tags that name a form of the weights, or the tool that made that form.
_FORM_TAG = re.compile(
    r"\d+(?:\.\d+)?-?bits?|(?:mx|nv)?(?:u?int|fp|nf)[1-8](?:[-_].*)?|w\d+a\d+|(?:bf|fp|b?float)(?:16|32)"
    r"|(?:auto-?)?(?:awq|gptq|round)|gptqmodel|bitsandbytes|bnb|hqq|quanto|torchao|quark|modelopt|model optimizer"
    r"|compressed-tensors|llm-?compressor|exl[23]|quantized|quantization|quant|mlx|mlx-my-repo"
)
# Tags that name a kind of file that no output has.
_OTHER_FILES_TAG = re.compile(r"gguf|ggml|onnx|openvino|coreml|tflite|tf|jax|transformers\.js|peft")
_ABOUT_THE_VALUES = ("model-index", "eval_results", "quantized_by")  # entries that hold only while the values do
_LIBRARIES = ("transformers", "diffusers", "vllm")  # in order of preference


def keeps_values(record: Json) -> bool:
    """Whether the output computes exactly what its source does, as after resharding."""
    options = record["options"]
    summary = record["summary"]
    if summary["relative_error"] or summary.get("transform"):
        return False
    if any(options.get(name) for name in ("adapter", "kv_cache", "activations", "scheme")):
        return False
    return bool(summary["quantized_tensors"]) == bool(summary.get("source_schemes"))


def correct_claims(front: FrontMatter, record: Json, same_values: bool) -> None:
    """Removes the scores, tags and relations that are not true of the output, and corrects its library.

    `same_values` says that the output computes exactly what the card's model does, so that its scores still hold.
    """
    if not same_values:
        for key in _ABOUT_THE_VALUES:
            front.remove(key)
    if not record["summary"]["schemes"] or record["command"] == "dequantize":
        relations = front.strings("base_model_relation")
        front.set("base_model_relation", [relation for relation in relations if relation != "quantized"])
    front.set("tags", [tag for tag in front.strings("tags") if _is_true(tag.lower(), record, same_values)])
    if stated := front.strings("library_name"):
        front.set("library_name", _library(stated[0], record) or [])
    if record["summary"]["layout"] == "mlx" and front.text.strip():
        front.set("library_name", "mlx")


def _is_true(tag: str, record: Json, same_values: bool) -> bool:
    """Whether a tag, in lower case, holds of the output. One that says nothing of the weights' form does."""
    if tag.startswith("base_model:adapter:") or _OTHER_FILES_TAG.fullmatch(tag):
        return False
    if tag == "transformers":
        return _loads_by_engine(record).get(tag) is not False
    if not _FORM_TAG.fullmatch(tag):
        return True
    if record["summary"]["quantized_tensors"]:
        return tag in _quantization_tags(record["summary"])
    if tag == "mlx":
        return _library(tag, record) == tag
    names_a_dtype = tag.endswith(("16", "32")) and not re.match(r"w\d", tag)
    return names_a_dtype and same_values


def _quantization_tags(summary: Json) -> set[str | None]:
    """Returns the tags about the form of weights that are true of a quantized checkpoint."""
    tags = {"quantized", "quantization", "quant", summary["layout"], summary.get("rounding")}
    for scheme in summary["schemes"]:
        element, _, _ = scheme.partition("-")
        tags |= {scheme, element}
    for precision in summary["precisions"]:
        bits = precision[1]
        tags |= {precision.lower(), f"{bits}-bit", f"{bits}bit"}
    return tags


def _library(stated: str, record: Json) -> str | None:
    """Returns the library that loads the output: the stated one, unless that is known not to."""
    if record["summary"]["layout"] == "mlx":
        return "mlx"
    loads = _loads_by_engine(record)
    has_left_mlx = stated == "mlx" and loads.get("transformers")
    is_wrong = loads.get(stated) is False or _OTHER_FILES_TAG.fullmatch(stated) or has_left_mlx
    if not is_wrong:
        return stated
    return next((library for library in _LIBRARIES if loads.get(library)), None)


def _loads_by_engine(record: Json) -> dict[str, bool | None]:
    return {entry["engine"]: entry["loads"] for entry in record["loads"]}
