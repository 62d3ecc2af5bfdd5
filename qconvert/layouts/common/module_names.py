"""The names under which a config may list a module: the one in the files, and those that loaders give it.

A quantizer lists layers as the loaded model names them, and saves them under their released names. So Mistral 3's
`vision_tower` is listed as `model.vision_tower`, and LLaVA's `language_model.model` as `model.language_model`.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from qconvert.io.json_documents import Json
from qconvert.layouts.common.lazy_model import model_of
from qconvert.models.names import expert_in, experts_of, layer_in

if TYPE_CHECKING:
    from qconvert.models.model import Model

# A denoiser that was merged into one file with the rest of its pipeline has gained this prefix.
DENOISER_PREFIX = "model.diffusion_model."
# Nearly every decoder layer has this one, so its names show what loaders call the layer as a whole.
_USUAL_MEMBER = "self_attn.o_proj"
# A multimodal model stores its head inside the language model, and transformers builds it outside.
_HEAD = "lm_head"
_NESTED_HEAD = f"language_model.{_HEAD}"
# Mixtral and models like it store their experts under other names than transformers builds them with.
_STORED_BLOCK = ".block_sparse_moe."
_LOADED_BLOCK = ".mlp."
_LOADED_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class ModuleNames:
    """The names of one model's modules. Nothing is looked up until some are asked for."""

    def __init__(self, config: Json) -> None:
        self._config = config
        self._names_of_expert_lists: dict[str, list[str]] = {}

    @cached_property
    def _model(self) -> "Model":
        return model_of(self._config)

    def of(self, module: str) -> list[str]:
        """Returns every name of this module, starting with the one given, which is its name in the files."""
        expert = expert_in(module)
        if expert is None or experts_of(module) is None:
            return list(dict.fromkeys([module, *self._in_transformers(module), *self._in_engines(module)]))
        if expert.parent not in self._names_of_expert_lists:  # a layer may have thousands, which are all renamed alike
            self._names_of_expert_lists[expert.parent] = self.of(expert.parent)
        names = []
        for parent in self._names_of_expert_lists[expert.parent]:
            names.append(f"{parent}.{expert.number}.{expert.inner}")
            if expert.inner in _LOADED_PROJECTIONS:
                names.append(f"{parent}.{expert.number}.{_LOADED_PROJECTIONS[expert.inner]}")
        return names

    def _in_transformers(self, module: str) -> list[str]:
        """Returns what the releases of transformers call a module once it is loaded."""
        model = self._model
        name = model.transformers_name(module)
        if name is None:
            if module == _NESTED_HEAD and model.architecture and _HEAD in model.architecture.heads:
                return [_HEAD]
            return self._renamed_with_layer(module)
        # transformers 4 moved a tower into the base model too, but kept the names inside it.
        tower = module.partition(".")[0]
        if name.startswith(f"{model.base_prefix}.{tower}.") and not module.startswith("language_model."):
            return [name, f"{model.base_prefix}.{module}"]
        return [name]

    def _renamed_with_layer(self, module: str) -> list[str]:
        """Returns transformers' names for a module that its table lacks, going by what it calls the module's layer."""
        layer = layer_in(module)
        if layer is None:
            return []
        sibling = self._model.transformers_name(layer.prefix + _USUAL_MEMBER)
        if sibling is None or not sibling.endswith(_USUAL_MEMBER):
            return []
        name = sibling.removesuffix(_USUAL_MEMBER) + layer.inner
        return [name, name.replace(_STORED_BLOCK, _LOADED_BLOCK)]

    def _in_engines(self, module: str) -> list[str]:
        """Returns what the serving engines call a module."""
        # The one import that points up: a config is written for an engine, and may use its names.
        from qconvert.engines.layer_lookup import listed_names

        return listed_names(self._model, module)
