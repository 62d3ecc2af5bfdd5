"""What the user asks of a comparison of predictions. This module imports no torch."""

from dataclasses import dataclass
from pathlib import Path

from qconvert.io.json_documents import Json
from qconvert.plan.request import Dataset


@dataclass(frozen=True)
class LogitsRequest:
    """What `--logits` or `--max-kl`, and the flags that go with them, ask for."""

    text: Path | None = None
    tokens: int | None = None  # None takes the default, or what the stored reference has
    sequence_length: int | None = None
    reference: Path | None = None
    trust_remote_code: bool = False
    needs_kl: bool = False  # a model that gives embeddings is then refused
    fitted: Dataset | None = None  # what a method is fitted to, if that is the same text

    @property
    def settings(self) -> Json:
        """These flags as entries of the record's `options`, which names no local folder."""
        return {
            "text": self.text.name if self.text else None,
            "tokens": self.tokens,
            "sequence_length": self.sequence_length,
            "reference": self.reference.name if self.reference else None,
        }
