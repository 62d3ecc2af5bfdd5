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

    counts: Sequence[str]
    when: dict[str, bool]
    loaded: Form
    saved: Sequence[Form]  # the tensors that `save_pretrained` makes of it, if they differ


@dataclass(frozen=True)
class Expected:
    prefix: str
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
        rules = [Rule(n, when, Form(*one), [Form(*each) for each in saved]) for n, when, one, saved in entry["rules"]]
        return replace(cls(**entry), rules=rules)

    def loaded_name(self, name: str) -> str:
        """transformers loads more names than it saves, such as those in a maker's own release."""
        for pattern, replacement in self.renamings:
            if found := re.search(pattern, name):
                name = name.replace(found[0], replacement.replace(r"\1", next(filter(None, found.groups()), "")), 1)
        return name


def common_name(name: str, prefix: str) -> str:
    """Without what differs between the classes of an architecture, and between the versions that saved it."""
    name = wrappers(prefix).sub("", name, 1).replace("vision_tower.vision_model.", "vision_tower.")
    return _OLDER_NAME.sub(lambda found: _OLDER_NAMES[found[0]], name)


@cache
def expected_of(model_type: str) -> Expected | None:
    start = f"{json.dumps(model_type)}\t".encode()
    with lzma.open(TABLE) as lines:
        line = next((line for line in lines if line.startswith(start)), None)
    return Expected.from_json(json.loads(line[len(start) :])) if line else None
