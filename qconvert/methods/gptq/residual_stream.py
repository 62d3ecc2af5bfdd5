"""What the quantized residual stream lacks of the source's, and which matrices are asked to make up for it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.inference.layer_calls import LayerCall
from qconvert.inference.recording import MatrixKey
from qconvert.methods.gptq.residual_writes import Write
from qconvert.methods.gptq.token_sums import Drift
from qconvert.methods.gptq.tracing import SourceRun, token_rows
from qconvert.models.names import expert_in

# However small a token's hidden state is, its error counts at most so many times a usual token's.
MAX_TOKEN_GAIN = 4
# Keeps the gains finite if most hidden states are zero.
_SMALLEST_NORM = 1e-20

# An expert: the module that holds it with the others, and its number there.
_Expert = tuple[str, int]


@dataclass
class ResidualBatch:
    """One batch's residual stream within a layer. A writer is a matrix whose outputs are added to it."""

    lack: Tensor  # by token: the source's stream less the quantized one, as it will reach the layer's output
    token_gains: Tensor  # a column: how much an error in each token's output counts
    writes: dict[MatrixKey, Write]
    writes_by_expert: dict[_Expert, Write]

    def gains_for(self, key: MatrixKey) -> Tensor | None:
        """Returns how much each row's error counts, for a writer or for any matrix of an expert that has one."""
        expert = _expert_of(key)
        write = self.writes.get(key) or (self.writes_by_expert.get(expert) if expert else None)
        if write is None:
            return None
        return self.token_gains[write.tokens] * write.factors.abs()

    def drifts(self, keys: Collection[MatrixKey]) -> dict[MatrixKey, Drift]:
        """Shares the lack out among the writers with these keys, so that they need the least change between them."""
        writes = {key: self.writes[key] for key in keys if key in self.writes}
        squares = torch.zeros_like(self.token_gains)
        for tokens, factors in writes.values():
            squares.index_put_((tokens,), factors.square(), accumulate=True)
        squares.clamp_(min=torch.finfo().tiny)
        drifts = {}
        for key, (tokens, factors) in writes.items():
            drifts[key] = Drift(self.lack, tokens, factors, shares=factors / squares[tokens])
        return drifts


def residual_batches(
    source_runs: Sequence[SourceRun], source_calls: Sequence[LayerCall], quantized_calls: Sequence[LayerCall]
) -> list[ResidualBatch | None]:
    """Returns each batch's residual stream as it enters a layer, or None if the layer has no plain one."""
    batches: list[ResidualBatch | None] = []
    for run, source_call, quantized_call in zip(source_runs, source_calls, quantized_calls, strict=True):
        residual, writes = run.writes
        if residual is None or not writes:
            batches.append(None)
            continue
        lack = token_rows(source_call.hidden.float() - quantized_call.hidden.float()) * residual.factors
        writes_by_expert = {}
        for key, write in writes.items():
            expert = _expert_of(key)
            if expert:
                writes_by_expert[expert] = write
        batches.append(ResidualBatch(lack, _token_gains(run.output.hidden), writes, writes_by_expert))
    return batches


def _expert_of(key: MatrixKey) -> _Expert | None:
    if key.expert is not None:
        return key.parameter.rpartition(".")[0], key.expert
    member = expert_in(key.parameter)
    return (member.parent, member.number) if member else None


def _token_gains(hidden: Tensor) -> Tensor:
    """Returns how much each token's error counts, as a column that is 1 for a usual token.

    The next norm divides a token's error by its size, which for an attention sink is hundreds of times the usual.
    """
    norms: Tensor = token_rows(hidden).float().norm(dim=1, keepdim=True)
    usual = norms.median().clamp(min=_SMALLEST_NORM)
    return usual / norms.clamp(min=usual / MAX_TOKEN_GAIN)
