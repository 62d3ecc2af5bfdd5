"""A checkpoint in mlx-lm: one forward pass, on a Mac's GPU or on MLX's CPU build."""

import re
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
NEEDS = ("mlx", "mlx_lm")


def start(job: Json) -> Json:
    import mlx.core as mx
    import mlx_lm

    if job["device"] == "cpu":
        mx.set_default_device(mx.cpu)
    return {"version": mlx_lm.__version__, "device": mx.default_device().type.name}


def control(job: Json) -> None:
    import mlx.core as mx
    from mlx import nn

    mx.eval(nn.QuantizedLinear(64, 64)(mx.ones((1, 64))))


def run(job: Json, inputs: Callable[[Any, Any], list[list[int]]]) -> Json:
    from types import SimpleNamespace

    import mlx.core as mx
    import numpy
    from mlx_lm import utils

    arguments = job["pretrained"]
    folder = utils._download(arguments["pretrained_model_name_or_path"], revision=arguments["revision"])
    trust = {"trust_remote_code": True} if arguments["trust_remote_code"] else {}
    # It raises for a tensor that is missing or left over.
    model, config = utils.load_model(folder, model_config=job.get("mlx_additions"), **trust)
    tokenizer = utils.load_tokenizer(folder, trust) if job["has_tokenizer"] else None
    sequences = inputs(tokenizer, SimpleNamespace(**config.get("text_config") or config))
    length = min(map(len, sequences))
    logits = model(mx.array([sequence[:length] for sequence in sequences])).astype(mx.float32)
    rows = numpy.array(logits.reshape(-1, logits.shape[-1]))
    outputs = rows - numpy.nan_to_num(rows, neginf=0).mean(-1, keepdims=True)
    return {"model": type(model).__module__, "outputs": outputs, "missing": [], "unused": [], "ignored": []}


def explain(job: Json, log: str) -> Json:
    listed = re.search(r"ValueError: Missing \d+ parameters:\s+(.*?)\.$", log, re.DOTALL | re.MULTILINE)
    return {"missing": listed[1].replace(",", " ").split()} if listed else {}
