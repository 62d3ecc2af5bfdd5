"""What GPTQ's pass saves after each layer, so that an interrupted run can go on from there."""

import hashlib
import shutil
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qconvert.checkpoint.contents import Checkpoint
from qconvert.inference.layer_calls import LayerOutput
from qconvert.inference.tokenizing import EncodedText
from qconvert.io.system import sync
from qconvert.plan.request import Dataset
from qconvert.plan.schedule import Job
from qconvert.runtime.chosen_codes import layer_path
from qconvert.runtime.receipts import fingerprint

_STATE_FILE = "state"
_DRAFT_FILE = "state.draft"
_KEY_CHARACTERS = 32


class PassState(NamedTuple):
    """All that a later run needs to go on from here."""

    layers_done: int  # the output head counts as one more
    batches: list[Tensor]  # of token ids
    # What the last finished layer gave for each batch, in the two streams. None before the first and after the head.
    source_outputs: list[LayerOutput] | None = None
    quantized_outputs: list[LayerOutput] | None = None


def resume_key(
    checkpoint: Checkpoint, dataset: Dataset, text: EncodedText, jobs: Sequence[Job], device: torch.device
) -> str:
    """Returns a digest of all that the codes depend on. The tokens stand for the text, tokenizer and chat template."""
    origin = checkpoint.origin
    code_files = []
    if dataset.trust_remote_code:
        code_files = sorted(file for file in origin.files if file.endswith(".py"))
    facts = {
        "weights and plan": [fingerprint(job, origin) for job in jobs],
        "config": checkpoint.config,
        "code": {file: origin.stamp(file) for file in code_files},
        "trusts code": dataset.trust_remote_code,
        "tokens": (tuple(text), dataset.tokens, dataset.seed),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "libraries": (torch.__version__, version("transformers")),
    }
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_KEY_CHARACTERS]


def folder_for_key(parent: Path, key: str) -> Path:
    """Makes and returns the folder for this key's layers. What was chosen under any other key is deleted."""
    folder = parent / key
    folder.mkdir(parents=True, exist_ok=True)
    for other in set(parent.iterdir()) - {folder}:
        shutil.rmtree(other)
    return folder


def save_state(folder: Path, state: PassState) -> None:
    """Replaces the saved state in one step, so that a kill leaves the old one or the new."""
    source_outputs = _as_tuples(state.source_outputs)
    quantized_outputs = _as_tuples(state.quantized_outputs)
    draft = folder / _DRAFT_FILE
    torch.save([state.layers_done, state.batches, source_outputs, quantized_outputs], draft)
    sync(draft)
    draft.replace(folder / _STATE_FILE)


def load_state(folder: Path, device: torch.device) -> PassState | None:
    """Returns the saved state on this device, or None if there is none or a finished layer's codes are gone."""
    path = folder / _STATE_FILE
    if not path.exists():
        return None
    layers_done, batches, source_outputs, quantized_outputs = torch.load(path, device, weights_only=True)
    if not all(layer_path(folder, number).exists() for number in range(layers_done)):
        return None
    return PassState(layers_done, batches, _from_tuples(source_outputs), _from_tuples(quantized_outputs))


def _as_tuples(outputs: list[LayerOutput] | None) -> list[tuple[Any, ...]] | None:
    """Returns plain tuples, since torch's safe loader takes no class of ours."""
    if not outputs:
        return None
    return [tuple(output) for output in outputs]


def _from_tuples(saved: list[tuple[Any, ...]] | None) -> list[LayerOutput] | None:
    if not saved:
        return None
    return [LayerOutput(returned, shared) for returned, shared in saved]
