"""What a layout tells the planner when it has a loader that quantizes a model in a way of its own."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from qconvert.schemes.scheme import Scheme

if TYPE_CHECKING:
    from qconvert.models.model import Model


class Loader(ABC):
    """The one loader of a layout, as mlx-lm is of MLX's.

    Unlike a serving engine, it fuses no layers but experts, takes those in one stack for each projection, and does not
    read a head that is tied to the embedding.
    """

    @abstractmethod
    def cannot_quantize(self, model: "Model", name: str) -> str | None:
        """Returns why this weight must stay unquantized, or None if nothing is known against it."""

    @abstractmethod
    def quantizes_by_default(self, model: "Model", name: str) -> bool:
        """Whether a scheme applies to this weight too, though its role would leave it out."""

    @abstractmethod
    def stack_module(self, model: "Model") -> str:
        """Returns what stands for `experts` in the names of stacks, or "" if the experts are to stay apart."""

    @abstractmethod
    def notes(self, schemes: Collection[Scheme], tied_heads: Sequence[str]) -> list[str]:
        """Returns what to tell the user of an output that has these schemes, and leaves out these heads."""
