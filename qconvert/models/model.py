"""One model's architecture, as far as its config and its tensors' names and shapes tell it."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from qconvert.io.json_documents import Json
from qconvert.models import roles
from qconvert.models.census import BASE_MODEL, Architecture, Trait, architectures
from qconvert.models.layer_table import look_up
from qconvert.models.names import BLOCK, experts_of, layer_in
from qconvert.models.renaming import loader_patterns, part_of
from qconvert.models.roles import Role
from qconvert.models.stacks import Stacking, is_stack, stacking_named, stacking_of
from qconvert.schemes.formats import BF16, DENSE, E5M2, Format
from qconvert.schemes.scheme import Scheme

NATIVE_MISTRAL = "params.json"  # stands for a class, since Mistral's own format names none
CONV1D_TYPES = frozenset({"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"})
# Roles that only one architecture's source could tell us.
EXCEPTIONS = {
    "ibert": (re.compile(r""), Role.OTHER),  # its layers are a class of its own, which loaders do not quantize
    "inkling_mm_model": (re.compile(r"audio\.encoder$"), Role.EMBEDDING),
    "wavtokenizer": (re.compile(r"\.(?:scale|shift)$"), Role.EMBEDDING),
}
# Config keys that count the rows of an embedding.
VOCABULARIES = ("vocab_size", "padded_vocab_size", "src_vocab_size", "tgt_vocab_size", "entity_vocab_size")
POSITIONS = ("max_position_embeddings", "n_positions", "max_source_positions", "max_target_positions")


@dataclass(frozen=True)
class Model:
    config: Json
    shapes: Mapping[str, tuple[int, ...]]  # of every weight, by its dense name
    # By name, and by kind, so that repeated layers and experts are judged once.
    _roles: dict[object, Role] = field(default_factory=dict, compare=False, repr=False)
    # What engines have worked out about this model, each under the name of the module that asks.
    caches: dict[str, dict[Any, Any]] = field(default_factory=lambda: defaultdict(dict), compare=False, repr=False)

    @cached_property
    def type(self) -> str:
        return str(self.config.get("model_type") or "")

    @cached_property
    def format(self) -> Format | None:
        """The dtype in which loaders hold the model, if its config says."""
        names = (str(name) for name in self._settings("dtype", "torch_dtype"))
        return next((DENSE[name] for name in names if name in DENSE), None)

    @cached_property
    def architecture(self) -> Architecture | None:
        return architectures().get(self.type)

    @cached_property
    def class_name(self) -> str:
        """The class by which engines choose their code for it, if the config names one."""
        classes = self.config.get("architectures")
        if isinstance(classes, list) and classes:
            return str(classes[0])
        is_plain = not self.type and self.config.keys().isdisjoint(
            ("moe", "vision_encoder", "multimodal", "kv_lora_rank")
        )
        return NATIVE_MISTRAL if is_plain and {"dim", "n_layers", "head_dim"} <= self.config.keys() else ""

    @cached_property
    def base_prefix(self) -> str:
        return self.architecture.prefix if self.architecture else ""

    def transformers_name(self, module: str) -> str | None:
        """What transformers calls this module, if it is known to build it as a linear layer."""
        found = self.architecture and next(look_up(self.architecture.names, module, self.base_prefix), None)
        if not found or not self.architecture:
            return None
        base = "" if self.class_name == self.architecture.base_class else f"{self.base_prefix}."
        return found[0].format(*found[1]).replace(f"{BASE_MODEL}.", base)

    def has(self, trait: Trait) -> bool:
        """Whether the model, or a model inside it, has this trait."""
        return any(trait in part.traits for part in self._parts)

    def count(self, key: str) -> int | None:
        """A positive whole number from the config, or else from that of a model inside it."""
        value = next(self._settings(key), None)
        return value if isinstance(value, int) and value > 0 else None

    @cached_property
    def expert_form(self) -> str:
        """`Architecture.experts`, of the model or else of its language model."""
        return next((part.experts for part in self._parts if part.experts), "")

    @cached_property
    def is_diffusers(self) -> bool:
        return "_class_name" in self.config and not self.type

    @cached_property
    def is_denoiser(self) -> bool:
        return self.is_diffusers or (not self.type and any(roles.DENOISER.search(name) for name in self._matrices))

    @cached_property
    def is_plain_decoder(self) -> bool:
        """Whether transformers is known to load its linear layers as they are, under the names in its files."""
        return self.architecture is not None and Trait.DECODER in self.architecture.traits

    def dequantizes_on_load(self, schemes: Collection[Scheme]) -> bool:
        """Whether a compressed-tensors config should have transformers decode each weight as it reads it.

        Otherwise it decodes at the first call of the whole model, which is too late for architectures that read weights
        while loading or call an encoder first. That way also casts E5M2 to E4M3, and gives BF16 from NVFP4 and MX
        whatever the model's dtype. But it is the only way for mixed schemes, and for layers that are split on load.
        """
        if len(schemes) != 1 or not self.type or self.has(Trait.SPLITS):
            return False
        (scheme,) = schemes
        narrows = scheme.scale_format is not None and self.format not in (None, BF16)
        return not self.is_plain_decoder or narrows or scheme.element == E5M2

    def role(self, name: str) -> Role:
        if name not in self._roles:
            shape, drafts = self.shapes[name], self._first_draft is not None and _layer(name) >= self._first_draft
            kind = BLOCK.sub(".0.", name), shape, drafts
            if kind not in self._roles:
                self._roles[kind] = self._judge(name, shape, drafts)
            self._roles[name] = self._roles[kind]
        return self._roles[name]

    def is_conv1d(self, module: str) -> bool:
        return self._has_conv1d and bool(roles.CONV1D.search(module))

    def stacking(self, name: str) -> Stacking | None:
        """How a tensor of stacked experts lies, or None if nothing settles it."""
        stacking = stacking_of(name, self.shapes, self.required_stacking, self.count("hidden_size"))
        if stacking is Stacking.FLATTENED:
            experts = self.count("moe_num_experts")
            return stacking if experts and self.shapes[name][0] % experts == 0 else None
        return stacking

    @cached_property
    def required_stacking(self) -> Stacking | None:
        """The only form in which loaders take this architecture's dense experts, if there is one."""
        return stacking_named(self.expert_form)

    @cached_property
    def embeddings(self) -> list[str]:
        names = (f"{module}.weight" for module in self._matrices if not BLOCK.search(module))
        return [name for name in names if self.role(name) is Role.EMBEDDING]

    @cached_property
    def absent_heads(self) -> list[str]:
        """Linear modules that a loader may build, though the files hold no weight for them."""
        stored = any(self.role(name) in (Role.HEAD, Role.TIED_HEAD) for name in self._lm_heads)
        heads = [*(self.architecture.heads if self.architecture else ()), *([] if stored else ["lm_head"])]
        return [head for head in dict.fromkeys(heads) if f"{head}.weight" not in self.shapes]

    @cached_property
    def needed_heads(self) -> list[str]:
        """Those of them that this model's own class is certain to build."""
        classes, known = self.config.get("architectures"), self.architecture
        if not known or not isinstance(classes, list) or self._lm_heads:
            return []
        if known.generator in classes:
            # Loaders disagree on the full name of a head that is not at the top.
            return [head for head in known.heads if "." not in head and head in self.absent_heads]
        return ["lm_head"] if not known.heads and any(str(name).endswith("ForCausalLM") for name in classes) else []

    def loader_names(self, modules: Sequence[str]) -> list[str]:
        """Exact names and `re:` patterns that pick out these modules under the names that loaders give them."""
        if not self.type:
            return list(modules)
        listed = set(modules)

        def is_whole(part: str) -> bool:
            others = (name for name in self._names_by_part[part] if name.removesuffix(".weight") not in listed)
            return not any(self.role(name) in roles.LINEAR_TO_LOADERS for name in others)

        loaded = {
            module: name for module in modules if not experts_of(module) and (name := self.transformers_name(module))
        }
        patterns = loader_patterns(modules, is_whole, loaded, self.base_prefix, not self.is_plain_decoder)
        return list(dict.fromkeys((*modules, *patterns)))

    @property
    def notes(self) -> list[str]:
        if not self.type or self.architecture:
            return []
        return [
            f"The architecture {self.type[:60]!r} is unknown, so only layers with the usual names of projections are "
            "quantized. Check the choice with --dry-run, and add to it with --set."
        ]

    def _judge(self, name: str, shape: tuple[int, ...], drafts: bool) -> Role:
        module = name.removesuffix(".weight")
        drafts = drafts or bool(roles.DRAFT.search(module))
        if is_stack(name, shape):
            return Role.DRAFT if drafts else Role.STACKED_EXPERTS
        if len(shape) != 2 or module == name or roles.NORM.search(module):
            return Role.OTHER
        if (exception := EXCEPTIONS.get(self.type)) and exception[0].search(module):
            return exception[1]
        # An embedding has no bias.
        in_block, biased = bool(BLOCK.search(module)), f"{module}.bias" in self.shapes
        if roles.EMBEDDING.search(module) and not biased:
            return Role.EMBEDDING
        if roles.LM_HEAD.search(module) and (not in_block or drafts):
            return Role.TIED_HEAD if self.is_tied else Role.HEAD
        if roles.ROUTER.search(module):
            return Role.ROUTER
        if drafts:
            return Role.DRAFT
        if self._has_towers and roles.TOWER.search(module):
            return Role.VISION
        if self.is_denoiser and roles.BUNDLED.search(module):
            return Role.BUNDLED
        if self.is_conv1d(module):
            return Role.CONV1D
        if roles.SENSITIVE.search(module):
            return Role.SENSITIVE
        if not in_block and (outer := self._judge_outer(module, shape[0], biased)):
            return outer
        if roles.EMBEDDING.search(module):  # a linear layer that does an embedding's job
            return Role.SENSITIVE
        trusted = self.architecture or not self.type or roles.PROJECTION.search(module)
        return Role.LINEAR if trusted else Role.UNKNOWN

    def _judge_outer(self, module: str, rows: int, biased: bool) -> Role | None:
        if roles.TASK_HEAD.search(module):
            return Role.HEAD
        if not roles.PROJECTION.search(module):
            if rows in self._settings(*VOCABULARIES):
                is_head = biased or re.search("decoder|logit|out|lm", module.rpartition(".")[2])
                return (Role.TIED_HEAD if self.is_tied else Role.HEAD) if is_head else Role.EMBEDDING
            if rows in self._settings(*POSITIONS) and not biased:
                return Role.EMBEDDING
        return Role.OUTER if (self.type or self.is_denoiser) and self._blocks else None

    @cached_property
    def _sections(self) -> list[Json]:
        """The config, its language model's, and those of any other model inside it."""
        sections = [self.config]
        for section in sections:
            keys = sorted((key for key in section if isinstance(section[key], dict)), key="text_config".__ne__)
            sections += [section[key] for key in keys if key in ("encoder", "decoder") or _is_subconfig(key)]
        return sections

    def _settings(self, *keys: str) -> Iterator[object]:
        return (section[key] for section in self._sections for key in keys if section.get(key) is not None)

    @cached_property
    def _parts(self) -> list[Architecture]:
        return [architectures()[name] for name in map(str, self._settings("model_type")) if name in architectures()]

    @cached_property
    def is_tied(self) -> bool:
        # Configs omit a key that has its default, which for models with their own code is to tie.
        default = Trait.TIED in self.architecture.traits if self.architecture else bool(self.type)
        return bool(next(self._settings("tie_word_embeddings"), default))

    @cached_property
    def depth(self) -> int | None:
        return self.count("num_hidden_layers")

    @cached_property
    def _first_draft(self) -> int | None:
        """DeepSeek and its kin number their draft layers on from the model's own."""
        keys = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")
        return self.depth if any(map(self.count, keys)) else None

    @cached_property
    def _matrices(self) -> list[str]:
        """Modules that have a matrix, less the experts, which are many and tell nothing more."""
        named = (name for name, shape in self.shapes.items() if len(shape) == 2 and ".experts." not in name)
        return [name.removesuffix(".weight") for name in named if name.endswith(".weight")]

    @cached_property
    def _names_by_part(self) -> Mapping[str | None, list[str]]:
        found = defaultdict(list)
        for name in self.shapes:
            found[part_of(name.removesuffix(".weight"), self.base_prefix)].append(name)
        return found

    @cached_property
    def _blocks(self) -> list[str]:
        return [module for module in self._matrices if BLOCK.search(module)]

    @cached_property
    def _lm_heads(self) -> list[str]:
        outer = (module for module in self._matrices if not BLOCK.search(module))
        return [f"{module}.weight" for module in outer if roles.LM_HEAD.search(module)]

    @cached_property
    def _has_towers(self) -> bool:
        """Not if the towers are the whole model, as in an image encoder or in CLIP."""
        if not self.type:
            return not self.is_denoiser
        return "logit_scale" not in self.shapes and not all(map(roles.TOWER.search, self._blocks))

    @cached_property
    def _has_conv1d(self) -> bool:
        if not CONV1D_TYPES.isdisjoint(map(str, self._settings("model_type"))):
            return True
        # Attention makes three outputs of each input, so this one shape shows which axis is which.
        shapes = (self.shapes[f"{module}.weight"] for module in self._matrices if module.endswith("c_attn"))
        return any(columns == 3 * rows for rows, columns in shapes)


def _is_subconfig(key: str) -> bool:
    return key.endswith("_config") and key not in ("quantization_config", "compression_config")


def _layer(name: str) -> int:
    layer = layer_in(name)
    return layer.number if layer else -1
