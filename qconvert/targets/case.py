"""A checkpoint, reduced to the few facts that decide whether an engine loads it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from qconvert.checkpoint.documents import Json
from qconvert.layouts.weight import Activations, Weight
from qconvert.models.fusion import experts_of, scale_set
from qconvert.models.model import Model
from qconvert.models.roles import Role
from qconvert.schemes.formats import E4M3, E5M2
from qconvert.schemes.scheme import Scheme

# Under tensor parallelism vLLM splits these along their inputs, keeps these whole, and splits the rest along outputs.
INPUT_SPLIT = frozenset(
    {"o_proj", "down_proj", "out_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "fc_out", "w2", "wo", "wo_b"}
)
REPLICATED = frozenset({"q_a_proj", "kv_a_proj_with_mqa", "wq_a", "wkv_a_with_mqa", "wkv"})
KEYS_AND_VALUES = frozenset({"k_proj", "v_proj", "wk", "wv"})
# The last part of a fused layer may end in a short block.
LAST_FUSED = frozenset({"v_proj", "wv", "value", "kv_a_proj_with_mqa", "wkv_a_with_mqa", "wkv", "in_proj_z"})
FIRST_FUSED = frozenset({"q_proj", "gate_proj", "w1", "wq", "query", "q_a_proj", "wq_a", "in_proj_qkv"})


@dataclass(frozen=True)
class Layer:
    """One for all the layers that have its last name, role and shape."""

    name: str
    role: Role
    rows: int
    columns: int

    @property
    def leaf(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def precedes_another(self) -> bool:
        """Whether vLLM puts another layer's rows after its own."""
        return self.leaf in FIRST_FUSED or (scale_set(self.name) != self.name and self.leaf not in LAST_FUSED)


@dataclass(frozen=True)
class Setting:
    """What holds for the whole checkpoint."""

    model: Model
    ranks: int
    schemes: frozenset[Scheme]
    expert_schemes: frozenset[Scheme | None]  # None for experts that stay dense
    skips: bool  # some linear layer that is quantized by default stays dense
    stacks: bool  # some experts are stored stacked
    decoded: bool  # the config has transformers decode each weight as it reads it
    frozen: bool  # its quantization_status, as older releases left it
    one_file: bool


@dataclass(frozen=True)
class Case:
    """The weights that are stored in one way."""

    setting: Setting
    scheme: Scheme
    activations: Activations
    experts: bool  # stored one by one
    packed: bool  # it has no tensor named `weight`
    scale_name: str
    layers: Sequence[Layer]

    @property
    def model(self) -> Model:
        return self.setting.model

    @property
    def is_fp8(self) -> bool:
        return self.scheme.element in (E4M3, E5M2) and self.scheme.scale_format is None

    @property
    def is_fp8_block(self) -> bool:
        return self.is_fp8 and None not in self.scheme.block

    def first(self, test: Callable[[Layer], object]) -> str | None:
        return next((layer.name for layer in self.layers if test(layer)), None)

    def cuts_block(self, layer: Layer) -> bool:
        """Whether tensor parallelism would cut through the weights under one scale."""
        ranks, (height, width) = self.setting.ranks, self.scheme.block
        if ranks == 1 or layer.leaf in REPLICATED:
            return False
        if layer.leaf in INPUT_SPLIT:
            return layer.columns % (ranks * (width or 1)) != 0
        if layer.leaf in KEYS_AND_VALUES:  # with fewer heads than ranks, each head is repeated
            ranks = min(ranks, self.model.count("num_key_value_heads") or ranks)
        return layer.rows % (ranks * (height or 1)) != 0


def cases_of(
    weights: Sequence[Weight], model: Model, ranks: int, stored: Json | None, one_file: bool
) -> tuple[Setting, list[Case]]:
    kinds: dict[tuple[Scheme, Activations, bool, bool, str], dict[object, Layer]] = defaultdict(dict)
    expert_schemes, skips, stacks = set(), False, False
    for weight in weights:
        name, scheme = weight.name, weight.scheme
        role = model.role(name) if name in model.shapes else Role.LINEAR  # else it was split from a stack
        experts = role is Role.LINEAR and experts_of(name) is not None
        if experts:
            expert_schemes.add(scheme)
        skips |= role is Role.LINEAR and scheme is None
        stacks |= role is Role.STACKED_EXPERTS
        if scheme:
            scale_name = weight.scale.tensor.name.rpartition(".")[2] if weight.scale else ""
            layers = kinds[scheme, weight.activations, experts, weight.data.tensor.name != name, scale_name]
            if (key := (weight.module.rpartition(".")[2], role, weight.shape)) not in layers:
                layers[key] = Layer(weight.module, role, *weight.geometry[1:])
    schemes = frozenset(kind[0] for kind in kinds)
    decoded = model.dequantizes_on_load(schemes) if stored is None else stored.get("dequantize") is True
    frozen = (stored or {}).get("quantization_status") == "frozen"
    setting = Setting(model, ranks, schemes, frozenset(expert_schemes), skips, stacks, decoded, frozen, one_file)
    return setting, [Case(setting, *kind, list(layers.values())) for kind, layers in kinds.items()]
