"""vLLM's CUDA platform with no GPU. Config parsing, kernel selection, building and loading stay vLLM's own."""

import ctypes
import os
import re
import subprocess
import tempfile
import types
from importlib.metadata import distribution
from pathlib import Path

import torch

from qconvert.probe.pretended_gpu import PROCESSORS, pretend_card, replace

_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "CRITICAL"}
_DRIVER = "libcuda.so.1"
_NO_DEVICE = 100  # what a function of the driver returns where there is no GPU
_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
_MOST_DEVICES = 64


def pretend(capability: int) -> None:
    """Call this before anything of vLLM's is imported. Its CPU build needs no pretence, and gets none."""
    os.environ.update(_ENVIRONMENT)
    if "cpu" not in distribution("vllm").version:
        _pretend_cuda(capability)
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # another process would not share the pretence


def _pretend_cuda(capability: int) -> None:
    _load_empty_driver()
    card = pretend_card(capability)
    replace(torch.cuda, current_device=lambda: 0)
    replace(torch.accelerator, current_device_index=lambda: 0)

    import humming.device
    import vllm.platforms

    humming.device.DeviceInfo._get_value = lambda _: types.SimpleNamespace(
        index=0,
        name=card.name,
        is_ppu=False,
        sm_count=PROCESSORS,
        sm_major=card.major,
        sm_minor=card.minor,
        sm_version=capability,
    )
    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    replace(
        type(vllm.platforms.current_platform),
        device_type="cpu",
        device_count=classmethod(lambda _: _MOST_DEVICES),
        get_device_capability=classmethod(
            lambda *_, **__: vllm.platforms.interface.DeviceCapability(card.major, card.minor)
        ),
        is_pin_memory_available=classmethod(lambda _: False),
        get_device_communicator_cls=classmethod(lambda _: _COMMUNICATOR),
    )


def _load_empty_driver() -> None:
    """Builds and loads a CUDA driver that finds no device, since vLLM's extensions link against one."""
    extensions = Path(str(distribution("vllm").locate_file("vllm"))).rglob("*.so")
    undefined = subprocess.run(["nm", "-D", "-u", *extensions], capture_output=True, text=True, check=True).stdout
    functions = sorted(set(re.findall(r"\bcu[A-Z]\w+", undefined)))
    source = "\n".join(f"int {function}(void) {{ return {_NO_DEVICE}; }}" for function in functions)
    with tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, _DRIVER)
        compiler = ["cc", "-x", "c", "-shared", "-fPIC", f"-Wl,-soname,{_DRIVER}", "-o", library, "-"]
        subprocess.run(compiler, input=source, text=True, check=True)
        ctypes.CDLL(library)
