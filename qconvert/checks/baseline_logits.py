"""Whether a baseline's run of the model and a new one measured the same thing, and how sure their difference is."""

import math
from typing import NamedTuple

from qconvert.inference.uncertainty import paired_difference, unpaired_difference
from qconvert.io.json_documents import Json

# The tokens in a sequence, in the releases whose reports do not say.
_EARLY_TEXT_LENGTH = 512
_EARLY_SAMPLE_LENGTH = 128
SAME_TEXT = "Pass --logits, with the baseline's --text"
_NEW_BASELINE = "Make the baseline again, with `verify --against --logits` on the earlier release"


class ModelRun(NamedTuple):
    """What is compared of a record's `summary.logits`. A field that an earlier release did not give is None."""

    tokens: int | None
    has_digest: bool  # the first release gave none, whatever its text
    text_digest: str | None
    text_kind: str | None
    sequence_length: int | None
    simulated: frozenset[str] | None
    is_language_model: bool
    kl: float | None
    kl_stderr: float | None
    kl_parts: tuple[float, ...]


class Mismatch(NamedTuple):
    """Why two runs cannot be compared: words that follow "this run has", and what to do."""

    lack: str
    mend: str


def model_run_of(summary: Json) -> ModelRun | None:
    """Returns a summary's run of the model, if it had one. A malformed one raises TypeError or ValueError."""
    logits = summary.get("logits")
    if not logits:
        return None
    parts = logits.get("kl_parts") or ()
    return ModelRun(
        tokens=_whole(logits.get("tokens")),
        has_digest="text_digest" in logits,
        text_digest=logits.get("text_digest"),
        text_kind=logits.get("text", {}).get("kind"),
        sequence_length=_whole(logits.get("sequence_length")),
        simulated=frozenset(logits["simulated"]) if "simulated" in logits else None,
        is_language_model=logits.get("source_perplexity") is not None,
        kl=_real(logits.get("kl")),
        kl_stderr=_real(logits.get("kl_stderr")),
        kl_parts=() if None in parts else tuple(map(float, parts)),
    )


def _whole(value: int | None) -> int | None:
    return None if value is None else int(value)


def _real(value: float | None) -> float | None:
    return None if value is None else float(value)


def mismatch(before: ModelRun, now: ModelRun, omitted: set[str]) -> Mismatch | None:
    """Says why two runs' figures are of unlike things, or returns None.

    `omitted` has what the baseline's release rounds at run time, and its run may have left unrounded.
    """
    if not _has_same_text(before, now):
        return Mismatch("none on the same text", _how_to_repeat(before))
    length = _other_sequence_length(before, now)
    if length:
        return Mismatch(f"none in its sequences of {length:,} tokens", f"Pass --sequence-length {length}")
    # Other tokens give another figure by chance, which only a standard error can allow for.
    can_differ_in_tokens = before.has_digest and now.kl_stderr is not None
    if before.tokens not in (None, now.tokens) and not can_differ_in_tokens:
        return Mismatch("none on the same tokens", f"{SAME_TEXT} and --tokens")
    if now.simulated and omitted & now.simulated:
        what = "the KV cache" if "kv_cache" in omitted & now.simulated else "activations"
        return Mismatch(f"one that counts the rounding of {what}, which the baseline's may leave out", _NEW_BASELINE)
    return None


def _has_same_text(before: ModelRun, now: ModelRun) -> bool:
    if before.has_digest and before.text_digest != now.text_digest:
        return False
    if before.text_kind is None:  # it was the start of a file, or had no digest: samples or probes
        return now.text_kind not in ("held-out", "built-in")
    return now.text_kind in (None, before.text_kind)


def _how_to_repeat(before: ModelRun) -> str:
    """Returns the advice for a run on another text. Only a file's start and the built-in text can be asked for."""
    if before.text_kind == "built-in":
        return "Pass --logits, with no --text"
    is_of_a_file = before.text_kind == "file" or (before.text_kind is None and before.text_digest)
    return SAME_TEXT if is_of_a_file else _NEW_BASELINE


def _other_sequence_length(before: ModelRun, now: ModelRun) -> int | None:
    """Returns the baseline's sequence length if the new run cut its text otherwise, and else None."""
    if now.sequence_length is None:
        return None
    length = before.sequence_length
    if length is None:
        # The count of predictions shows where a short text, or a short context, gave the same sequences.
        if not before.is_language_model or before.tokens == now.tokens:
            return None
        length = _EARLY_TEXT_LENGTH if before.text_digest else _EARLY_SAMPLE_LENGTH
    most_tokens = max(before.tokens or 0, now.tokens or 0)
    is_one_sequence = before.is_language_model and most_tokens < min(length, now.sequence_length)
    return None if length == now.sequence_length or is_one_sequence else length


def error_of_difference(before: ModelRun, now: ModelRun) -> float:
    """Returns the standard error of the difference between two comparable KLs, or 0 if the new run has none."""
    # Samples differ with the device and the source, so only a text with a digest is known to give the same tokens.
    if now.text_digest and before.tokens == now.tokens:
        paired = paired_difference(now.kl_parts, before.kl_parts)
        if paired:
            return paired.error
    if not now.kl_stderr or not now.kl or before.kl is None:
        return 0.0
    error_before = before.kl_stderr
    if error_before is None:  # take its tokens to scatter as ours do, in proportion to their mean
        token_ratio = now.tokens / before.tokens if now.tokens and before.tokens and before.tokens > 0 else 1
        error_before = before.kl * now.kl_stderr / now.kl * math.sqrt(token_ratio)
    return unpaired_difference(now.kl, now.kl_stderr, before.kl, error_before).error
