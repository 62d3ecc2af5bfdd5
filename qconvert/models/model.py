"""One model's architecture, as far as its config and its tensors' names and shapes tell it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from qconvert.checkpoint.documents import Json
from qconvert.models.roles import NAMED_ROLES, Role
from qconvert.schemes.formats import DENSE, Format

CONV1D_TYPES = frozenset({"gpt2", "openai-gpt", "imagegpt"})
INTERLEAVED_TYPES = frozenset({"gpt_oss"})
STACKED_TYPES = {"llama4": "transposed", "llama4_text": "transposed", "gpt_oss": "interleaved"}
# A stack's last name, and the per-expert projections that it holds.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stacking(Enum):
    PLAIN = "plain"  # [experts, outputs, inputs], the gate's rows first
    TRANSPOSED = "transposed"  # [experts, inputs, outputs]
    INTERLEAVED = "interleaved"  # transposed, with the gate's and the up projection's outputs alternating


@dataclass(frozen=True)
class Model:
    config: Json
    shapes: Mapping[str, tuple[int, ...]]  # of every weight, by its dense name

    @cached_property
    def type(self) -> str:
        return str(self.config.get("model_type") or "")

    @cached_property
    def format(self) -> Format | None:
        """The dtype in which loaders hold the model, if its config says."""
        nested = self.config.get("text_config")
        sections = (self.config, nested if isinstance(nested, dict) else {})
        names = (str(section.get(key)) for section in sections for key in ("dtype", "torch_dtype"))
        return next((DENSE[name] for name in names if name in DENSE), None)

    def role(self, name: str) -> Role:
        shape = self.shapes[name]
        if len(shape) == 3 and name.rpartition(".")[2] in STACKS:
            return Role.STACKED_EXPERTS
        if len(shape) != 2 or not name.endswith(".weight"):
            return Role.OTHER
        module = name.removesuffix(".weight")
        role = next((role for pattern, role in NAMED_ROLES if pattern.search(module)), Role.LINEAR)
        if role is Role.HEAD and self.config.get("tie_word_embeddings"):
            return Role.TIED_HEAD
        return Role.CONV1D if role is Role.LINEAR and self.type in CONV1D_TYPES else role

    def stacking(self, name: str) -> Stacking | None:
        """How a tensor of stacked experts lies, or None if nothing settles it."""
        parent = name.rpartition(".")[0]
        gate_up, down = self.shapes.get(f"{parent}.gate_up_proj", ()), self.shapes.get(f"{parent}.down_proj", ())
        if len(gate_up) != 3 or len(down) != 3:
            return None
        if gate_up == (down[0], 2 * down[2], down[1]):
            return Stacking.PLAIN
        if gate_up == (down[0], down[2], 2 * down[1]):
            interleaved = self.type in INTERLEAVED_TYPES or f"{parent}.gate_up_proj_bias" in self.shapes
            return Stacking.INTERLEAVED if interleaved else Stacking.TRANSPOSED
        return None

    @property
    def required_stacking(self) -> Stacking | None:
        """The only form in which loaders take this architecture's dense experts, if there is one."""
        return Stacking(STACKED_TYPES[self.type]) if self.type in STACKED_TYPES else None

    @property
    def absent_heads(self) -> list[str]:
        """Linear modules that a loader builds, though the files hold no weight for them."""
        return [] if "lm_head.weight" in self.shapes else ["lm_head"]

    @property
    def needed_heads(self) -> list[str]:
        """Those of them that this model's own class is certain to build."""
        return self.absent_heads if "ForCausalLM" in str(self.config.get("architectures")) else []

    def loader_names(self, modules: Sequence[str]) -> list[str]:
        """Exact names and `re:` patterns that pick out these modules under the names that loaders give them."""
        return list(modules)

    @property
    def notes(self) -> list[str]:
        return []
