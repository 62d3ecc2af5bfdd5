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
_OTHER_FILES_TAG = re.compile(r"gguf|ggml|onnx|openvino|coreml|tflite|tf|jax|transformers\.js|peft")
_SCORES = ("model-index", "eval_results")


def correct_claims(front: FrontMatter, record: Json, keeps_values: bool) -> None:
    """`keeps_values` says that the output computes exactly what its source does, so that its scores still hold."""
    if not keeps_values:
        for key in (*_SCORES, "quantized_by"):
            front.remove(key)
    if not record["summary"]["schemes"] or record["command"] == "dequantize":
        front.set("base_model_relation", [each for each in front.strings("base_model_relation") if each != "quantized"])
    front.set("tags", [tag for tag in front.strings("tags") if _is_true(tag.lower(), record, keeps_values)])
    for library in front.strings("library_name")[:1]:
        front.set("library_name", _library(library, record) or [])
    if record["summary"]["layout"] == "mlx" and front.text.strip():
        front.set("library_name", "mlx")


def _is_true(tag: str, record: Json, keeps_values: bool) -> bool:
    summary = record["summary"]
    if tag.startswith("base_model:adapter:") or _OTHER_FILES_TAG.fullmatch(tag):
        return False
    if tag == "transformers":
        return _loads(record).get(tag) is not False
    if not _FORM_TAG.fullmatch(tag):
        return True
    if not summary["quantized_tensors"]:
        is_dtype = re.search(r"(?:16|32)$", tag) and not re.match(r"w\d", tag)
        return bool(is_dtype and keeps_values) or (tag == "mlx" and _library(tag, record) == tag)
    true = {"quantized", "quantization", "quant", summary["layout"], summary.get("rounding")}
    for scheme in summary["schemes"]:
        true |= {scheme, scheme.partition("-")[0]}
    for precision in summary["precisions"]:
        true |= {precision.lower(), f"{precision[1]}-bit", f"{precision[1]}bit"}
    return tag in true


def _library(stated: str, record: Json) -> str | None:
    """The library that loads the output: the stated one, unless that is known not to."""
    loads = _loads(record)
    if record["summary"]["layout"] == "mlx":
        return "mlx"
    is_wrong = loads.get(stated) is False or _OTHER_FILES_TAG.fullmatch(stated)
    if stated == "mlx" and loads.get("transformers"):  # it has left MLX's form
        is_wrong = True
    if not is_wrong:
        return stated
    return next((engine for engine in ("transformers", "diffusers", "vllm") if loads.get(engine)), None)


def _loads(record: Json) -> dict[str, bool | None]:
    return {each["engine"]: each["loads"] for each in record["loads"]}
