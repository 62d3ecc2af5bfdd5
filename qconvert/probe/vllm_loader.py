"""vLLM's own loader."""

import tempfile
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import (
    get_model_architecture,
    initialize_model,
    process_weights_after_loading,
)
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.workspace import init_workspace_manager

from qconvert.probe.eagle_target import eagle_method, write_target
from qconvert.probe.loader import (
    QUANTIZATION_METHODS,
    FusedTables,
    Launch,
    Loader,
    Rule,
    Server,
    draft_block_size,
    split_by_class,
)
from qconvert.probe.pretended_gpu import CudaOnCpu, until_gpu_is_needed


class _VllmServer(Server):
    def __init__(self, config: Any) -> None:
        self.config = config
        self._model_configs: dict[Module, Any] = {}

    def build(self) -> Module:
        return self._build(self.config.model_config)

    def build_draft(self) -> Module:
        return self._build(self.config.speculative_config.draft_model_config)

    def _build(self, model_config: Any) -> Module:
        model: Module = initialize_model(self.config, model_config=model_config)
        self._model_configs[model] = model_config
        return model

    def load(self, model: Any, weights: Iterable[tuple[str, Tensor]]) -> list[str]:
        model.load_weights(iter(weights))
        return []  # it raises

    def finish(self, model: Module) -> None:
        with until_gpu_is_needed(), _NoKernels():  # type: ignore[no-untyped-call]
            process_weights_after_loading(model, self._model_configs[model], torch.device("cpu"))


class _NoKernels(TorchDispatchMode):
    """Answers for vLLM's CUDA operators with zeros of the right shape."""

    def __torch_dispatch__(self, operator: Any, kinds: Any, arguments: Sequence[Any] = (), keywords: Any = None) -> Any:
        if operator.namespace not in ("_C", "_moe_C") or not any(map(torch.is_tensor, arguments)):
            return operator(*arguments, **keywords or {})
        with FakeTensorMode(allow_non_fake_inputs=True):
            result = operator(*arguments, **keywords or {})
        return tree_map_only(Tensor, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), result)


class _Vllm(Loader):
    name = "vllm"
    rename_method = "apply_vllm_mapper"

    def __init__(self) -> None:
        self._fused_tables = FusedTables()

    def classes(self) -> dict[str, list[str]]:
        return {
            "supported": sorted(registry.ModelRegistry.get_supported_archs()),
            "removed": sorted(registry._PREVIOUSLY_SUPPORTED_MODELS | registry._OOT_SUPPORTED_MODELS),
            "text generation": sorted(registry._TEXT_GENERATION_MODELS),
            "multimodal": sorted(registry._MULTIMODAL_MODELS),
            "draft": sorted(registry._SPECULATIVE_DECODING_MODELS),
        }

    @contextmanager
    def serving(self, launch: Launch) -> Generator[Server, None, None]:
        with tempfile.TemporaryDirectory() as scratch, CudaOnCpu():
            config = EngineArgs(
                **_models_of(launch, Path(scratch)),
                skip_tokenizer_init=True,
                trust_remote_code=launch.trust_remote_code,
                enforce_eager=True,
                max_num_batched_tokens=4096,
                max_num_seqs=4,
                tensor_parallel_size=launch.ranks,
            ).create_engine_config()
            with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype), torch.no_grad():
                _join_group(launch.ranks)
                get_model_architecture(config.model_config)
                self._fused_tables.restore()
                yield _VllmServer(config)

    def config_classes(self) -> list[Any]:
        return [get_quantization_config(method) for method in QUANTIZATION_METHODS]

    def is_quantizable(self, layer: Module) -> bool:
        return isinstance(layer, linear.LinearBase | RoutedExperts | ParallelLMHead)

    def unquantized_method(self, layer: Module) -> Any:
        return linear.UnquantizedLinearMethod() if isinstance(layer, linear.LinearBase) else None

    def split_of(self, layer: Module) -> str:
        return "experts" if isinstance(layer, RoutedExperts) else split_by_class(layer, linear)

    def projections_of(self, experts: Module) -> list[str]:
        return [getattr(experts, f"ckpt_{projection}_proj_name") for projection in ("gate", "up", "down")]

    def rules_of(self, mapper: Any) -> list[Rule]:
        rules: list[Rule] = []
        for renaming in mapper.orig_to_new_renaming:
            scope = getattr(renaming, "scope_prefix", None) or ""
            for old in renaming.source_patterns:
                rules.append(("renaming", old.replace(".*.", r"\..*\."), renaming.target_patterns[0], scope))
        rules += [("regex", old.pattern, new) for old, new in mapper.orig_to_new_regex.items()]
        for kind in ("substr", "prefix", "suffix"):
            rules += [(kind, old, new) for old, new in getattr(mapper, f"orig_to_new_{kind}").items()]
        return rules


def _models_of(launch: Launch, scratch: Path) -> dict[str, Any]:
    """Returns the arguments that name the model and any draft model."""
    if not launch.with_draft:
        return {"model": launch.folder}
    config = launch.config
    method = eagle_method(config)
    if method:
        speculation = {"method": method, "model": launch.folder, "num_speculative_tokens": 1}
        return {"model": write_target(config, scratch), "speculative_config": speculation}
    block_size = draft_block_size(config)
    speculation = {"method": "dspark" if block_size else "mtp", "num_speculative_tokens": block_size or 1}
    return {"model": launch.folder, "speculative_config": speculation}


def _join_group(ranks: int) -> None:
    """Takes the place of the last rank. Loading needs no other rank to exist."""
    if not parallel_state.model_parallel_is_initialized():
        store = tempfile.NamedTemporaryFile(delete=False)  # noqa: SIM115  torch removes it
        parallel_state.init_distributed_environment(1, 0, f"file://{store.name}", 0, "gloo")
        parallel_state.initialize_model_parallel(1, 1)
        init_workspace_manager(torch.device("cpu"))
    for group in filter(None, (parallel_state._TP, parallel_state._EP)):
        group.world_size = ranks
        group.rank_in_group = ranks - 1


LOADER = _Vllm()
