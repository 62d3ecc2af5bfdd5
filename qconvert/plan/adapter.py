"""A source with a LoRA adapter laid over it. Nothing is merged here: a weight says what to add as it is read."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import chain

from qconvert.errors import InputError
from qconvert.layouts.peft import Lora, read_lora
from qconvert.layouts.settings import NESTED
from qconvert.layouts.terms import LowRank, Update
from qconvert.layouts.weight import Weight, Weights, dense
from qconvert.models.expected import common_name
from qconvert.models.roles import LM_HEAD, Role
from qconvert.plan.source import StoredModel
from qconvert.storage.adapter import CONFIG, WEIGHTS, Adapter
from qconvert.storage.header import Tensor
from qconvert.storage.origin import Folder

TIED = "tie_word_embeddings"
_TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")


def adapted(source: StoredModel, adapter: Adapter) -> StoredModel:
    """The model that PEFT's `merge_and_unload` gives."""
    merge, checkpoint = _Merge(source, adapter), source.checkpoint
    pairs, whole = read_lora(adapter)
    for name, tensor in whole.items():
        merge.replace(name, tensor)
    for module, lora in pairs.items():
        merge.add(module, lora)
    is_beside = isinstance(origin := checkpoint.origin, Folder) and origin.path == adapter.folder.path
    if not is_beside and any(adapter.folder.size(file) for file in _TEXT_FILES):
        merge.notes["The adapter's folder has a tokenizer too, and the source's is the one that is used."] = None
    checkpoint = replace(
        checkpoint,
        config=merge.config,
        overlay=merge.overlay,
        excluded=checkpoint.excluded | ({CONFIG, WEIGHTS} if is_beside else set()),
        findings=[each for each in checkpoint.findings if not (is_beside and each.subject == WEIGHTS)],
    )
    reading = replace(source.reading, weights=Weights({**source.reading.weights.stored, **merge.changed}))
    return replace(source, checkpoint=checkpoint, reading=reading, notes=[*source.notes, *merge.notes])


