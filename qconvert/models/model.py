"""One model's architecture, as far as its config and its tensors' names and shapes tell it."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from qconvert.models import roles
from qconvert.models.model_config import ModelConfig
from qconvert.models.names import BLOCK, experts_of, layer_in
from qconvert.models.renaming import loader_patterns, part_of
from qconvert.models.roles import Role
from qconvert.models.stacks import Stacking, is_stack, stacking_of

CONV1D_TYPES = frozenset({"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"})
# Roles that only one architecture's source could tell us: by model type, a pattern for modules and their role.
EXCEPTIONS = {
    "ibert": (re.compile(r""), Role.OTHER),  # its layers are a class of its own, which loaders do not quantize
    "inkling_mm_model": (re.compile(r"audio\.encoder$"), Role.EMBEDDING),
    "wavtokenizer": (re.compile(r"\.(?:scale|shift)$"), Role.EMBEDDING),
}
# Config keys that count the rows of an embedding.
VOCABULARIES = ("vocab_size", "padded_vocab_size", "src_vocab_size", "tgt_vocab_size", "entity_vocab_size")
POSITIONS = ("max_position_embeddings", "n_positions", "max_source_positions", "max_target_positions")
# In the last name of a matrix that has a row for each token: it is a head, and no embedding.
_HEAD_WORD = re.compile("decoder|logit|out|lm")


@dataclass(frozen=True)
class Model(ModelConfig):
    """A config with the shapes of its weights. Its main job is to tell each weight's role."""

    shapes: Mapping[str, tuple[int, ...]]  # of every weight, by its dense name

    @cached_property
    def caches(self) -> dict[str, dict[Any, Any]]:
        """What engines have worked out about it, each under the name of the module that asks."""
        return defaultdict(dict)

    def role(self, name: str) -> Role:
        """Returns what a weight is. Repeated layers and experts are judged once."""
        known = self._roles
        if name not in known:
            shape = self.shapes[name]
            is_draft = self._is_numbered_as_draft(name)
            kind = BLOCK.sub(".0.", name), shape, is_draft
            if kind not in known:
                known[kind] = self._judge(name, shape, is_draft)
            known[name] = known[kind]
        return known[name]

    def is_in_draft(self, module: str) -> bool:
        """Whether a module lies in a draft layer, whatever its role there."""
        return self._is_numbered_as_draft(module) or bool(roles.DRAFT.search(module))

    def is_conv1d(self, module: str) -> bool:
        """Whether a module is one of GPT-2's Conv1D layers, whose weight lies [inputs, outputs]."""
        return self._has_conv1d and bool(roles.CONV1D.search(module))

    def stacking(self, name: str) -> Stacking | None:
        """Returns how a tensor of stacked experts lies, or None if nothing settles it."""
        stacking = stacking_of(name, self.shapes, self.required_stacking, self.count("hidden_size"))
        if stacking is Stacking.FLATTENED:
            experts = self.count("moe_num_experts")
            if not experts or self.shapes[name][0] % experts:
                return None
        return stacking

    @cached_property
    def is_denoiser(self) -> bool:
        """Whether it is a diffusion model: one of diffusers', or a file with no config that has such a one's names."""
        if self.is_diffusers:
            return True
        return not self.type and any(map(roles.DENOISER.search, self._matrices))

    @cached_property
    def has_draft(self) -> bool:
        """Whether it holds draft layers, for speculative decoding."""
        return any(self.role(f"{module}.weight") is Role.DRAFT for module in self._matrices)

    @cached_property
    def embeddings(self) -> list[str]:
        """The names of the embeddings that lie outside the repeated layers."""
        names = (f"{module}.weight" for module in self._outer_matrices)
        return [name for name in names if self.role(name) is Role.EMBEDDING]

    @cached_property
    def absent_heads(self) -> list[str]:
        """Linear modules that a loader may build, though the files hold no weight for them."""
        heads = list(self.architecture.heads) if self.architecture else []
        if not any(self.role(name) in (Role.HEAD, Role.TIED_HEAD) for name in self._lm_heads):
            heads.append("lm_head")
        return [head for head in dict.fromkeys(heads) if f"{head}.weight" not in self.shapes]

    @cached_property
    def needed_heads(self) -> list[str]:
        """Those of `absent_heads` that this model's class is certain to build."""
        classes = self.config.get("architectures")
        architecture = self.architecture
        if not architecture or not isinstance(classes, list) or self._lm_heads:
            return []
        if architecture.generator in classes:
            # Loaders disagree on the full name of a head that is not at the top.
            return [head for head in architecture.heads if "." not in head and head in self.absent_heads]
        is_causal = any(str(name).endswith("ForCausalLM") for name in classes)
        return ["lm_head"] if is_causal and not architecture.heads else []

    def loader_names(self, modules: Sequence[str]) -> list[str]:
        """Returns exact names and `re:` patterns that pick out these modules under the names that loaders give them."""
        if not self.type:
            return list(modules)
        listed = set(modules)

        def is_whole(part: str) -> bool:
            others = (name for name in self._names_by_part[part] if name.removesuffix(".weight") not in listed)
            return not any(self.role(name) in roles.LINEAR_TO_LOADERS for name in others)

        loaded_names = {}
        for module in modules:
            name = None if experts_of(module) else self.transformers_name(module)
            if name:
                loaded_names[module] = name
        patterns = loader_patterns(
            modules,
            is_whole=is_whole,
            loaded_names=loaded_names,
            base_prefix=self.base_prefix,
            may_be_renamed=not self.is_plain_decoder,
        )
        return list(dict.fromkeys([*modules, *patterns]))

    def _is_numbered_as_draft(self, name: str) -> bool:
        if self.first_draft_layer is None:
            return False
        layer = layer_in(name)
        return layer is not None and layer.number >= self.first_draft_layer

    def _judge(self, name: str, shape: tuple[int, ...], is_draft: bool) -> Role:
        """Returns the role of any tensor. `is_draft` says whether its layer's number makes it a draft layer's."""
        module = name.removesuffix(".weight")
        is_draft = is_draft or bool(roles.DRAFT.search(module))
        if is_stack(name, shape):
            return Role.DRAFT if is_draft else Role.STACKED_EXPERTS
        if len(shape) != 2 or module == name or roles.NORM.search(module):
            return Role.OTHER
        if self.type in EXCEPTIONS:
            pattern, role = EXCEPTIONS[self.type]
            if pattern.search(module):
                return role
        return self._judge_matrix(module, shape[0], is_draft)

    def _judge_matrix(self, module: str, rows: int, is_draft: bool) -> Role:
        """Returns the role of a module's matrix. The first sign that it shows decides."""
        in_block = bool(BLOCK.search(module))
        has_bias = f"{module}.bias" in self.shapes
        if roles.EMBEDDING.search(module) and not has_bias:  # an embedding has none
            return Role.EMBEDDING
        if roles.LM_HEAD.search(module) and (not in_block or is_draft):
            return self._head_role
        if roles.ROUTER.search(module):
            return Role.ROUTER
        if is_draft:
            return Role.DRAFT
        if self._has_towers and roles.TOWER.search(module):
            return Role.VISION
        if self.is_denoiser and roles.BUNDLED.search(module):
            return Role.BUNDLED
        if self.is_conv1d(module):
            return Role.CONV1D
        if roles.SENSITIVE.search(module):
            return Role.SENSITIVE
        outer_role = None if in_block else self._judge_outer(module, rows, has_bias)
        if outer_role:
            return outer_role
        if roles.EMBEDDING.search(module):  # a linear layer that does an embedding's job
            return Role.SENSITIVE
        is_trusted = self.architecture or not self.type or roles.PROJECTION.search(module)
        return Role.LINEAR if is_trusted else Role.UNKNOWN

    def _judge_outer(self, module: str, rows: int, has_bias: bool) -> Role | None:
        """Returns the role of a matrix outside the repeated layers, or None if its place tells nothing."""
        if roles.TASK_HEAD.search(module):
            return Role.HEAD
        if not roles.PROJECTION.search(module):
            if rows in self._settings(*VOCABULARIES):
                is_head = has_bias or _HEAD_WORD.search(module.rpartition(".")[2])
                return self._head_role if is_head else Role.EMBEDDING
            if rows in self._settings(*POSITIONS) and not has_bias:
                return Role.EMBEDDING
        if (self.type or self.is_denoiser) and self._block_matrices:
            return Role.OUTER
        return None

    @property
    def _head_role(self) -> Role:
        return Role.TIED_HEAD if self.is_tied else Role.HEAD

    @cached_property
    def _roles(self) -> dict[object, Role]:
        """The roles that have been judged, by name and by kind."""
        return {}

    @cached_property
    def _matrices(self) -> list[str]:
        """The modules that have a matrix, less the experts, which are many and tell nothing more."""
        names = (name for name, shape in self.shapes.items() if len(shape) == 2 and ".experts." not in name)
        return [name.removesuffix(".weight") for name in names if name.endswith(".weight")]

    @cached_property
    def _block_matrices(self) -> list[str]:
        return [module for module in self._matrices if BLOCK.search(module)]

    @cached_property
    def _outer_matrices(self) -> list[str]:
        return [module for module in self._matrices if not BLOCK.search(module)]

    @cached_property
    def _lm_heads(self) -> list[str]:
        """The stored weights that have a language model's head's name."""
        return [f"{module}.weight" for module in self._outer_matrices if roles.LM_HEAD.search(module)]

    @cached_property
    def _names_by_part(self) -> Mapping[str | None, list[str]]:
        """The weights' names, by their `renaming.part_of`."""
        names = defaultdict(list)
        for name in self.shapes:
            names[part_of(name.removesuffix(".weight"), self.base_prefix)].append(name)
        return names

    @cached_property
    def _has_towers(self) -> bool:
        """Whether a tower's name marks a side part. It does not where towers are the whole model, as in CLIP."""
        if not self.type:
            return not self.is_denoiser
        return "logit_scale" not in self.shapes and not all(map(roles.TOWER.search, self._block_matrices))

    @cached_property
    def _has_conv1d(self) -> bool:
        if not CONV1D_TYPES.isdisjoint(map(str, self._settings("model_type"))):
            return True
        # Attention makes three outputs of each input, so this one shape shows which axis is which.
        shapes = (self.shapes[f"{module}.weight"] for module in self._matrices if module.endswith("c_attn"))
        return any(columns == 3 * rows for rows, columns in shapes)
