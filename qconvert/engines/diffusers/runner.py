"""A pipeline in diffusers: a few steps on a small picture. Its outputs are each denoiser's first prediction."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

Json = dict[str, Any]
NEEDS = ("diffusers", "transformers", "torch", "accelerate")
PROMPT = "A red bicycle leaning against a stone wall"
LATENT_SIDE, STEPS, FRAMES, ROW = 16, 4, 9, 64


def start(job: Json) -> Json:
    import diffusers
    import torch

    if job["threads"]:
        torch.set_num_threads(job["threads"])
    return {"version": diffusers.__version__, "device": torch.cuda.get_device_name() if _has_gpu(job) else "cpu"}


def _has_gpu(job: Json) -> bool:
    import torch

    return job["device"] != "cpu" and torch.cuda.is_available()


def control(job: Json) -> None:
    import diffusers
    import torch

    place = "cuda" if _has_gpu(job) else "cpu"
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (32,)}
    diffusers.UNet2DModel(**blocks).to(place)(torch.zeros(1, 3, 8, 8, device=place), 1)


def run(job: Json, inputs: Callable[[Any, Any], list[list[int]]]) -> Json:
    import diffusers
    import torch

    arguments = {**job["pretrained"], "dtype": getattr(torch, job["dtype"])}
    denoisers, missing, unused = {}, list[str](), list[str]()
    for name, kind in job["denoisers"].items():
        denoisers[name], found = getattr(diffusers, kind).from_pretrained(
            **arguments, subfolder=name, output_loading_info=True
        )
        missing += (f"{name}/{key}" for key in found["missing_keys"])
        unused += (f"{name}/{key}" for key in found["unexpected_keys"])
    pipeline = diffusers.DiffusionPipeline.from_pretrained(**arguments, **denoisers)
    if _has_gpu(job):
        pipeline.enable_model_cpu_offload()
    inputs(None, None)
    predictions: dict[str, Any] = {}

    def note(name: str, _module: Any, _arguments: Any, output: Any) -> None:
        predictions.setdefault(name, (output if torch.is_tensor(output) else output[0]).float().cpu().flatten())

    for name, denoiser in denoisers.items():
        denoiser.register_forward_hook(partial(note, name))
    torch.manual_seed(0)
    pipeline(**call_for(pipeline))
    outputs = torch.cat(list(predictions.values()))
    rows = outputs[: len(outputs) // ROW * ROW].view(-1, ROW).numpy()
    return {"model": type(pipeline).__name__, "outputs": rows, "missing": missing, "unused": unused, "ignored": unused}


def call_for(pipeline: Any) -> Json:
    import torch

    takes = inspect.signature(pipeline.__call__).parameters
    factors = (getattr(pipeline, name, None) for name in ("vae_scale_factor", "vae_scale_factor_spatial"))
    side = LATENT_SIDE * next((factor for factor in factors if isinstance(factor, int)), 8)
    given = {"prompt": PROMPT, "height": side, "width": side, "num_frames": FRAMES, "num_inference_steps": STEPS}
    given |= {"generator": torch.Generator().manual_seed(0), "output_type": "latent"}
    for name, each in takes.items():
        is_required = each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        if (is_required and name not in given) or (name == "image" and "strength" in takes):
            raise NotImplementedError(f"qconvert cannot make {name} for {type(pipeline).__name__}")
    return {name: value for name, value in given.items() if name in takes}


def explain(job: Json, log: str) -> Json:
    return {}  # it raises its errors as they are
