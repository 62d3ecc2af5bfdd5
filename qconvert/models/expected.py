"""The tensors that a config implies, for each of transformers' architectures. `make tables` writes the table."""

import json
import lzma
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from qconvert.io.json_documents import Json
from qconvert.models.layer_table import wrappers

TABLE = Path(__file__).with_name("data") / "expected.jsonl.xz"
# What transformers renames in any architecture as it loads it.
_OLDER_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
}
_OLDER_NAME = re.compile("(?:{})$".format("|".join(map(re.escape, _OLDER_NAMES))))


class Form(NamedTuple):
    """A tensor of a file. `{i}` in its name is a layer's number, and `*` an expert's."""

    name: str
    shape: Sequence[str | None] | None  # formulas, as far as they are known
    experts: str | None = None  # how many there are


class Rule(NamedTuple):
    """A parameter that the model has, for each value of its indices, when all these conditions have these values."""

    counts: Sequence[str]  # a formula for how many values each index takes
    when: dict[str, bool]  # formulas, and the value that each must have
    loaded: Form  # as the loaded model has it
    saved: Sequence[Form]  # the tensors that `save_pretrained` makes of it, if they differ


@dataclass(frozen=True)
class Expected:
    """One architecture's row of the table."""

    prefix: str  # of the base model's names
    keys: Json  # for `Settings`
    sizes: Sequence[str]  # the keys that a config must have to describe a whole model
    classes: dict[str, list[str]]  # for each class, the modules and tensors of the rules that it does not have
    heads: Sequence[str]  # tensors outside the base model
    ties: Sequence[Sequence[str]]  # tensors of which one serves for all
    untied: Sequence[str]  # those of them that are needed when the config unties the head
    rules: Sequence[Rule]
    renamings: Sequence[tuple[str, str]] = ()  # a pattern and its replacement, which transformers applies in turn

    @classmethod
    def from_json(cls, entry: Json) -> "Expected":
        """Returns the record for a row of the table."""
        rules = []
        for counts, when, loaded, saved in entry["rules"]:
            rules.append(Rule(counts, when, Form(*loaded), [Form(*fields) for fields in saved]))
        return replace(cls(**entry), rules=rules)

    def loaded_name(self, name: str) -> str:
        """Returns what transformers renames a tensor to. It loads more names than it saves, such as a maker's own."""
        for pattern, replacement in self.renamings:
            match = re.search(pattern, name)
            if match:
                captured = next(filter(None, match.groups()), "")
                name = name.replace(match[0], replacement.replace(r"\1", captured), 1)
        return name


def common_name(name: str, prefix: str) -> str:
    """Returns a name without what differs between the classes of an architecture, and the versions that saved it."""
    name = wrappers(prefix).sub("", name, 1)
    name = name.replace("vision_tower.vision_model.", "vision_tower.")
    return _OLDER_NAME.sub(lambda match: _OLDER_NAMES[match[0]], name)


@cache
def expected_of(model_type: str) -> Expected | None:
    """Returns the tensors of an architecture, or None if the table lacks it. Only its own row is parsed."""
    start = f"{json.dumps(model_type)}\t".encode()
    with lzma.open(TABLE) as lines:
        for line in lines:
            if line.startswith(start):
                return Expected.from_json(json.loads(line.removeprefix(start)))
    return None
