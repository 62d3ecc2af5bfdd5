"""What a model that is no plain decoder makes of some texts: distributions, or a sentence model's embeddings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.checkpoint.contents import Checkpoint, read_document
from qconvert.engines.transformers.runner import batch_for
from qconvert.errors import InputError
from qconvert.inference.pretrained import has_tokenizer, pretrained
from qconvert.inference.trial.child import TEXTS, sequences_for
from qconvert.inputs.text_file import Document
from qconvert.io.json_documents import Json

LENGTH = 128  # of a passage, in tokens
MASKED = 4  # one token in so many, in as many turns


class Probe(NamedTuple):
    """One call of a model."""

    inputs: Json
    masked: Tensor | None = None  # the positions that count, if not all


def probes_for(
    model: Any, checkpoint: Checkpoint, text: Sequence[Document] | None, tokens: int, trust_remote_code: bool
) -> list[Probe]:
    """Each line of the text is a passage. With no text, they are a few short ones of our own."""
    from transformers import AutoTokenizer

    config, takes_text = model.config.get_text_config(), model.main_input_name == "input_ids"
    tokenizer = (
        AutoTokenizer.from_pretrained(**pretrained(checkpoint, trust_remote_code))
        if has_tokenizer(checkpoint)
        else None
    )
    if text and not (tokenizer and takes_text):
        raise InputError(f"{checkpoint.label} has no tokenizer or takes no text, so leave --text out.")
    if tokenizer is None or not takes_text:
        sequences = sequences_for(tokenizer, config)
        length = min(map(len, sequences))
        return [Probe(batch_for(model, torch.tensor([each[:length] for each in sequences])))]
    most, probes = min(LENGTH, getattr(config, "max_position_embeddings", LENGTH + 2) - 2), list[Probe]()
    for passage in _passages(text) if text else TEXTS:
        ids = torch.tensor([tokenizer(passage, truncation=True, max_length=most).input_ids])
        masked = None
        if type(model).__name__.endswith("ForMaskedLM") and tokenizer.mask_token_id is not None:
            is_ordinary = ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
            masked = (torch.arange(ids.numel()) % MASKED == torch.arange(MASKED)[:, None]) & is_ordinary
            ids = torch.where(masked, tokenizer.mask_token_id, ids)
        probes += [Probe(batch_for(model, ids), masked)] if ids.numel() else []
        if (tokens := tokens - ids.shape[1]) <= 0:
            break
    return probes


def _passages(text: Sequence[Document]) -> list[str]:
    for document in text:
        if document.needs_template:
            problem = f"The row at {document.label} has messages, which only a chat model takes"
            raise InputError(f"{problem}. Give `text` instead.")
    return [line for document in text for line in document.plain.splitlines() if line.strip()]


def outputs_of(model: Any, checkpoint: Checkpoint, probe: Probe) -> tuple[Tensor, bool]:
    """A row for each result, and whether the rows are logits. If not, they are embeddings."""
    place = "cpu" if model.device.type == "meta" else model.device
    inputs = {
        name: each.to(place, model.dtype if each.is_floating_point() else None) for name, each in probe.inputs.items()
    }
    result = model(**inputs, return_dict=True)
    if "start_logits" in result:
        return torch.cat([result.start_logits, result.end_logits]).float().cpu(), True
    if "text_embeds" in result:
        return torch.cat([result.text_embeds, result.image_embeds]).float().cpu(), False
    key = next((key for key in ("logits", "prediction_logits") if key in result), None)
    if key is None:
        return _pooled(next(iter(result.values())).float().cpu(), checkpoint), False
    logits = result[key].float().cpu()
    logits = logits.flatten(0, -2) if probe.masked is None else logits[probe.masked]
    # One score, as from a reranker, is the logit of a yes against a no.
    return torch.nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits, True


def _pooled(hidden: Tensor, checkpoint: Checkpoint) -> Tensor:
    """As sentence-transformers' config says, or else by the mean."""
    if hidden.ndim != 3:
        return hidden.flatten(1)
    pooling = read_document(checkpoint.origin, "1_Pooling/config.json") or {}
    for mode, place in (("cls", 0), ("lasttoken", -1)):
        if pooling.get("pooling_mode") == mode or pooling.get(f"pooling_mode_{mode}{'_token' * (place == 0)}"):
            return hidden[:, place]
    return hidden.mean(1)
