"""The model-level check: how far a checkpoint's predictions, or its embeddings, lie from its source's."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qconvert.checkpoint.contents import Checkpoint
from qconvert.errors import BrokenCheckpointError, InputError
from qconvert.inference.encoders import Probe, probes_for, run_probe
from qconvert.inference.loading import LoadedModel, load_model
from qconvert.inference.sequences import logits_of, token_sequences
from qconvert.inference.tokenizing import encode, require_tokens
from qconvert.inference.transformers_guard import misloaded
from qconvert.inputs.locate import Source
from qconvert.inputs.text_file import Document, read_text
from qconvert.io.json_documents import Json, finite
from qconvert.plan.source import StoredModel

# The most tokens of a text that are run. The source's logits wait in memory: 2 GB for the largest vocabularies.
TOKENS = 4096
MIN_TOKENS_TO_COMPARE = 16
SAMPLED_TOKENS = 2048
# Not a seed that `calibrate` is likely to be given, so that the check is not on the text that it fitted.
SEED = 1_000_003
# transformers has no place for the KV cache's scales, which are no weights.
_CACHE_SCALES = (".k_scale", ".v_scale")
_DIGEST_CHARACTERS = 16


@dataclass(frozen=True)
class Predictions:
    """What the source predicts. Any number of candidates can be compared with it."""

    # For each sequence or probe, its rows of logits or, if not `has_logits`, of embeddings.
    outputs: Sequence[Tensor]
    # Modules in the source's files that transformers does not build, such as draft layers.
    unused_modules: frozenset[str]
    # A digest of what was read of --text.
    text_digest: str | None
    # A language model was run on sequences, and any other model on probes.
    sequences: Sequence[Tensor] = ()
    probes: Sequence[Probe] = ()
    has_logits: bool = True


def source_predictions(
    source: StoredModel,
    text: Source | None,
    device: str,
    trust_remote_code: bool,
    tokens: int = TOKENS,
    threads: int | None = None,
) -> Predictions:
    """Runs the source on a text file, or else on its own samples. A source that does not run is an InputError."""
    checkpoint = source.checkpoint
    try:
        documents = None if text is None else read_text(text, tokens)
        digest = _digest(documents) if documents else None
        encoded = encode(checkpoint, documents, trust_remote_code)
        with load_model(checkpoint, device, threads, trust_remote_code, any_kind=True) as loaded:
            unused = frozenset(map(_module_of, loaded.unexpected))
            if not loaded.is_decoder:
                probes = probes_for(loaded.model, checkpoint, documents, tokens, trust_remote_code)
                results = [run_probe(loaded.model, checkpoint, probe) for probe in probes]
                rows = [result.rows for result in results]
                return Predictions(rows, unused, digest, probes=probes, has_logits=results[0].are_logits)

            if documents:
                require_tokens(len(encoded.body), MIN_TOKENS_TO_COMPARE, "to compare predictions on")
            else:
                tokens = min(tokens, SAMPLED_TOKENS)
            sequences = token_sequences(loaded.model, encoded, tokens, SEED)
            logits = [_next_token_logits(loaded.model, sequence) for sequence in sequences]
            return Predictions(logits, unused, digest, sequences=sequences)
    except BrokenCheckpointError as error:  # it is no finding about the candidate
        raise InputError(f"The source cannot be run. {error}") from error


def compare_predictions(
    candidate: StoredModel, source: Predictions, device: str, trust_remote_code: bool, threads: int | None = None
) -> Json:
    """Runs the candidate on the source's inputs, and returns the figures of the record's `summary.logits`.

    Raises BrokenCheckpointError if transformers does not load the candidate whole, or cannot run it.
    """
    checkpoint = candidate.checkpoint
    with load_model(checkpoint, device, threads, trust_remote_code, any_kind=True) as loaded:
        _refuse_unexpected_tensors(checkpoint, loaded, source)
        if source.probes:
            outputs = [run_probe(loaded.model, checkpoint, probe).rows for probe in source.probes]
            return _probe_figures(source, outputs)
        return _language_model_figures(source, loaded.model)


def _refuse_unexpected_tensors(checkpoint: Checkpoint, loaded: LoadedModel, source: Predictions) -> None:
    """Raises if transformers has ignored a tensor of the candidate, though it used that module of the source."""
    ignored = []
    for name in loaded.unexpected:
        if not name.endswith(_CACHE_SCALES) and _module_of(name) not in source.unused_modules:
            ignored.append(name)
    if ignored:
        raise misloaded(checkpoint, ignored, "unexpected")


def _language_model_figures(source: Predictions, model: Any) -> Json:
    sums = torch.zeros(4, dtype=torch.float64)
    for sequence, source_logits in zip(source.sequences, source.outputs, strict=True):
        sums += _position_sums(source_logits, _next_token_logits(model, sequence), next_tokens=sequence[1:])
    tokens = sum(map(len, source.outputs))
    kl, agreement, loss, source_loss = sums / tokens
    return {
        "kl": finite(kl.clamp(min=0).item()),
        "top1_agreement": finite(agreement.item()),
        "perplexity": finite(loss.exp().item()),
        "source_perplexity": finite(source_loss.exp().item()),
        "tokens": tokens,
        "text_digest": source.text_digest,
    }


def _probe_figures(source: Predictions, outputs: Sequence[Tensor]) -> Json:
    """Returns the figures of a model that is no language model. It has no perplexity, and `tokens` counts results."""
    result_count = sum(map(len, outputs))
    figures: Json = {
        "kl": None,
        "top1_agreement": None,
        "perplexity": None,
        "source_perplexity": None,
        "tokens": result_count,
        "text_digest": source.text_digest,
    }
    pairs = list(zip(source.outputs, outputs, strict=True))
    if source.has_logits:
        sums = [_position_sums(expected, actual, next_tokens=expected.argmax(-1)) for expected, actual in pairs]
        kl, agreement, *_ = torch.stack(sums).sum(0) / result_count
        figures["kl"] = finite(kl.clamp(min=0).item())
        figures["top1_agreement"] = finite(agreement.item())
    else:
        cosines = torch.cat([torch.cosine_similarity(expected.double(), actual.double()) for expected, actual in pairs])
        figures["cosine"] = finite(cosines.mean().item())
        figures["min_cosine"] = finite(cosines.min().item())
    return figures


def _next_token_logits(model: Any, sequence: Tensor) -> Tensor:
    """Returns, on the CPU, the logits of each position that has a next token: all but the last."""
    return logits_of(model, sequence)[:-1].cpu()


def _position_sums(source_logits: Tensor, candidate_logits: Tensor, next_tokens: Tensor) -> Tensor:
    """Returns four sums over the positions: KL(source ‖ candidate), agreements, the candidate's loss and the source's.

    The divergence and the losses are in nats.
    """
    log_p = source_logits.float().log_softmax(-1)
    log_q = candidate_logits.float().log_softmax(-1)
    # A token that the source rules out adds nothing, though its logarithms are infinite.
    kl = (log_p.exp() * (log_p - log_q)).masked_fill(log_p.isneginf(), 0).sum(-1)
    agrees = log_p.argmax(-1) == log_q.argmax(-1)
    agreement = agrees.float().masked_fill(kl.isnan(), torch.nan)
    loss = -log_q.gather(1, next_tokens[:, None])[:, 0]
    source_loss = -log_p.gather(1, next_tokens[:, None])[:, 0]
    return torch.stack([kl, agreement, loss, source_loss]).double().sum(1)


def _digest(documents: Sequence[Document]) -> str:
    contents = [document.content for document in documents]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:_DIGEST_CHARACTERS]


def _module_of(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0]