class _Merge:
    def __init__(self, source: StoredModel, adapter: Adapter) -> None:
        self.source, self.adapter, self.model = source, adapter, source.model
        self.config, self.overlay = source.checkpoint.config, dict(source.checkpoint.overlay)
        self.changed, self.notes = dict[str, Weight](), dict[str, None]()
        self.names = defaultdict[str, set[str]](set)  # the source's, by what they share with transformers' own
        for name in source.reading.weights:
            loaded = self.model.transformers_name(name.removesuffix(".weight")) if name.endswith(".weight") else None
            for each in (name, *([f"{loaded}.weight"] if loaded else ())):
                self.names[self._common(each)].add(name)
        self.embedding, self.head = self._tied_pair()
        self.tied = {self.embedding, self.head} - {""}  # until the adapter parts them
        # PEFT saves a copy of an embedding that has LoRA, and of its head, which stay one tensor.
        saved = adapter.config.get("modules_to_save")
        is_kept_tied = adapter.config.get("ensure_weight_tying") or not isinstance(saved, list)
        self.trained = () if is_kept_tied else tuple(f"{name}.weight" for name in saved or ())

    def _common(self, name: str) -> str:
        return common_name(name, self.model.base_prefix)

    def _tied_pair(self) -> tuple[str, str]:
        """The embedding and the head that is tied to it, if there is such a pair."""
        model, vocabulary = self.model, self.model.count("vocab_size")
        tables = (name for name, shape in model.shapes.items() if len(shape) == 2 and shape[0] == vocabulary)
        embedding = next((name for name in tables if model.role(name) is Role.EMBEDDING), "")
        stored = (name for name in model.shapes if LM_HEAD.search(name.removesuffix(".weight")))
        heads = chain(
            (n for n in stored if model.role(n) is Role.TIED_HEAD), (f"{n}.weight" for n in model.absent_heads)
        )
        head = next(heads, "")
        return (embedding, head) if embedding and head and model.is_tied else ("", "")

    def _misfit(self, problem: str) -> InputError:
        return InputError(f"{self.adapter.label} does not fit {self.source.checkpoint.label}: {problem}.")

    def _find(self, name: str) -> str:
        found = {name} if name in self.model.shapes else self.names.get(self._common(name), set())
        if not found and self.head and self._common(name) == self._common(self.head):
            return self.head
        if len(found) != 1:
            raise self._misfit(f"it changes {name}, and the model has {'several such tensors' if found else 'none'}")
        return next(iter(found))

    def _weight(self, name: str) -> Weight:
        held = self.changed.get(name) or self.source.reading.weights[name]
        return held if held.update else held._replace(update=Update("" if held.scheme else held.data.tensor.dtype))

    def _sharing(self, name: str) -> list[str]:
        """The stored weights that are this one."""
        return sorted(self.tied & self.model.shapes.keys()) if name in self.tied else [name]

    def _untie(self) -> None:
        self.tied, self.config = set(), self.config | {TIED: False}
        if isinstance(nested := self.config.get(NESTED), dict):
            self.config[NESTED] = nested | {TIED: False}
        if self.head not in self.model.shapes:
            table = self._weight(self.embedding)
            if table.scheme:
                raise self._misfit(f"it unties the head from {table.name}, which is quantized; dequantize it first")
            extent = self.source.checkpoint.extent(table.name)
            self.overlay[self.head] = extent._replace(name=self.head, stored_as=table.name, digest=None)
            self.changed[self.head] = dense(table.data.tensor._replace(name=self.head))._replace(update=table.update)
        self.notes[f"The adapter trained {self.head} apart from {self.embedding}, so they are no longer tied."] = None

    def replace(self, name: str, tensor: Tensor) -> None:
        if (found := self._find(name)) in self.tied and name.endswith(self.trained):
            self._untie()
        for each in self._sharing(found):
            if (old := self._weight(each)).shape != tensor.shape:
                raise self._misfit(f"its {name} is {list(tensor.shape)}, and the model's is {list(old.shape)}")
            new = dense(tensor._replace(name=each))
            if bool(new.format) != bool(old.format) or (not new.format and tensor.dtype != old.data.tensor.dtype):
                raise self._misfit(f"its {name} is {tensor.dtype}, and the model's is {old.data.tensor.dtype}")
            self.overlay[each] = self.adapter.extent(tensor.name, each)
            self.changed[each] = new._replace(update=old.update if new.format else None)

    def add(self, module: str, lora: Lora) -> None:
        if (found := self._find(f"{module}.weight")) in self.tied:
            self.notes[f"The head is tied to {self.embedding}, so a merge changes both, as PEFT's does."] = None
        a, b, magnitude = (each and self._brought(each) for each in lora[:3])
        assert a
        assert b
        for name in self._sharing(found):
            weight = self._weight(name)
            assert weight.update
            outputs, inputs = b.shape[0], a.shape[1:]
            turned = lora.is_embedding or self.model.is_conv1d(weight.module)
            if not self.model.architecture and self.adapter.config.get("fan_in_fan_out"):
                turned = True
            fits = weight.shape == ((*inputs, outputs) if turned else (outputs, *inputs)) and len(weight.shape) != 3
            if not (fits and weight.format) or (magnitude and math.prod(magnitude.shape) != outputs):
                shapes = f"takes {list(inputs)} to {outputs:,}, and the model's {name} is {list(weight.shape)}"
                raise self._misfit(f"its LoRA for {module} {shapes}")
            terms = *weight.update.terms, LowRank(a, b, magnitude, lora.scale, turned)
            self.changed[name] = weight._replace(update=weight.update._replace(terms=terms))

    def _brought(self, tensor: Tensor) -> Tensor:
        name = f"{tensor.name} of the adapter"
        self.overlay[name] = self.adapter.extent(tensor.name, name)
        return tensor._replace(name=name)
