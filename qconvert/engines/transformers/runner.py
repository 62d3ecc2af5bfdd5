"""A checkpoint in transformers: one forward pass of the class that its config names."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

Json = dict[str, Any]
NEEDS = ("transformers", "torch", "accelerate")
WEIGHTS_SHARE = 0.7  # of a device's free memory; activations and logits need the rest
# For a config that names no class of transformers' own, the first of these that takes it.
_AUTO_CLASSES = {
    "AutoModelForImageTextToText": "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "AutoModelForSeq2SeqLM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "AutoModelForSpeechSeq2Seq": "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "AutoModelForMaskedLM": "MODEL_FOR_MASKED_LM_MAPPING",
    "AutoModelForCausalLM": "MODEL_FOR_CAUSAL_LM_MAPPING",
}


def start(job: Json) -> Json:
    import torch
    import transformers

    if job["threads"]:
        torch.set_num_threads(job["threads"])
    has_gpu = job["device"] != "cpu" and torch.cuda.is_available()
    return {"version": transformers.__version__, "device": torch.cuda.get_device_name() if has_gpu else "cpu"}


def control(job: Json) -> None:
    import torch
    import transformers

    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1, vocab_size=64)
    place = "cuda" if _gpus(job) else "cpu"
    transformers.LlamaForCausalLM(config).to(place)(torch.ones(1, 4, dtype=torch.long, device=place))


def run(job: Json, inputs: Callable[[Any, Any], list[list[int]]]) -> Json:
    import torch
    import transformers

    arguments = job["pretrained"]
    config = transformers.AutoConfig.from_pretrained(**arguments)
    model, found = model_class(config).from_pretrained(
        **arguments,
        dtype="auto",
        device_map="auto",
        max_memory=memory_for(f"cuda:{','.join(map(str, _gpus(job)))}"),
        offload_folder=job["scratch"],
        output_loading_info=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(**arguments) if job["has_tokenizer"] else None
    sequences = inputs(tokenizer, config.get_text_config())
    with torch.no_grad():
        outputs = _forward(model, sequences)
    layers = {name for name, module in model.named_modules() if next(module.children(), None) is None}
    return {
        "model": type(model).__name__,
        "outputs": outputs.float().cpu().numpy(),
        "missing": sorted(found["missing_keys"]),
        "unused": sorted(found["unexpected_keys"]),
        "ignored": sorted(name for name in found["unexpected_keys"] if name.rpartition(".")[0] in layers),
    }


def explain(job: Json, log: str) -> Json:
    return {}  # it raises its errors as they are


def memory_for(device: str) -> dict[int | str, int]:
    """The bytes of weights that each of the chosen GPUs, and then the host, may hold."""
    import psutil  # type: ignore[import-untyped]  # accelerate needs it too
    import torch

    free: dict[int | str, int] = {
        int(index): torch.cuda.mem_get_info(int(index))[0] for index in device.partition(":")[2].split(",") if index
    }
    free["cpu"] = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, unless it is absent or "max"
        free["cpu"] = min(free["cpu"], int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return {place: int(size * WEIGHTS_SHARE) for place, size in free.items()}


def _gpus(job: Json) -> range:
    import torch

    return range(0 if job["device"] == "cpu" else torch.cuda.device_count())


def model_class(config: Any) -> Any:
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
    """A row for each token. It is one batch, since each pass reads every offloaded weight from disk."""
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
    """Text where the model takes it, and seeded noise for the sound or pictures that it cannot do without."""
    import torch

    config, takes = model.config, inspect.signature(model.forward).parameters
    required = {
        name for name, each in takes.items() if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    }
    generator, count = torch.Generator().manual_seed(0), 4

    def noise(*shape: int) -> Any:
        return torch.randn(count, *shape, generator=generator).to(model.dtype)

    def pictures(vision: Any) -> Any:
        size = getattr(vision, "image_size", 224)
        return noise(getattr(vision, "num_channels", 3), *((size, size) if isinstance(size, int) else size))

    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        batch = {"input_features": noise(config.num_mel_bins, 2 * config.max_source_positions)}
    elif model.main_input_name == "input_values":
        batch = {"input_values": noise(16000)}
    elif model.main_input_name == "pixel_values" and (config.is_encoder_decoder or "input_ids" not in takes):
        batch = {"pixel_values": pictures(getattr(config, "encoder", None) or getattr(config, "vision_config", config))}
    elif "input_ids" not in takes and model.main_input_name != "input_ids":
        raise NotImplementedError(f"qconvert cannot make {model.main_input_name} for {type(model).__name__}")
    else:
        count = len(ids)
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        # CLIP and its like, which take return_loss, match text to pictures.
        if hasattr(config, "vision_config") and ("return_loss" in takes or "pixel_values" in required):
            batch["pixel_values"] = pictures(config.vision_config)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        first = getattr(config, "decoder_start_token_id", None) or 0
        opened = ids if ids[0, 0] == first else torch.nn.functional.pad(ids, (1, 0), value=first)
        batch["decoder_input_ids"] = opened[:count]
    if absent := required - set(batch):
        raise NotImplementedError(f"qconvert cannot make {min(absent)} for {type(model).__name__}")
    return batch
