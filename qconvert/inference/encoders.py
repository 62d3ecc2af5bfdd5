"""What a model that is no plain decoder makes of some texts: distributions, or a sentence model's embeddings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.checkpoint.contents import Checkpoint, read_document
from qconvert.engines.transformers.runner import batch_for
from qconvert.errors import InputError
from qconvert.inference.pretrained import has_tokenizer, without_weights
from qconvert.inference.trial.child import TEXTS, sequences_for
from qconvert.inputs.text_file import Document
from qconvert.io.json_documents import Json

PASSAGE_TOKENS = 128
# Some models, such as RoBERTa, keep two of their positions for padding.
_RESERVED_POSITIONS = 2
# A masked language model sees a passage so many times, with a different one token in so many masked each time.
MASKING_TURNS = 4


class Probe(NamedTuple):
    """The inputs of one call of a model."""

    inputs: Json
    masked: Tensor | None = None  # the positions whose outputs count, if not all do


class ProbeOutputs(NamedTuple):
    """What one call of a model gave, as FP32 on the CPU."""

    rows: Tensor  # one for each result
    are_logits: bool  # or else they are embeddings


def probes_for(
    model: Any, checkpoint: Checkpoint, documents: Sequence[Document] | None, tokens: int, trust_remote_code: bool
) -> list[Probe]:
    """Returns a probe for each line of the documents, until there are `tokens`.

    With no documents, the passages are a few short ones of our own.
    """
    from transformers import AutoTokenizer

    tokenizer = None
    if has_tokenizer(checkpoint):
        with without_weights(checkpoint, trust_remote_code) as arguments:
            tokenizer = AutoTokenizer.from_pretrained(**arguments)
    if tokenizer is None or model.main_input_name != "input_ids":
        if documents:
            raise InputError(f"{checkpoint.label} has no tokenizer or takes no text, so leave --text out.")
        return [_made_up_probe(model, tokenizer)]
    passages = _passages(documents) if documents else TEXTS
    return _passage_probes(model, tokenizer, passages, tokens)


def _made_up_probe(model: Any, tokenizer: Any) -> Probe:
    """Returns one batch of the inputs that `verify --run` uses, for a model that cannot read a text."""
    sequences = sequences_for(tokenizer, model.config.get_text_config())
    length = min(map(len, sequences))
    ids = torch.tensor([sequence[:length] for sequence in sequences])
    return Probe(batch_for(model, ids))


def _passages(documents: Sequence[Document]) -> list[str]:
    """Returns the documents' lines that are not blank."""
    passages = []
    for document in documents:
        if document.needs_template:
            problem = f"The row at {document.label} has messages, which only a chat model takes"
            raise InputError(f"{problem}. Give `text` instead.")
        passages += [line for line in document.plain.splitlines() if line.strip()]
    return passages


def _passage_probes(model: Any, tokenizer: Any, passages: Sequence[str], tokens: int) -> list[Probe]:
    max_length = PASSAGE_TOKENS
    config = model.config.get_text_config()
    if hasattr(config, "max_position_embeddings"):
        max_length = min(max_length, config.max_position_embeddings - _RESERVED_POSITIONS)
    fills_masks = type(model).__name__.endswith("ForMaskedLM") and tokenizer.mask_token_id is not None

    probes = []
    tokens_left = tokens
    for passage in passages:
        ids = torch.tensor([tokenizer(passage, truncation=True, max_length=max_length).input_ids])
        masked = None
        if fills_masks:
            masked = _masked_positions(ids, tokenizer)
            ids = torch.where(masked, tokenizer.mask_token_id, ids)
        if ids.numel():
            probes.append(Probe(batch_for(model, ids), masked))
        tokens_left -= ids.shape[1]
        if tokens_left <= 0:
            break
    return probes


def _masked_positions(ids: Tensor, tokenizer: Any) -> Tensor:
    """Returns a row for each turn, such that every token but the special ones is masked in exactly one."""
    is_ordinary = ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))
    turn_of_position = torch.arange(ids.numel()) % MASKING_TURNS
    turns = torch.arange(MASKING_TURNS)[:, None]
    return (turn_of_position == turns) & is_ordinary


def run_probe(model: Any, checkpoint: Checkpoint, probe: Probe) -> ProbeOutputs:
    """Calls the model once, and returns the outputs that its kind of model is used for."""
    inputs = {}
    for name, tensor in probe.inputs.items():
        dtype = model.dtype if tensor.is_floating_point() else None
        inputs[name] = tensor.to(model.device, dtype)
    result = model(**inputs, return_dict=True)

    if "start_logits" in result:  # question answering
        return ProbeOutputs(torch.cat([result.start_logits, result.end_logits]).float().cpu(), are_logits=True)
    if "text_embeds" in result:  # CLIP and its like
        return ProbeOutputs(torch.cat([result.text_embeds, result.image_embeds]).float().cpu(), are_logits=False)
    for key in ("logits", "prediction_logits"):
        if key in result:
            return ProbeOutputs(_logit_rows(result[key].float().cpu(), probe), are_logits=True)
    hidden = next(iter(result.values())).float().cpu()
    return ProbeOutputs(_pooled(hidden, checkpoint), are_logits=False)


def gives_logits(model: Any) -> bool:
    """Whether the model has a task's head, as far as that shows before it runs. One that has none gives embeddings."""
    return model.base_model is not model and not type(model).__name__.endswith(("EncoderModel", "WithProjection"))


def _logit_rows(logits: Tensor, probe: Probe) -> Tensor:
    """Returns a row of logits for each result that counts."""
    rows = logits.flatten(0, -2) if probe.masked is None else logits[probe.masked]
    if rows.shape[1] == 1:
        # One score, as from a reranker, is the logit of a yes against a no.
        return torch.nn.functional.pad(rows, (1, 0))
    return rows


def _pooled(hidden: Tensor, checkpoint: Checkpoint) -> Tensor:
    """Returns one embedding for each sequence, as sentence-transformers' config says, or else by the mean."""
    if hidden.ndim != 3:
        return hidden.flatten(1)
    pooling = read_document(checkpoint.origin, "1_Pooling/config.json") or {}
    mode = pooling.get("pooling_mode")
    if mode == "cls" or pooling.get("pooling_mode_cls_token"):
        return hidden[:, 0]
    if mode == "lasttoken" or pooling.get("pooling_mode_lasttoken"):
        return hidden[:, -1]
    return hidden.mean(1)
