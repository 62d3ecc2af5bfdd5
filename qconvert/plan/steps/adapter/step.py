"""A source with a LoRA adapter laid over it. Nothing is merged here: a weight says what to do as it is read."""

import hashlib
from dataclasses import replace

from qconvert.errors import InputError
from qconvert.inputs.adapter_folder import Adapter
from qconvert.inputs.overlay import overlaid
from qconvert.models.tying import ties_of
from qconvert.plan.source import StoredModel
from qconvert.plan.steps.adapter.draft import Draft
from qconvert.plan.steps.adapter.edited_weights import EditedWeights
from qconvert.plan.steps.adapter.loader_files import fit_loader_files
from qconvert.plan.steps.adapter.lora_config import FRONT, Contents, read_lora
from qconvert.plan.steps.adapter.low_rank import add_low_rank
from qconvert.plan.steps.adapter.new_head import fit_head
from qconvert.plan.steps.adapter.positions import fit_positions
from qconvert.plan.steps.adapter.replication import replicated
from qconvert.plan.steps.adapter.right_base import refuse_other_base
from qconvert.plan.steps.adapter.untying import settle_ties
from qconvert.weights.weight import Weights


def adapted(base: StoredModel, adapter: Adapter) -> StoredModel:
    """The model that computes what the base does with the adapter loaded, and has the adapter's tokenizer."""
    contents = read_lora(adapter)
    digest = _digest(sorted((key.removeprefix(FRONT), each) for key, each in adapter.tensor_digests.items()))
    if digest in base.reading.stamp.adapters:
        raise InputError(
            f"{adapter.label} is already merged into {base.checkpoint.label}. Drop --adapter, or name the base model."
        )
    source = replicated(base, adapter)
    draft = Draft(source, adapter)
    fit_head(draft, contents)
    draft.ties = ties_of(draft.names, draft.class_name)
    _add_saved_tensors(draft, contents)
    add_low_rank(draft, contents.loras)
    settle_ties(draft)
    edited = EditedWeights(draft)
    refuse_other_base(draft, base, contents.loras)
    fit_positions(draft)
    files = fit_loader_files(draft)

    checkpoint = replace(
        source.checkpoint,
        origin=overlaid(source.checkpoint.origin, adapter, files),
        config=draft.config,
        overlay={**source.checkpoint.overlay, **edited.overlay},
        findings=[finding for finding in source.checkpoint.findings if finding.subject not in files.hidden],
    )
    kept = {name: held for name, held in source.reading.weights.stored.items() if name not in draft.dropped}
    stamp = replace(source.reading.stamp, adapters=[*source.reading.stamp.adapters, digest])
    reading = replace(source.reading, weights=Weights(kept | edited.weights), stamp=stamp)
    return replace(source, checkpoint=checkpoint, reading=reading, notes=[*source.notes, *draft.notes])


def _add_saved_tensors(draft: Draft, contents: Contents) -> None:
    for name, tensor in contents.originals.items():
        edit = draft.edits[draft.find(name)]
        edit.whole = edit.shared = tensor
    for name, tensor in contents.copies.items():
        draft.edits[draft.find(name)].whole = tensor
    for name, rows in contents.token_rows.items():
        draft.edits[draft.find(name)].terms.append(rows)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
