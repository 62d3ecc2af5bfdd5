"""vLLM's CUDA platform on a machine with no GPU: tensors stay on the CPU, and the compute capability is pretended.

Config parsing, kernel selection, model construction and weight loading are vLLM's own. No kernel runs.
"""

import ctypes
import os
import sys
import tempfile
import types

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

ENVIRONMENT = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"), "1"),
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_LEVEL": "CRITICAL",
    "CUDA_VISIBLE_DEVICES": "",  # with it empty, vLLM keeps Triton on though it finds no driver
}


def _nothing(*arguments, **keywords):
    return None


def _on_cpu(create):
    """For scratch buffers that name "cuda" outright."""

    def created(*arguments, **keywords):
        return create(*arguments, **keywords | ({"device": "cpu"} if "cuda" in str(keywords.get("device")) else {}))

    return created


def pretend(capability):
    """Call this before anything of vLLM's is imported."""
    os.environ.update(ENVIRONMENT)
    ctypes.CDLL(os.path.join(sys.prefix, "libcuda.so.1"))  # the empty driver that install.sh builds
    major, minor = divmod(capability, 10)
    card = types.SimpleNamespace(
        name="pretended",
        major=major,
        minor=minor,
        total_memory=80 << 30,
        multi_processor_count=132,
        is_integrated=False,
        shared_memory_per_block_optin=227 << 10,
    )
    torch.cuda.get_device_properties = lambda *_, **__: card
    torch.cuda.get_device_capability = lambda *_, **__: (major, minor)
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: "cpu"
    torch.accelerator.empty_cache = torch.accelerator.synchronize = torch.cuda.synchronize = _nothing
    torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": _nothing})

    import humming.device
    import vllm.platforms

    humming.device.DeviceInfo._get_value = lambda _: types.SimpleNamespace(
        index=0, name=card.name, is_ppu=False, sm_count=132, sm_major=major, sm_minor=minor, sm_version=capability
    )
    vllm.platforms.builtin_platform_plugins["cuda"] = lambda: "vllm.platforms.cuda.CudaPlatform"
    platform = type(vllm.platforms.current_platform)
    platform.device_type = "cpu"
    platform.device_count = classmethod(lambda _: 8)
    platform.is_pin_memory_available = classmethod(lambda _: False)
    platform.get_device_communicator_cls = classmethod(
        lambda _: "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    )

    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()
    torch.empty, torch.zeros = _on_cpu(torch.empty), _on_cpu(torch.zeros)


def join_group(ranks):
    """Take the place of the last rank, whose slices start furthest in. Loading needs no other rank to exist."""
    from vllm.distributed import parallel_state
    from vllm.v1.worker.workspace import init_workspace_manager

    if not parallel_state.model_parallel_is_initialized():
        parallel_state.init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)
        init_workspace_manager(torch.device("cpu"))
    for group in filter(None, (parallel_state._TP, parallel_state._EP)):
        group.world_size, group.rank_in_group = ranks, ranks - 1


class NoKernels(TorchDispatchMode):
    """Answers for vLLM's CUDA operators with zeros of the right shape."""

    def __torch_dispatch__(self, operator, kinds, arguments=(), keywords=None):
        if operator.namespace not in ("_C", "_moe_C") or not any(map(torch.is_tensor, arguments)):
            return operator(*arguments, **keywords or {})
        with FakeTensorMode(allow_non_fake_inputs=True):
            result = operator(*arguments, **keywords or {})
        return tree_map_only(torch.Tensor, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), result)
