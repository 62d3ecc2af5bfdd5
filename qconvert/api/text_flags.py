"""The flags that say what a model is run on. In `quantize` they serve both what is fitted and what is measured."""

from dataclasses import dataclass, replace

from qconvert import defaults
from qconvert.errors import InputError
from qconvert.inference.logits_request import LogitsRequest
from qconvert.inputs.locate import Source, path_of
from qconvert.methods import METHODS
from qconvert.options import MAX_TOKENS, MIN_TOKENS, check_tokens
from qconvert.plan.request import Dataset, read_dataset


def logits_request(
    text: Source | None,
    tokens: int | None,
    sequence_length: int | None,
    reference: Source | None,
    trust_remote_code: bool,
) -> LogitsRequest:
    """Returns what the flags ask for, once they are checked."""
    if tokens is not None:
        check_tokens(tokens, defaults.SEED)
    if sequence_length is not None and not MIN_TOKENS <= sequence_length <= MAX_TOKENS:
        raise InputError(f"--sequence-length is {sequence_length}. Give a number from {MIN_TOKENS} to {MAX_TOKENS:,}.")
    return LogitsRequest(
        text=None if text is None else path_of(text),
        tokens=tokens,
        sequence_length=sequence_length,
        reference=None if reference is None else path_of(reference),
        trust_remote_code=trust_remote_code,
    )


def refuse_without_logits(**flags: object) -> None:
    """Raises for the first of these options that has a value. Each of them needs `--logits`."""
    for name, value in flags.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} needs --logits.")


@dataclass(frozen=True)
class TextFlags:
    """The flags of `quantize`, as they were given."""

    text: Source | None
    tokens: int | None
    sequence_length: int | None
    seed: int | None
    trust_remote_code: bool

    def divide(self, fits: bool, measures: bool, usual_tokens: int) -> tuple[Dataset | None, LogitsRequest | None]:
        """Returns what the model is fitted to, if it `fits`, and what the output is judged on, if it `measures`.

        With both, `tokens` or else `usual_tokens` are fitted to. The output is judged on no more than that, and
        never on the same rows.
        """
        self._refuse_unused(fits, measures)
        request = logits_request(self.text, self.tokens, self.sequence_length, None, self.trust_remote_code)
        request = replace(request, needs_kl=True)
        if not fits:
            return None, request if measures else None

        tokens = usual_tokens if self.tokens is None else self.tokens
        seed = defaults.SEED if self.seed is None else self.seed
        check_tokens(tokens, seed)
        if not measures:
            return read_dataset(self.text, tokens, seed, self.trust_remote_code), None
        judged_tokens = max(min(defaults.LOGITS_TOKENS, tokens), self.sequence_length or 0)
        dataset = read_dataset(self.text, tokens, seed, self.trust_remote_code, held_out_tokens=judged_tokens)
        return dataset, replace(request, tokens=judged_tokens, fitted=dataset)

    def _refuse_unused(self, fits: bool, measures: bool) -> None:
        if self.sequence_length is not None and not measures:
            raise InputError("--sequence-length needs --max-kl.")
        is_text_unused = not measures and (self.text, self.tokens) != (None, None)
        if not fits and (is_text_unused or self.seed is not None):
            names = " or ".join(name for name, method in METHODS.items() if method.traits.runs_model)
            needed = f"--method {names}, or a --transform"
            raise InputError(f"--text, --tokens and --seed need {needed}. The first two also serve --max-kl.")
