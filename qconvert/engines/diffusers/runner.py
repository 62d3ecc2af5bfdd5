"""A pipeline in diffusers: a few steps on a small picture. Its outputs are each denoiser's first prediction."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

Json = dict[str, Any]
NEEDS = ("diffusers", "transformers", "torch", "accelerate")
PROMPT = "A red bicycle leaning against a stone wall"
LATENT_SIDE = 16
USUAL_SCALE_FACTOR = 8  # pixels along a side for each latent
STEPS = 4
FRAMES = 9  # for a video
ROW = 64  # values in a row of the outputs


def start(job: Json) -> Json:
    """Imports the engine, and returns its version and its device."""
    import diffusers
    import torch

    if job["threads"]:
        torch.set_num_threads(job["threads"])
    return {"version": diffusers.__version__, "device": torch.cuda.get_device_name() if _has_gpu(job) else "cpu"}


def _has_gpu(job: Json) -> bool:
    import torch

    return job["device"] != "cpu" and torch.cuda.is_available()


def control(job: Json) -> None:
    """Runs a small sound model, and so raises if the engine cannot work on this machine."""
    import diffusers
    import torch

    place = "cuda" if _has_gpu(job) else "cpu"
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",), "block_out_channels": (32,)}
    diffusers.UNet2DModel(**blocks).to(place)(torch.zeros(1, 3, 8, 8, device=place), 1)


def run(job: Json, inputs: Callable[[Any, Any], list[list[int]]]) -> Json:
    """Loads the pipeline and runs a few steps. Returns each denoiser's first prediction, cut into rows."""
    import diffusers
    import torch

    arguments = {**job["pretrained"], "dtype": getattr(torch, job["dtype"])}
    denoisers = {}
    missing = []
    unused = []
    for name, class_name in job["denoisers"].items():
        denoiser_class = getattr(diffusers, class_name)
        denoisers[name], loading = denoiser_class.from_pretrained(**arguments, subfolder=name, output_loading_info=True)
        missing += [f"{name}/{key}" for key in loading["missing_keys"]]
        unused += [f"{name}/{key}" for key in loading["unexpected_keys"]]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(**arguments, **denoisers)
    if _has_gpu(job):
        pipeline.enable_model_cpu_offload()
    inputs(None, None)  # it needs no tokens, but this marks the end of loading
    outputs = _first_predictions(pipeline, denoisers)
    whole_rows = len(outputs) // ROW
    rows = outputs[: whole_rows * ROW].view(-1, ROW).numpy()
    return {"model": type(pipeline).__name__, "outputs": rows, "missing": missing, "unused": unused, "ignored": unused}


def _first_predictions(pipeline: Any, denoisers: dict[str, Any]) -> Any:
    """Runs the pipeline, and returns the first output of each denoiser, all in one vector."""
    import torch

    predictions: dict[str, Any] = {}

    def note(name: str, _module: Any, _arguments: Any, output: Any) -> None:
        prediction = output if torch.is_tensor(output) else output[0]
        predictions.setdefault(name, prediction.float().cpu().flatten())

    for name, denoiser in denoisers.items():
        denoiser.register_forward_hook(partial(note, name))
    torch.manual_seed(0)
    pipeline(**call_for(pipeline))
    return torch.cat(list(predictions.values()))


def call_for(pipeline: Any) -> Json:
    """Returns the arguments for a small picture or video. Raises NotImplementedError if the pipeline needs more."""
    import torch

    side = LATENT_SIDE * _scale_factor(pipeline)
    offered = {
        "prompt": PROMPT,
        "height": side,
        "width": side,
        "num_frames": FRAMES,
        "num_inference_steps": STEPS,
        "generator": torch.Generator().manual_seed(0),
        "output_type": "latent",
    }
    parameters = inspect.signature(pipeline.__call__).parameters
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        is_picture_to_change = name == "image" and "strength" in parameters
        if (is_required and name not in offered) or is_picture_to_change:
            raise NotImplementedError(f"qconvert cannot make {name} for {type(pipeline).__name__}")
    return {name: value for name, value in offered.items() if name in parameters}


def _scale_factor(pipeline: Any) -> int:
    for name in ("vae_scale_factor", "vae_scale_factor_spatial"):
        factor = getattr(pipeline, name, None)
        if isinstance(factor, int):
            return factor
    return USUAL_SCALE_FACTOR


def explain(job: Json, log: str) -> Json:
    """Adds nothing to a failure, since the engine raises its errors as they are."""
    return {}
