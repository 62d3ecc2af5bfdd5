"""A checkpoint in SGLang, through its `Engine` class."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qconvert.probe.sglang_warnings import skipped_in

Json = dict[str, Any]
NEEDS = ("sglang",)
CACHE_TOKENS = 4096
MOST_SCORED_TOKENS = 2048  # of the vocabulary, evenly spaced


def start(job: Json) -> Json:
    """Returns the engine's version and its device. It looks for a GPU first, since SGLang needs one to be imported."""
    from importlib.metadata import version

    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("this build finds no device that it supports")
    count = torch.cuda.device_count()
    if count < job["tensor_parallel"]:
        raise RuntimeError(f"it needs {job['tensor_parallel']} devices, and finds {count}")
    import sglang  # noqa: F401

    return {"version": version("sglang"), "device": torch.cuda.get_device_name()}


def control(job: Json) -> None:
    """Runs a small sound model, and so raises if the engine cannot work on this machine."""
    Path(job["scratch"], "config.json").write_text(json.dumps(job["sound_config"]))
    engine = _engine(job, job["scratch"], load_format="dummy", skip_tokenizer_init=True)
    _next_tokens(engine, [[1, 2, 3]])
    engine.shutdown()


def run(job: Json, inputs: Callable[[Any, Any], list[list[int]]]) -> Json:
    """Loads the model, and returns a row for each prompt: its next token's log-probabilities, or its embedding."""
    location = job["pretrained"]
    engine = _engine(
        job,
        location["pretrained_model_name_or_path"],
        revision=location["revision"],
        trust_remote_code=location["trust_remote_code"],
        skip_tokenizer_init=not job["has_tokenizer"],
    )
    manager = engine.tokenizer_manager
    sequences = inputs(manager.tokenizer, manager.model_config.hf_text_config)
    if manager.model_config.is_generation:
        outputs = _next_tokens(engine, sequences)
    else:
        outputs = [answer["embedding"] for answer in engine.encode(input_ids=sequences)]
    engine.shutdown()
    # Its workers load the weights, and their warnings reach us only through the log.
    skipped = skipped_in(Path(job["log"]).read_text("utf-8", "replace"))
    model = manager.model_config.hf_config.architectures[0]
    return {"model": model, "outputs": outputs, "missing": [], "unused": skipped, "ignored": skipped}


def explain(job: Json, log: str) -> Json:
    return {}


def _engine(job: Json, model: str, **settings: Any) -> Any:
    """Returns an `Engine` that is set up to start quickly, and to log what it skips."""
    from sglang import Engine

    return Engine(
        model_path=model,
        tp_size=job["tensor_parallel"],
        disable_cuda_graph=True,
        max_total_tokens=CACHE_TOKENS,
        log_level="warning",
        **settings,
    )


def _next_tokens(engine: Any, sequences: list[list[int]]) -> Any:
    """Returns, for each prompt, the log-probabilities of some tokens that might follow, less their mean."""
    import numpy

    vocabulary = engine.tokenizer_manager.model_config.vocab_size
    scored = list(range(0, vocabulary, -(-vocabulary // MOST_SCORED_TOKENS)))
    settings = {"max_new_tokens": 1, "temperature": 0}
    rows = []
    for sequence in sequences:
        answer = engine.generate(
            input_ids=sequence, sampling_params=settings, return_logprob=True, token_ids_logprob=scored
        )
        (first_step,) = answer["meta_info"]["output_token_ids_logprobs"]
        rows.append([logprob for logprob, *_ in first_step])
    matrix = numpy.array(rows, numpy.float64)
    return matrix - numpy.nan_to_num(matrix, neginf=0).mean(1, keepdims=True)
