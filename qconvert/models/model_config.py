"""What a model's config alone says of it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from qconvert.io.json_documents import Json
from qconvert.models.census import BASE_MODEL, Architecture, Trait, architectures
from qconvert.models.layer_table import look_up
from qconvert.models.stacks import Stacking, stacking_named
from qconvert.schemes.formats import BF16, DENSE, E5M2, Format
from qconvert.schemes.scheme import Scheme

NATIVE_MISTRAL = "params.json"  # stands for a class, since Mistral's own format names none
# In that format, the keys that a plain decoder has, and those that only other kinds of model have.
_MISTRAL_KEYS = frozenset({"dim", "n_layers", "head_dim"})
_MISTRAL_VARIANT_KEYS = frozenset({"moe", "vision_encoder", "multimodal", "kv_lora_rank"})
_DRAFT_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "num_mtp_modules")


@dataclass(frozen=True)
class ModelConfig:
    """A config, with what transformers' table of architectures adds to it. `Model` adds the tensors."""

    config: Json

    @cached_property
    def type(self) -> str:
        """Its `model_type`, or "" if it has none."""
        return str(self.config.get("model_type") or "")

    @cached_property
    def format(self) -> Format | None:
        """The dtype in which loaders hold the model, if its config says."""
        names = (str(name) for name in self._settings("dtype", "torch_dtype"))
        return next((DENSE[name] for name in names if name in DENSE), None)

    @cached_property
    def architecture(self) -> Architecture | None:
        """What transformers does with this model type. None if it does not have it."""
        return architectures().get(self.type)

    @cached_property
    def class_name(self) -> str:
        """The class by which engines choose their code for it, or "" if the config names none."""
        classes = self.config.get("architectures")
        if isinstance(classes, list) and classes:
            return str(classes[0])
        is_plain_mistral = _MISTRAL_KEYS.issubset(self.config) and _MISTRAL_VARIANT_KEYS.isdisjoint(self.config)
        return NATIVE_MISTRAL if is_plain_mistral and not self.type else ""

    @cached_property
    def base_prefix(self) -> str:
        """The front of the base model's names, such as `model`, or "" if it is unknown."""
        return self.architecture.prefix if self.architecture else ""

    @cached_property
    def depth(self) -> int | None:
        """How many repeated layers it has, without draft layers."""
        return self.count("num_hidden_layers")

    @cached_property
    def first_draft_layer(self) -> int | None:
        """The number of its first draft layer, if it numbers them on from its other layers, as DeepSeek does."""
        return self.depth if any(map(self.count, _DRAFT_COUNT_KEYS)) else None

    @cached_property
    def is_tied(self) -> bool:
        """Whether its head is tied to its embedding."""
        # Configs omit a key that has its default, which for models with their own code is to tie.
        default = Trait.TIED in self.architecture.traits if self.architecture else bool(self.type)
        return bool(next(self._settings("tie_word_embeddings"), default))

    @cached_property
    def is_diffusers(self) -> bool:
        """Whether it is a model of the diffusers library."""
        return "_class_name" in self.config and not self.type

    @cached_property
    def is_plain_decoder(self) -> bool:
        """Whether transformers is known to load its linear layers as they are, under the names in its files."""
        return self.architecture is not None and Trait.DECODER in self.architecture.traits

    @cached_property
    def is_text_decoder(self) -> bool:
        """Whether its class is a decoder-only language model, alone or behind other towers."""
        if self.config.get("is_encoder_decoder"):
            return False
        if self.class_name.endswith(("ForCausalLM", "LMHeadModel")):
            return True
        return self.class_name.endswith("ForConditionalGeneration") and "vision_config" in self.config

    @cached_property
    def expert_form(self) -> str:
        """`Architecture.experts` of the model, or else of the first model inside it that has experts."""
        return next((submodel.experts for submodel in self._submodels if submodel.experts), "")

    @cached_property
    def required_stacking(self) -> Stacking | None:
        """The only form in which loaders take this architecture's dense experts, if there is one."""
        return stacking_named(self.expert_form)

    @property
    def notes(self) -> list[str]:
        """What a user who quantizes it should know."""
        if not self.type or self.architecture:
            return []
        return [
            f"The architecture {self.type[:60]!r} is unknown, so only layers with the usual names of projections are "
            "quantized, and those that an engine is known to quantize. Check the choice with --dry-run, and add to it "
            "with --set."
        ]

    def has(self, trait: Trait) -> bool:
        """Whether the model, or a model inside it, has this trait."""
        return any(trait in submodel.traits for submodel in self._submodels)

    def count(self, key: str) -> int | None:
        """Returns a positive whole number from the config, or else from that of a model inside it."""
        value = next(self._settings(key), None)
        return value if isinstance(value, int) and value > 0 else None

    def transformers_name(self, module: str) -> str | None:
        """Returns what transformers calls this module, if it is known to build it as a linear layer."""
        if self.architecture is None:
            return None
        for template, numbers in look_up(self.architecture.names, module, self.base_prefix):
            base = "" if self.class_name == self.architecture.base_class else f"{self.base_prefix}."
            return template.format(*numbers).replace(f"{BASE_MODEL}.", base)
        return None

    def dequantizes_on_load(self, schemes: Collection[Scheme]) -> bool:
        """Whether a compressed-tensors config should have transformers decode each weight as it reads it.

        Otherwise it decodes at the first call of the whole model, which is too late for architectures that read weights
        while loading or call an encoder first. That way also casts E5M2 to E4M3, and gives BF16 from NVFP4 and MX
        whatever the model's dtype. But it is the only way for mixed schemes, and for layers that are split on load.
        """
        if len(schemes) != 1 or not self.type or self.has(Trait.SPLITS):
            return False
        (scheme,) = schemes
        changes_dtype = scheme.scale_format is not None and self.format not in (None, BF16)
        return not self.is_plain_decoder or changes_dtype or scheme.element == E5M2

    def _settings(self, *keys: str) -> Iterator[object]:
        """Yields each value that these keys have, in the config and then in those of the models inside it."""
        for section in self._sections:
            for key in keys:
                if section.get(key) is not None:
                    yield section[key]

    @cached_property
    def _sections(self) -> list[Json]:
        """The config, its language model's, and those of any other model inside it."""
        sections = [self.config]
        for section in sections:  # the list grows, so inner sections are searched too
            keys = [key for key, value in section.items() if isinstance(value, dict) and _is_submodel_key(key)]
            keys.sort(key=lambda key: key != "text_config")
            sections += [section[key] for key in keys]
        return sections

    @cached_property
    def _submodels(self) -> list[Architecture]:
        """The architectures of the model and of those inside it, as far as transformers has them."""
        model_types = map(str, self._settings("model_type"))
        return [architectures()[name] for name in model_types if name in architectures()]


def _is_submodel_key(key: str) -> bool:
    if key in ("encoder", "decoder"):
        return True
    return key.endswith("_config") and key not in ("quantization_config", "compression_config")
