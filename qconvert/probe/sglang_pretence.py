"""SGLang's CUDA platform with no GPU. Config parsing, backend selection, building and loading stay SGLang's own."""

import types

from qconvert.probe.pretended_gpu import MEMORY, NeedsGpuError, nothing, pretend_card, replace, stand_in_for

_KERNEL_PACKAGES = (
    "cuda",
    "cutlass",
    "deep_ep",
    "deep_gemm",
    "flash_attn",
    "flash_mla",
    "flashinfer",
    "humming",
    "quack",
    "sgl_kernel",
    "sglang.kernels.ops.gemm.cutedsl_dual_gemm",
    "tilelang",
    "torchaudio",
    "torchcodec",
)
_MOST_DEVICES = 64


def pretend(capability: int) -> None:
    """Call this before anything of SGLang's is imported."""
    card = pretend_card(capability)
    # These ask for a real device as they are imported, if they are told that there is one.
    import torch._dynamo
    import torch._inductor.codecache
    import torch.utils.cpp_extension
    import transformers.modeling_utils
    import transformers.processing_utils  # noqa: F401
    import triton

    stand_in_for(_KERNEL_PACKAGES)
    replace(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: _MOST_DEVICES,
        current_device=lambda: 0,
        set_device=nothing,
        current_stream=nothing,
        get_device_name=lambda *_: card.name,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        mem_get_info=lambda *_: (MEMORY, MEMORY),
        max_memory_allocated=lambda *_: 0,
    )
    target = types.SimpleNamespace(backend="cuda", arch=capability, warp_size=32)
    driver = types.SimpleNamespace(get_current_target=lambda: target, get_benchmarker=nothing)
    driver.get_current_device = _launch_kernel
    triton.runtime.driver.set_active(driver)
    replace(torch.utils.cpp_extension, load=_launch_kernel, load_inline=_launch_kernel)

    import deep_gemm
    from sglang.kernels.jit import utils
    from sglang.kernels.ops.gemm import cutedsl_dual_gemm

    cutedsl_dual_gemm.can_use_dual_gemm = lambda *_, **__: False  # a faster way to use the same weights
    deep_gemm.get_num_sms = lambda: card.multi_processor_count
    replace(utils, load_jit=_launch_kernel)  # or it would compile each kernel that it is about to launch


def _launch_kernel(*arguments: object, **keywords: object) -> None:
    raise NeedsGpuError
