"""Which layers mlx-lm quantizes, and how it stacks experts."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from qconvert.layouts.common.loader import Loader
from qconvert.layouts.mlx.names import loaded_tensor, mlx_model, takes_quantized
from qconvert.models.roles import Role
from qconvert.schemes.scheme import FP4_GROUP16, Scheme

if TYPE_CHECKING:
    from qconvert.models.model import Model

_USUAL_TABLES = ("embed_tokens", "lm_head")  # for an architecture that has not been run


class MlxLoader(Loader):
    """mlx-lm, which also quantizes embeddings and the head."""

    def cannot_quantize(self, model: "Model", name: str) -> str | None:
        if takes_quantized(model, name) is False:
            return "layer that mlx-lm does not quantize"
        return None

    def quantizes_by_default(self, model: "Model", name: str) -> bool:
        if model.role(name) not in (Role.EMBEDDING, Role.HEAD):
            return False
        return loaded_tensor(model, name) is not None or name.removesuffix(".weight").endswith(_USUAL_TABLES)

    def stack_module(self, model: "Model") -> str:
        architecture = mlx_model(model.type)
        return architecture.stacks if architecture else ""

    def notes(self, schemes: Collection[Scheme], tied_heads: Sequence[str]) -> list[str]:
        notes = []
        if FP4_GROUP16 in schemes:
            notes.append("MLX has no global scale for a linear layer, so its nvfp4 is fp4-group16.")
        for name in tied_heads:
            notes.append(f"{name} is tied to the embedding, so mlx-lm does not read it, and it is left out.")
        return notes
