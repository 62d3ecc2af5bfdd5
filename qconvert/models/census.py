"""What transformers does with each architecture that it has. `benchmarks/census.py` writes the table."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

TABLE = Path(__file__).with_name("census.tsv")


class Trait(StrEnum):
    TIED = "tied"  # the head is tied unless the config says otherwise
    DECODER = "decoder"  # a language model whose linear layers load as they are, under the names in its files
    INIT = "init"  # while it loads, it reads `.weight` of linear layers, which packed ones lack
    SPLITS = "splits"  # it splits or joins the rows of linear layers as it loads them
    CONVERTS = "converts"  # it rearranges layers that we keep dense, and loses them beside packed ones
    REFUSES = "refuses"  # how it rearranges layers fails with any quantization config
    RENAMES = "renames"  # it gives linear layers names that our lists of them do not match
    RENAMES_KEPT = "renames-kept"  # the same, for layers that are dense by default
    VLLM = "vllm"  # vLLM has its own code for it


@dataclass(frozen=True)
class Architecture:
    traits: frozenset[str] = frozenset()
    prefix: str = ""  # of the base model's names, which loaders add or strip to suit the class
    generator: str = ""  # the class that was built, if it has tied heads
    heads: tuple[str, ...] = ()  # that class's linear layers that are tied, and so may be absent from its files
    experts: str = ""  # the name of each expert's last projection, or how the stacks that it insists on lie


@cache
def architectures() -> dict[str, Architecture]:
    table = {}
    for line in TABLE.read_text().splitlines():
        if not line.startswith("#"):
            name, traits, prefix, generator, heads, experts = (field.strip("-") for field in line.split("\t"))
            table[name] = Architecture(frozenset(traits.split()), prefix, generator, tuple(heads.split()), experts)
    return table
