"""SGLang's own loader, started by the steps that its scheduler takes."""

import json
import logging
import sys
import tempfile
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.model_execution import ModelRole, model_role_scope, resolve_model_execution_configs
from sglang.srt.distributed import parallel_state
from sglang.srt.eplb import expert_location
from sglang.srt.layers import linear
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_executor.model_runner import check_quantized_moe_compatibility
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.server_args import ServerArgs
from torch import Tensor
from torch.nn import Module
from torch.testing._internal.distributed.fake_pg import FakeStore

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
from qconvert.probe.sglang_warnings import skipped_in

_CPU = torch.device("cpu")


class _SglangServer(Server):
    def __init__(self, configs: dict[Any, Any], ranks: int) -> None:
        self.configs = configs  # of the models, by their roles
        self.ranks = ranks
        self._roles: dict[Module, Any] = {}

    def build(self) -> Module:
        return self._build(ModelRole.TARGET)

    def build_draft(self) -> Module:
        return self._build(ModelRole.DRAFT)

    def _build(self, role: Any) -> Module:
        config = self.configs[role]
        device = DeviceConfig("cpu")
        with model_role_scope(role):
            model: Module = DefaultModelLoader(LoadConfig()).construct_model(model_config=config, device_config=device)
        check_quantized_moe_compatibility(model_config=config, tp_size=self.ranks, moe_ep_size=1, moe_dp_size=1)
        self._roles[model] = role
        return model

    def load(self, model: Module, weights: Iterable[tuple[str, Tensor]]) -> list[str]:
        warnings = BufferingHandler(capacity=sys.maxsize)
        logging.getLogger("sglang").handlers = [warnings]
        # Some models load in a pool of threads, which would not see the modes of torch that follow the tensors.
        # Others end by decoding a layer in a kernel. If one stops sooner, its parameters are found unfilled.
        with model_role_scope(self._roles[model]), _in_this_thread(), until_gpu_is_needed():
            DefaultModelLoader.load_weights_only(model, iter(weights), _CPU)
        return skipped_in("\n".join(record.getMessage() for record in warnings.buffer))

    def finish(self, model: Module) -> None:
        with model_role_scope(self._roles[model]):
            for layer in list(model.modules()):
                method = getattr(layer, "quant_method", None)
                if hasattr(method, "process_weights_after_loading"):
                    with until_gpu_is_needed():
                        layer.quant_method.process_weights_after_loading(layer)  # type: ignore[union-attr, operator]


@contextmanager
def _in_this_thread() -> Generator[None, None, None]:
    """Has a pool of threads do each task as it is submitted."""

    def submit(pool: Any, task: Any, /, *arguments: Any, **keywords: Any) -> "Future[Any]":
        future: Future[Any] = Future()
        future.set_result(task(*arguments, **keywords))
        return future

    with mock.patch.object(ThreadPoolExecutor, "submit", submit):
        yield


