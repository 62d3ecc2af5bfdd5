"""What a reader needs to know of the model's architecture, which is imported only when one asks."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from qconvert.io.json_documents import Json

if TYPE_CHECKING:
    from qconvert.models.model import Model


def model_of(config: Json, shapes: Mapping[str, tuple[int, ...]] | None = None) -> "Model":
    """Returns the model with this config, as far as the dense weights with these names and shapes show it."""
    from qconvert.models.model import Model  # rarely needed, and `inspect` has to start quickly

    return Model(config, shapes or {})
