"""A checkpoint in mlx-lm: one forward pass, on a Mac's GPU or on MLX's CPU build."""

import re
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
NEEDS = ("mlx", "mlx_lm")


def start(job: Json) -> Json:
    """Imports the engine, and returns its version and its device."""
    import mlx.core as mx
    import mlx_lm

    if job["device"] == "cpu":
        mx.set_default_device(mx.cpu)
    return {"version": mlx_lm.__version__, "device": mx.default_device().type.name}


def control(job: Json) -> None:
    """Runs a small sound model, and so raises if the engine cannot work on this machine."""
    import mlx.core as mx
    from mlx import nn

    mx.eval(nn.QuantizedLinear(64, 64)(mx.ones((1, 64))))


def run(job: Json, inputs: Callable[[Any, Any], list[list[int]]]) -> Json:
    """Loads the model, and returns its logits for every token, less each row's mean."""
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
    text_config = config.get("text_config") or config
    sequences = inputs(tokenizer, SimpleNamespace(**text_config))
    length = min(map(len, sequences))
    batch = mx.array([sequence[:length] for sequence in sequences])
    logits = model(batch).astype(mx.float32)
    rows = numpy.array(logits.reshape(-1, logits.shape[-1]))
    outputs = rows - numpy.nan_to_num(rows, neginf=0).mean(-1, keepdims=True)
    return {"model": type(model).__module__, "outputs": outputs, "missing": [], "unused": [], "ignored": []}


def explain(job: Json, log: str) -> Json:
    """Returns the tensors that the log of a failed run lists as missing."""
    listed = re.search(r"ValueError: Missing \d+ parameters:\s+(.*?)\.$", log, re.DOTALL | re.MULTILINE)
    return {"missing": listed[1].replace(",", " ").split()} if listed else {}