class _Sglang(Loader):
    name = "sglang"
    rename_method = "apply_weight_name_mapper"

    def __init__(self) -> None:
        self._fused_tables = FusedTables()
        logging.getLogger("sglang").addHandler(logging.NullHandler())
        logging.getLogger("sglang").propagate = False

    def classes(self) -> dict[str, list[str]]:
        return {"supported": sorted(ModelRegistry.get_supported_archs())}

    @contextmanager
    def serving(self, launch: Launch) -> Generator[Server, None, None]:
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(CudaOnCpu())
            stack.enter_context(torch.no_grad())
            stack.callback(_shut_down)
            self._fused_tables.restore()
            arguments = ServerArgs(
                **_models_of(launch, scratch),
                skip_tokenizer_init=True,
                trust_remote_code=launch.trust_remote_code,
                tp_size=launch.ranks,
            )
            last_rank = runtime_context.SpawnRanks(world_rank=launch.ranks - 1, gpu_id=0)
            runtime_context.publish(arguments, role="scheduler", ranks=last_rank)
            configs = _model_configs(arguments, launch)
            _join_groups(arguments, launch.ranks)
            _choose_backends(configs)
            stack.enter_context(set_default_torch_dtype(configs[ModelRole.TARGET].dtype))
            yield _SglangServer(configs, launch.ranks)

    def config_classes(self) -> list[Any]:
        return [get_quantization_config(method) for method in QUANTIZATION_METHODS]

    def is_quantizable(self, layer: Module) -> bool:
        return isinstance(layer, linear.LinearBase | FusedMoE | ParallelLMHead)

    def unquantized_method(self, layer: Module) -> Any:
        return UnquantizedLinearMethod() if isinstance(layer, linear.LinearBase) else None

    def split_of(self, layer: Module) -> str:
        return "experts" if isinstance(layer, FusedMoE) else split_by_class(layer, linear)

    def projections_of(self, experts: Module) -> list[str]:
        return ["gate_proj", "up_proj", "down_proj"]  # whatever the checkpoint calls them

    def rules_of(self, mapper: Any) -> list[Rule]:
        """Of each kind, only the longest rule that fits a name applies. So a kind is one rule, with all its pairs."""
        rules: list[Rule] = []
        for kind in ("substr", "prefix", "suffix"):
            pairs = getattr(mapper, f"orig_to_new_{kind}")
            if pairs:
                rules.append((f"longest {kind}", json.dumps(pairs), ""))
        return rules


def _models_of(launch: Launch, scratch: Path) -> dict[str, Any]:
    """Returns the arguments that name the model and any draft model."""
    if not launch.with_draft:
        return {"model_path": launch.folder}
    config = launch.config
    method = eagle_method(config)
    speculation: dict[str, Any] = {"speculative_draft_model_path": launch.folder}
    if draft_block_size(config):
        return speculation | {"model_path": launch.folder, "speculative_algorithm": "DSPARK"}
    return speculation | {
        "model_path": write_target(config, scratch) if method else launch.folder,
        "speculative_algorithm": (method or "eagle").upper(),  # its name for MTP too
        "speculative_num_steps": 1,
        "speculative_eagle_topk": 1,
        "speculative_num_draft_tokens": 2,
    }


def _model_configs(arguments: Any, launch: Launch) -> dict[Any, Any]:
    configs = {ModelRole.TARGET: ModelConfig.from_server_args(arguments)}
    if launch.with_draft:
        configs[ModelRole.DRAFT] = ModelConfig.from_server_args(arguments, launch.folder, is_draft_model=True)
        if len({config.hf_config.architectures[0] for config in configs.values()}) == 1:
            raise NotImplementedError("SGLang has no draft model for this architecture")
    return configs


def _join_groups(arguments: Any, ranks: int) -> None:
    """Takes the place of the last rank, in torch's groups that talk to nobody."""
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    new_group = torch.distributed.new_group
    coordinator = parallel_state.GroupCoordinator.__init__

    def fake_group(members: list[int], **settings: Any) -> Any:
        return new_group(members, backend="fake")

    def without_communicators(group: Any, **settings: Any) -> None:
        switches = {key: False for key in settings if key.startswith("use_")}
        coordinator(group, **settings | switches)

    with (
        mock.patch.object(torch.distributed, "new_group", fake_group),
        mock.patch.object(parallel_state.GroupCoordinator, "__init__", without_communicators),
    ):
        parallel_state.init_distributed_environment(ranks, ranks - 1, local_rank=0, backend="fake")
        parallel_state.initialize_model_parallel()
    initialize_dp_attention(server_args=arguments)


def _choose_backends(configs: dict[Any, Any]) -> None:
    initialize_moe_config()
    initialize_fp8_gemm_config()
    initialize_fp4_gemm_config()
    runtime_context.install_model_execution_configs(resolve_model_execution_configs(configs))
    places = expert_location.compute_initial_expert_location_metadata(configs[ModelRole.TARGET], moe_ep_rank=0)
    expert_location.set_global_expert_location_metadata(places)


def _shut_down() -> None:
    """Forgets a launch, so that the next starts as a new process would."""
    if torch.distributed.is_initialized():
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
    runtime_context.reset_context()


LOADER = _Sglang()
