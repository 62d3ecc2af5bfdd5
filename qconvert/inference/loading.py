"""Loading a checkpoint in transformers, on whichever devices and disk can hold it."""

import gc
import re
import sys
import weakref
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from qconvert.checkpoint.contents import Checkpoint
from qconvert.engines.transformers.runner import memory_for, model_class
from qconvert.errors import BrokenCheckpointError, Finding, InputError, QconvertError, ResourceError
from qconvert.finding_codes import FindingCode
from qconvert.inference.model_device import choose_model_device
from qconvert.inference.pretrained import pretrained
from qconvert.io.json_documents import Json

EXTRA = ("transformers", "accelerate", "compressed_tensors")
_OTHER_HEAD = re.compile("For(?:Sequence|Token)Classification|ForQuestionAnswering")
_PRODUCTS = (
    functional.linear,
    functional.scaled_dot_product_attention,
    torch.addmm,
    torch.bmm,
    torch.matmul,
    Tensor.matmul,
)


@dataclass
class Loaded:
    """`model` is dropped when its `with` block ends, so that the next one has the memory."""

    model: Any
    unexpected: frozenset[str]  # tensors in the files that the model has no place for
    is_decoder: bool


def require_extra(user: str) -> None:
    if absent := [name for name in EXTRA if find_spec(name) is None]:
        raise InputError(
            f"{user} needs {absent[0]}, of the extra qconvert[eval]: pip install '.[eval]' in the checkout."
        )


@contextmanager
def failures(checkpoint: Checkpoint) -> Generator[None]:
    """transformers has no closed set of errors, so whatever it raises is put into ours."""
    try:
        yield
    except QconvertError:
        raise
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise ResourceError(
            f"Memory ran out while running {checkpoint.label}. Free some, or change --device."
        ) from error
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{checkpoint.label} needs its own Python code to run. Read that code, then pass --trust-remote-code."
            ) from None
        if isinstance(error, OSError) and (error.errno or not checkpoint.origin.is_local):
            raise  # the disk's fault or the network's
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        raise _broken(checkpoint.label, f"transformers fails on it ({cause})", "It does not run") from error


def _broken(subject: str, problem: str, effect: str) -> BrokenCheckpointError:
    mend = "Check its config against its tensors, or convert it again with --target transformers"
    return BrokenCheckpointError(Finding(FindingCode.LOAD, subject, problem, effect, mend))


def misloaded(checkpoint: Checkpoint, names: Sequence[str], kind: str) -> BrokenCheckpointError:
    problem = f"transformers finds {len(names)} {kind} tensors in {checkpoint.label}, this among them"
    return _broken(min(names), problem, "The model runs with other weights than those in its files")


@contextmanager
def running(checkpoint: Checkpoint, threads: int | None) -> Generator[None]:
    """Around all use of transformers. It prints nothing to stdout, and leaves the process's settings as they were."""
    from transformers.utils import logging

    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            stack.callback(logging.enable_progress_bar)
        if threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(failures(checkpoint))
        yield


@contextmanager
def load(
    checkpoint: Checkpoint,
    device: str,
    threads: int | None,
    trust_remote_code: bool,
    any_kind: bool = False,
    **settings: str,
) -> Generator[Loaded]:
    """The model in its own dtype, with the layers that do not fit in memory read from disk as they are needed."""
    arguments = pretrained(checkpoint, trust_remote_code)
    chosen = choose_model_device(device, threads)
    with running(checkpoint, threads), ExitStack() as stack:
        loaded = _read(
            checkpoint,
            arguments,
            any_kind,
            max_memory=memory_for(chosen.name),
            offload_folder=stack.enter_context(TemporaryDirectory(prefix="qconvert-offload-")),
            **settings,
        )
        try:
            with torch.no_grad(), _WideProducts():
                yield loaded
        finally:
            remains, loaded.model = weakref.ref(loaded.model), None
            if remains() is not None:  # hooks tie a model into cycles
                gc.collect()
            if chosen.name != "cpu":
                torch.cuda.empty_cache()


def auto_class(checkpoint: Checkpoint, config: Any) -> Any:
    if (auto := _decoder_class(config)) is None:
        raise InputError(f"{checkpoint.label} is not a decoder-only language model, and only those can be run on text.")
    return auto


def _decoder_class(config: Any) -> Any:
    import transformers

    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    auto = None
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    ):
        auto = transformers.AutoModelForCausalLM
    return None if is_encoder or config.is_encoder_decoder else auto


def _read(checkpoint: Checkpoint, arguments: Json, any_kind: bool, **settings: Any) -> Loaded:
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(**arguments)
    # A decoder with a classifier's head is no language model.
    has_other_head = any(_OTHER_HEAD.search(name) for name in config.architectures or ())
    is_decoder = not any_kind or not (has_other_head or _decoder_class(config) is None)
    model, found = (auto_class(checkpoint, config) if is_decoder else model_class(config)).from_pretrained(
        **arguments, **settings, dtype="auto", device_map="auto", output_loading_info=True
    )
    if found["missing_keys"]:
        raise misloaded(checkpoint, list(found["missing_keys"]), "missing")
    return Loaded(model, frozenset(found["unexpected_keys"]), is_decoder)


class _WideProducts(TorchFunctionMode):
    """Takes 16-bit products on a CPU through FP32. They accumulate in FP32 anyway, and most CPUs are far faster so."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Json | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not args or not args[0].is_cpu or args[0].dtype not in (torch.bfloat16, torch.half):
            return func(*args, **kwargs)
        if len(args) > 1 and args[1].dtype != args[0].dtype:  # the model's fault: let torch say so in its own terms
            return func(*args, **kwargs)

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == args[0].dtype else value

        return func(*map(widen, args), **{key: widen(value) for key, value in kwargs.items()}).to(args[0].dtype)
