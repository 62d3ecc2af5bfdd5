"""What two models are compared on: a file, its held-out rows, the source's own samples, or a text of ours."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from qconvert.errors import InputError
from qconvert.inference.built_in_text import text_to_judge_on
from qconvert.inference.encoders import Probe, probes_for
from qconvert.inference.layered_model import LayeredModel
from qconvert.inference.pretrained import has_tokenizer
from qconvert.inference.sampling import can_sample, is_small
from qconvert.inference.sequences import USUAL_LIMITS, SequenceLimits, context_of
from qconvert.inference.tokenizing import EncodedText, encode, encode_held_out, require_tokens
from qconvert.inputs.text_file import Document, read_text
from qconvert.io.json_documents import Json
from qconvert.plan.request import Dataset

MIN_TOKENS_TO_COMPARE = 16
# A record's `text_digest` covers what is read for so many tokens, so that it names a text however much of it is run.
_DIGESTED_TOKENS = 4096
_DIGEST_CHARACTERS = 16


@dataclass(frozen=True)
class TextChoice:
    """What the user says of the text."""

    file: Path | None
    tokens: int
    sequence_length: int | None = None
    # What a method is fitted to, if it takes the same file. Then only the rows that it holds out are judged on.
    fitted: Dataset | None = None


@dataclass(frozen=True)
class JudgingText:
    """The inputs of a comparison: for a decoder `encoded`, or its own samples if that is empty, and else `probes`."""

    kind: str  # "file", "held-out", "sampled", "built-in" or "probes"
    choice: TextChoice
    digest: str | None
    encoded: EncodedText
    probes: Sequence[Probe] = ()

    @property
    def limits(self) -> SequenceLimits:
        length = self.choice.sequence_length
        return USUAL_LIMITS if length is None else SequenceLimits(window=length, sample_length=length)

    @property
    def identity(self) -> Json:
        """What a stored run must have been given, to stand for a run on this. The ids stand for the tokenizer too."""
        inputs = [self.encoded.opening, self.encoded.body[: self.choice.tokens]]
        inputs += [probe.inputs["input_ids"].tolist() for probe in self.probes if "input_ids" in probe.inputs]
        return {
            "kind": self.kind,
            "digest": hashlib.sha256(repr(inputs).encode()).hexdigest(),
            "tokens": self.choice.tokens,
            "sequence_length": self.choice.sequence_length,
        }

    @property
    def described(self) -> Json:
        """The entries of `summary.logits` that say what the text was."""
        file = self.choice.file
        return {"text": {"kind": self.kind, "name": file.name if file else None}, "text_digest": self.digest}


def judging_text(source: LayeredModel, choice: TextChoice, trust_remote_code: bool) -> JudgingText:
    """Reads and encodes the text, without running the model. Raises InputError if the model cannot be run on it."""
    checkpoint = source.source.checkpoint
    documents = None if choice.file is None else read_text(choice.file, choice.tokens)
    digest = None if choice.file is None else _digest(read_text(choice.file, _DIGESTED_TOKENS))
    if not source.is_decoder:
        if choice.sequence_length is not None:
            raise InputError(f"--sequence-length is for decoder-only language models, and {checkpoint.label} is none.")
        probes = probes_for(source.model, checkpoint, documents, choice.tokens, trust_remote_code)
        return JudgingText("file" if documents else "probes", choice, digest, EncodedText([], []), probes)

    _require_within_context(source, choice.sequence_length)
    if documents is None:
        return _without_a_file(source, choice, trust_remote_code)
    if choice.fitted:
        text = JudgingText("held-out", choice, digest, encode_held_out(checkpoint, choice.fitted))
    else:
        text = JudgingText("file", choice, digest, encode(checkpoint, documents, trust_remote_code))
    purpose = "to hold out and compare predictions on" if choice.fitted else "to compare predictions on"
    require_tokens(len(text.encoded.body), MIN_TOKENS_TO_COMPARE, purpose)
    if choice.sequence_length and len(text.encoded.opening) + len(text.encoded.body) < choice.sequence_length:
        require_tokens(len(text.encoded.body), choice.sequence_length, "for one sequence of --sequence-length")
    return text


def _without_a_file(source: LayeredModel, choice: TextChoice, trust_remote_code: bool) -> JudgingText:
    """A small model writes its own text. A large one would be read again for each token, so it is given ours."""
    checkpoint = source.source.checkpoint
    if not is_small(source) and has_tokenizer(checkpoint):
        encoded = encode(checkpoint, text_to_judge_on(choice.tokens), trust_remote_code)
        return JudgingText("built-in", choice, _digest(text_to_judge_on(_DIGESTED_TOKENS)), encoded)
    if not can_sample(source):
        raise InputError(
            f"{checkpoint.label} has no tokenizer, and is too large to sample its own text. Add its files."
        )
    return JudgingText("sampled", choice, None, encode(checkpoint, None, trust_remote_code))


def _require_within_context(source: LayeredModel, length: int | None) -> None:
    context = context_of(source)
    if length and context and length > context:
        label = source.source.checkpoint.label
        raise InputError(f"--sequence-length is {length:,}, and {label} takes at most {context:,} tokens. Give fewer.")


def _digest(documents: Sequence[Document]) -> str:
    contents = [document.content for document in documents]
    return hashlib.sha256(repr(contents).encode()).hexdigest()[:_DIGEST_CHARACTERS]
