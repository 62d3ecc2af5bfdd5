"""How far two models' predictions lie apart: token by token, and as the figures of the record's `summary.logits`."""

from typing import NamedTuple

import torch
from torch import Tensor

from qconvert.inference.uncertainty import standard_error
from qconvert.io.json_documents import Json, finite

# Neighbouring tokens err alike, so the mean's uncertainty is taken from the means of so many stretches of the text.
MOST_PARTS = 32
NO_FIGURES: Json = {"kl": None, "top1_agreement": None, "perplexity": None, "source_perplexity": None}


class TokenFigures(NamedTuple):
    """One number for each prediction. The divergence and the losses are in nats."""

    kl: Tensor  # KL(source ‖ candidate)
    agreement: Tensor  # 1 where the first choices are the same
    loss: Tensor
    source_loss: Tensor


def token_figures(source_logits: Tensor, candidate_logits: Tensor, next_tokens: Tensor) -> TokenFigures:
    """Compares rows of FP32 logits."""
    log_p = source_logits.log_softmax(-1)
    log_q = candidate_logits.log_softmax(-1)
    targets = next_tokens[:, None].to(log_p.device)
    loss = -log_q.gather(1, targets)[:, 0]
    source_loss = -log_p.gather(1, targets)[:, 0]
    agrees = log_p.argmax(-1) == log_q.argmax(-1)
    # A token that the source rules out adds nothing, though its logarithms are infinite.
    gaps = log_q.sub_(log_p).masked_fill_(log_p.isneginf(), 0)
    kl = -gaps.mul_(log_p.exp_()).sum(-1)
    agreement = agrees.float().masked_fill(kl.isnan(), torch.nan)
    return TokenFigures(kl.cpu(), agreement.cpu(), loss.cpu(), source_loss.cpu())


def joined(chunks: list[TokenFigures]) -> TokenFigures:
    return TokenFigures(*(torch.cat(column).double() for column in zip(*chunks, strict=True)))


def kl_figures(figures: TokenFigures) -> Json:
    """Returns the mean KL divergence with its uncertainty and its spread over tokens, and the top-1 agreement."""
    kl = figures.kl
    entries = {"kl": _divergence(kl.mean()), "top1_agreement": finite(figures.agreement.mean().item())}
    if entries["kl"] is None:
        return entries | dict.fromkeys(("kl_stderr", "kl_median", "kl_p99", "kl_max"))
    parts = [part.mean().item() for part in kl.tensor_split(min(MOST_PARTS, len(kl)))]
    return entries | {
        "kl_stderr": standard_error(parts),
        "kl_median": _divergence(kl.quantile(0.5)),
        "kl_p99": _divergence(kl.quantile(0.99)),
        "kl_max": _divergence(kl.max()),
        "kl_parts": parts,
    }


def _divergence(value: Tensor) -> float | None:
    return finite(abs(value.clamp(min=0).item()))  # rounding can leave it a little below zero, or at −0


def perplexities(figures: TokenFigures) -> Json:
    return {
        "perplexity": finite(figures.loss.mean().exp().item()),
        "source_perplexity": finite(figures.source_loss.mean().exp().item()),
    }


def cosine_figures(source_embeddings: Tensor, candidate_embeddings: Tensor) -> Json:
    cosines = torch.cosine_similarity(source_embeddings.double(), candidate_embeddings.double())
    return {"cosine": finite(cosines.mean().item()), "min_cosine": finite(cosines.min().item())}
