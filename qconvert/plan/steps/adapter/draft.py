"""A merge while it is planned: the config, and what is to be done to each tensor."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field

from qconvert.errors import InputError
from qconvert.inputs.adapter_folder import Adapter
from qconvert.io.header import Tensor
from qconvert.io.json_documents import Json
from qconvert.models.loaded_names import LoadedNames
from qconvert.models.tying import Tie
from qconvert.plan.source import StoredModel
from qconvert.plan.steps.adapter.lora_config import WITH_PEFT
from qconvert.weights.adapter_terms import Term

NAME_THE_BASE = "Name the model that it was trained on"
SAVE_EMBEDDINGS = "Save the adapter again with save_embedding_layers=True"
_LANGUAGE_SECTIONS = ("text_config", "llm_config", "language_config")


def sections_of(config: Json) -> list[Json]:
    """The config, and that of a multimodal model's language model."""
    inner = (config.get(key) for key in _LANGUAGE_SECTIONS)
    return [config, *(section for section in inner if isinstance(section, dict))]


@dataclass
class Edit:
    """What becomes of one tensor. Its values start as `whole`, or else as the base's, and then take the terms."""

    whole: Tensor | None = None  # in the adapter
    shared: Tensor | None = None  # saved under this name, and also the values of any tensor that it is tied to
    terms: list[Term] = field(default_factory=list)
    tied_to: str | None = None  # the base's tensor that has its values, if the base does not store it
    zeros: tuple[int, ...] | None = None  # its shape, if the base has no such tensor and it starts as zeros


class Draft:
    def __init__(self, source: StoredModel, adapter: Adapter) -> None:
        self.source = source
        self.adapter = adapter
        self.model = source.model
        self.names = LoadedNames(source.model)
        self.config = copy.deepcopy(source.checkpoint.config)
        self.class_name = source.model.class_name
        self.edits = defaultdict[str, Edit](Edit)
        self.ties = list[Tie]()
        self.head = set[str]()  # the tensors of a task's head, which may be new or have a new shape
        self.dropped = set[str]()
        self.notes = list[str]()

    @property
    def sections(self) -> list[Json]:
        return sections_of(self.config)

    def set(self, key: str, value: object) -> None:
        """Sets a dotted key. Older multimodal configs have the language model's keys at the top."""
        *path, last = key.split(".")
        section = self.config
        for step in path:
            section = section.get(step, section)
        section[last] = value

    def misfit(self, problem: str, mend: str = NAME_THE_BASE) -> InputError:
        return InputError(f"{self.adapter.label} does not fit {self.source.checkpoint.label}: {problem}. {mend}.")

    def lookup(self, name: str) -> str | None:
        """The merged model's tensor for one of transformers' parameters, if it has one."""
        found = self.names.stored(name)
        if len(found) > 1:
            raise self.misfit(f"it changes {name}, and the model has several such tensors")
        if found:
            return next(iter(found))
        spellings = {self.names.common(name)}
        spellings |= {self.names.common(form.name) for rule, _ in self.names.instances(name) for form in rule.saved}
        absent = (*self.head, *(member for tie in self.ties for member in tie.names))
        return next((each for each in absent if self.names.common(each) in spellings), None)

    def find(self, name: str) -> str:
        if found := self.lookup(name):
            return found
        if any(rule.saved for rule, _ in self.names.instances(name)) and self._has_layer_of(name):
            raise self.misfit(f"it changes {name}, which transformers makes by rearranging other tensors", WITH_PEFT)
        raise self.misfit(f"it changes {name}, and the model has none")

    def _has_layer_of(self, name: str) -> bool:
        settings = self.names.settings(self.config)
        return any(
            all(index < (settings.size(count) or 0) for count, index in zip(rule.counts, indices, strict=False))
            for rule, indices in self.names.instances(name)
        )
