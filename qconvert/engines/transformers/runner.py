"""A checkpoint in transformers: one forward pass of the class that its config names."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]
NEEDS = ("transformers", "torch", "accelerate")
WEIGHTS_SHARE = 0.7  # of a device's free memory; activations and logits need the rest
NOISE_BATCH = 4  # how many sounds or pictures a model that takes no text gets
SOUND_SAMPLES = 16000
USUAL_PICTURE_SIDE = 224
# For a config that names no class of transformers' own, the first of these that takes it.
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}


def start(job: Json) -> Json:
    """Imports the engine, and returns its version and its device."""
    import torch
    import transformers

    if job["threads"]:
        torch.set_num_threads(job["threads"])
    has_gpu = job["device"] != "cpu" and torch.cuda.is_available()
    return {"version": transformers.__version__, "device": torch.cuda.get_device_name() if has_gpu else "cpu"}


def control(job: Json) -> None:
    """Runs a small sound model, and so raises if the engine cannot work on this machine."""
    import torch
    import transformers

    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=64)
    place = "cuda" if _gpus(job) else "cpu"
    transformers.LlamaForCausalLM(config).to(place)(torch.ones(1, 4, dtype=torch.long, device=place))


def run(job: Json, inputs: Callable[[Any, Any], list[list[int]]]) -> Json:
    """Loads the model, on disk where it does not fit in memory, and returns the outputs of one forward pass."""
    import torch
    import transformers

    arguments = job["pretrained"]
    config = transformers.AutoConfig.from_pretrained(**arguments)
    gpus = ",".join(map(str, _gpus(job)))
    model, loading = model_class(config).from_pretrained(
        **arguments,
        dtype="auto",
        device_map="auto",
        max_memory=memory_for(f"cuda:{gpus}"),
        offload_folder=job["scratch"],
        output_loading_info=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(**arguments) if job["has_tokenizer"] else None
    sequences = inputs(tokenizer, config.get_text_config())
    with torch.no_grad():
        outputs = _forward(model, sequences)
    leaf_modules = {name for name, module in model.named_modules() if next(module.children(), None) is None}
    return {
        "model": type(model).__name__,
        "outputs": outputs.float().cpu().numpy(),
        "missing": sorted(loading["missing_keys"]),
        "unused": sorted(loading["unexpected_keys"]),
        "ignored": sorted(name for name in loading["unexpected_keys"] if name.rpartition(".")[0] in leaf_modules),
    }


def explain(job: Json, log: str) -> Json:
    """Adds nothing to a failure, since the engine raises its errors as they are."""
    return {}


def memory_for(device: str) -> dict[int | str, int]:
    """Returns the bytes of weights that each GPU of a device such as `cuda:0,1`, and then the host, may hold."""
    import psutil  # type: ignore[import-untyped]  # accelerate needs it too
    import torch

    free: dict[int | str, int] = {}
    for index in device.partition(":")[2].split(","):
        if index:
            free_bytes, _ = torch.cuda.mem_get_info(int(index))
            free[int(index)] = free_bytes
    free["cpu"] = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, unless it is absent or "max"
        free["cpu"] = min(free["cpu"], int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return {place: int(size * WEIGHTS_SHARE) for place, size in free.items()}


def _gpus(job: Json) -> range:
    import torch

    return range(0 if job["device"] == "cpu" else torch.cuda.device_count())


def model_class(config: Any) -> Any:
    """Returns the class that a config names, if transformers has it, or else the first Auto class that takes it."""
    import transformers

    if type(config).__module__.startswith("transformers."):  # and not the checkpoint's own code
        for name in config.architectures or ():
            if hasattr(transformers, name):
                return getattr(transformers, name)
    for name, mapping in _AUTO_CLASSES.items():
        if name in getattr(config, "auto_map", ()) or type(config) in getattr(transformers, mapping):
            return getattr(transformers, name)
    return transformers.AutoModel


def _forward(model: Any, sequences: list[list[int]]) -> Any:
    """Returns a row of outputs for each token. It runs one batch, since each pass reads every offloaded weight."""
    import torch

    length = min(map(len, sequences))
    batch = batch_for(model, torch.tensor([sequence[:length] for sequence in sequences]))
    place = "cpu" if model.device.type == "meta" else model.device  # an offloaded model moves its inputs itself
    if getattr(model.config, "pad_token_id", 0) is None:
        model.config.pad_token_id = -1  # a classifier refuses a batch without one, though nothing here is padded
    result = model(**{name: value.to(place) for name, value in batch.items()}, return_dict=True)
    if "text_embeds" in result:  # their products, which come first, are small differences of large numbers
        return torch.cat([result.text_embeds, result.image_embeds], 1)
    first = next(value for value in result.values() if isinstance(value, torch.Tensor) and value.ndim)
    rows = first.reshape(-1, first.shape[-1]).float()
    if not model.can_generate():
        return rows
    return rows - rows.nan_to_num(neginf=0).mean(-1, keepdim=True)  # a shift of all its logits changes no prediction


def batch_for(model: Any, ids: Any) -> Json:
    """Returns a model's inputs: text where it takes that, and seeded noise for the sound or pictures that it needs.

    Raises NotImplementedError if it needs anything else.
    """
    import torch

    config = model.config
    parameters = inspect.signature(model.forward).parameters
    required = {name for name, parameter in parameters.items() if _is_required(parameter)}
    batch = _batch_without_text(model, takes_text="input_ids" in parameters)
    count = NOISE_BATCH
    if batch is None:
        count = len(ids)
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        # CLIP and its like, which take return_loss, match text to pictures.
        if hasattr(config, "vision_config") and ("return_loss" in parameters or "pixel_values" in required):
            batch["pixel_values"] = _pictures(model, count, config.vision_config)
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        start_token = getattr(config, "decoder_start_token_id", None) or 0
        if ids[0, 0] != start_token:
            ids = torch.nn.functional.pad(ids, (1, 0), value=start_token)
        batch["decoder_input_ids"] = ids[:count]
    absent = required - set(batch)
    if absent:
        raise NotImplementedError(f"qconvert cannot make {min(absent)} for {type(model).__name__}")
    return batch


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD


def _batch_without_text(model: Any, takes_text: bool) -> Json | None:
    """Returns the input of a model whose main one is sound or pictures, or None if it is to get text."""
    config = model.config
    main_input = model.main_input_name
    if main_input == "input_features" and hasattr(config, "max_source_positions"):
        return {main_input: _noise(model, NOISE_BATCH, config.num_mel_bins, 2 * config.max_source_positions)}
    if main_input == "input_values":
        return {main_input: _noise(model, NOISE_BATCH, SOUND_SAMPLES)}
    if main_input == "pixel_values" and (config.is_encoder_decoder or not takes_text):
        vision_config = getattr(config, "encoder", None) or getattr(config, "vision_config", config)
        return {main_input: _pictures(model, NOISE_BATCH, vision_config)}
    if main_input != "input_ids" and not takes_text:
        raise NotImplementedError(f"qconvert cannot make {main_input} for {type(model).__name__}")
    return None


def _pictures(model: Any, count: int, vision_config: Any) -> Any:
    size = getattr(vision_config, "image_size", USUAL_PICTURE_SIDE)
    sides = (size, size) if isinstance(size, int) else size
    return _noise(model, count, getattr(vision_config, "num_channels", 3), *sides)


def _noise(model: Any, *shape: int) -> Any:
    import torch

    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(model.dtype)
