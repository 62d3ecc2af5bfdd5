"""What transformers does with each architecture that it has. `tools/tables/census.py` writes the table."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from itertools import count
from pathlib import Path

from qconvert.models.layer_table import rows_of

TABLE = Path(__file__).with_name("data") / "census.tsv"
BASE_MODEL = "~"  # in a layer's name: the base model, which has a prefix in every class but its own


class Trait(StrEnum):
    """Something that transformers does with an architecture, and that bears on how it can be quantized."""

    TIED = "tied"  # the head is tied unless the config says otherwise
    DECODER = "decoder"  # a language model whose linear layers load as they are, under the names in its files
    INIT = "init"  # while it loads, it reads `.weight` of linear layers, which packed ones lack
    SPLITS = "splits"  # it splits or joins the rows of linear layers as it loads them
    CONVERTS = "converts"  # it rearranges layers that we keep dense, and loses them beside packed ones
    REFUSES = "refuses"  # how it rearranges layers fails with any quantization config


@dataclass(frozen=True)
class Architecture:
    """One model type's row of the table."""

    traits: frozenset[str] = frozenset()
    prefix: str = ""  # of the base model's names, which loaders add or strip to suit the class
    generator: str = ""  # the class that was built, if it has tied heads
    heads: tuple[str, ...] = ()  # that class's linear layers that are tied, and so may be absent from its files
    experts: str = ""  # the name of each expert's last projection, or how the stacks that it insists on lie
    base_class: str = ""
    layers: str = ""  # each linear layer as a key of `layer_table`, followed by `>name` unless it has its plain name

    @cached_property
    def names(self) -> dict[str, str]:
        """What transformers calls each linear layer, by a key of `layer_table`."""
        entries = (entry.partition(">") for entry in self.layers.split())
        return {key: name or plain_name(key) for key, _, name in entries}


def plain_name(key: str) -> str:
    """Returns the name that a key stands for if it is not renamed: `~.layers.{0}.fc` for `layers.#.fc`."""
    places = count()
    name = re.sub("#", lambda _: "{" + str(next(places)) + "}", key)
    return f"{BASE_MODEL}.{name}"


@cache
def architectures() -> dict[str, Architecture]:
    """Returns the whole table, by model type."""
    table = {}
    for model_type, row in rows_of(TABLE).items():
        fields = [field.strip("-") for field in row.split("\t")]  # a dash stands for an empty field
        traits, prefix, generator, heads, *rest = fields
        table[model_type] = Architecture(frozenset(traits.split()), prefix, generator, tuple(heads.split()), *rest)
    return table
