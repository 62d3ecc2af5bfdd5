"""The model-level check: how far a checkpoint's predictions, or its embeddings, lie from its source's."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.encoders import Probe, outputs_of, probes_for
from qconvert.inference.loading import load, misloaded
from qconvert.inference.tokens import LEAST_TO_COMPARE, encode, logits_of, require_tokens, sample, windows
from qconvert.inputs.locate import Source
from qconvert.inputs.text_file import Document, read_text
from qconvert.io.json_documents import Json, finite
from qconvert.plan.source import StoredModel

TOKENS = 4096  # the source's logits wait in memory: 2 GB for the largest vocabularies
SAMPLED_TOKENS = 2048
SEED = 1_000_003  # not one that `calibrate` is likely to be given, so the check is not on the text that it fitted


@dataclass(frozen=True)
class Baseline:
    """What the source predicts. Any number of candidates can be held against it."""

    sequences: Sequence[Tensor]
    logits: Sequence[Tensor]
    unused: frozenset[str]  # modules in its files that transformers does not build, such as draft layers
    probes: Sequence[Probe] = ()  # in place of the sequences, for a model that is no decoder
    has_logits: bool = True  # or else `logits` holds embeddings
    text_digest: str | None = None  # of what was read of --text


def baseline(
    reference: StoredModel,
    text: Source | None,
    device: str,
    trust_remote_code: bool,
    tokens: int = TOKENS,
    threads: int | None = None,
) -> Baseline:
    checkpoint = reference.checkpoint
    try:
        documents = None if text is None else read_text(text, tokens)
        digest = _digest(documents) if documents else None
        opening, body = encode(checkpoint, documents, trust_remote_code)
        with load(checkpoint, device, threads, trust_remote_code, any_kind=True) as loaded:
            unused = frozenset(map(_module, loaded.unexpected))
            if not loaded.is_decoder:
                probes = probes_for(loaded.model, checkpoint, documents, tokens, trust_remote_code)
                outputs = [outputs_of(loaded.model, checkpoint, probe) for probe in probes]
                return Baseline((), [rows for rows, _ in outputs], unused, probes, outputs[0][1], digest)
            if documents:
                require_tokens(len(body), LEAST_TO_COMPARE, "to compare predictions on")
                sequences = windows(loaded.model, opening, body, tokens)
            else:
                sequences = sample(loaded.model, opening, min(tokens, SAMPLED_TOKENS), SEED)
            logits = [logits_of(loaded.model, sequence)[:-1].cpu() for sequence in sequences]
    except BrokenCheckpointError as error:  # no finding about the candidate
        raise InputError(f"The source cannot be run. {error}") from error
    return Baseline(sequences, logits, unused, text_digest=digest)


def _digest(documents: Sequence[Document]) -> str:
    return hashlib.sha256(repr([document.content for document in documents]).encode()).hexdigest()[:16]


def hold_against(
    candidate: StoredModel, source: Baseline, device: str, trust_remote_code: bool, threads: int | None = None
) -> Json:
    """Raises BrokenCheckpointError if transformers does not load the candidate whole, or cannot run it."""
    sums = torch.zeros(4, dtype=torch.float64)
    with load(candidate.checkpoint, device, threads, trust_remote_code, any_kind=True) as loaded:
        unexpected = (name for name in loaded.unexpected if not name.endswith((".k_scale", ".v_scale")))  # no weights
        if strays := [name for name in unexpected if _module(name) not in source.unused]:
            raise misloaded(candidate.checkpoint, strays, "unexpected")
        if source.probes:
            return _of_probes(source, [outputs_of(loaded.model, candidate.checkpoint, p)[0] for p in source.probes])
        for sequence, wanted in zip(source.sequences, source.logits, strict=True):
            sums += _sums(wanted, logits_of(loaded.model, sequence)[:-1].cpu(), sequence[1:])
    tokens = sum(map(len, source.logits))
    kl, agreement, loss, source_loss = sums / tokens
    return {
        "kl": finite(kl.clamp(min=0).item()),
        "top1_agreement": finite(agreement.item()),
        "perplexity": finite(loss.exp().item()),
        "source_perplexity": finite(source_loss.exp().item()),
        "tokens": tokens,
        "text_digest": source.text_digest,
    }


def _of_probes(source: Baseline, outputs: Sequence[Tensor]) -> Json:
    """Such a model has no perplexity. `tokens` counts its results."""
    pairs, count = list(zip(source.logits, outputs, strict=True)), sum(map(len, outputs))
    figures: Json = dict.fromkeys(("kl", "top1_agreement", "perplexity", "source_perplexity"))
    figures |= {"tokens": count, "text_digest": source.text_digest}
    if not source.has_logits:
        cosines = torch.cat([torch.cosine_similarity(wanted.double(), found.double()) for wanted, found in pairs])
        return figures | {"cosine": finite(cosines.mean().item()), "min_cosine": finite(cosines.min().item())}
    kl, agreement, *_ = torch.stack([_sums(p, q, p.argmax(-1)) for p, q in pairs]).sum(0) / count
    return figures | {"kl": finite(kl.clamp(min=0).item()), "top1_agreement": finite(agreement.item())}


def _sums(wanted: Tensor, found: Tensor, following: Tensor) -> Tensor:
    """Over positions: KL(source ‖ candidate) in nats, agreements, and the candidate's and the source's loss."""
    p, q = wanted.float().log_softmax(-1), found.float().log_softmax(-1)
    # A token that the source rules out adds nothing, though its logarithms are infinite.
    kl = (p.exp() * (p - q)).masked_fill(p.isneginf(), 0).sum(-1)
    agrees = (p.argmax(-1) == q.argmax(-1)).float().masked_fill(kl.isnan(), torch.nan)
    losses = [-side.gather(1, following[:, None])[:, 0] for side in (q, p)]
    return torch.stack([kl, agrees, *losses]).double().sum(1)


def _module(name: str) -> str:
    return name.rpartition(".")[0]
