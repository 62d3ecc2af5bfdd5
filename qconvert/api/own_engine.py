"""The user's own engine in `quantize`: it says how it builds the model, and is then given the staged output."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from qconvert.engines import ENGINES
from qconvert.engines.serving.engine import ServingEngine
from qconvert.errors import InputError
from qconvert.inference.trial.engine_survey import ask_about
from qconvert.inference.trial.engine_trial import Tried, run_trial
from qconvert.inference.trial.trial_flags import Trial
from qconvert.plan.source import StoredModel


@dataclass(frozen=True)
class OwnEngine:
    trial: Trial
    loads_output: bool  # for `--run`. With `--engine-python` alone, the engine is only asked about the model.

    @property
    def left_to_run(self) -> Mapping[str, Collection[bool | None]]:
        """The verdicts that its run may overrule: "unknown" and, if the tables are of another version, "no"."""
        if not self.loads_output:
            return {}
        return {self.trial.engine: (None,) if self.trial.has_tabled_version else (None, False)}

    @property
    def runner(self) -> Callable[[StoredModel], Tried] | None:
        """What tries the staged output, if that is asked for."""
        return self._run if self.loads_output else None

    def _run(self, output: StoredModel) -> Tried:
        return run_trial(self.trial, output.checkpoint, reference=None)

    @contextmanager
    def answering_for(self, source: StoredModel) -> Generator[list[str]]:
        """Inside the block, the engine's answer stands in for what the tables lack. Yields notes that say so."""
        if self.loads_output and source.checkpoint.is_file:
            raise InputError("--run needs a folder as the source, since an engine loads no single file.")
        engine = ENGINES[self.trial.engine]
        if not isinstance(engine, ServingEngine):
            yield []
            return
        answer = ask_about(self.trial, source)
        with engine.known.layers.with_rows(answer.rows):
            yield answer.notes


def engine_to_ask(run: str | None, targets: Sequence[str]) -> str:
    """Returns the engine that `--engine-python` has: that of `--run`, or else the one target that can be asked."""
    if run is not None:
        return run
    askable = {name for name in targets if isinstance(ENGINES[name], ServingEngine)}
    if len(askable) != 1:
        raise InputError("--engine-python needs --run, or else one --target of vllm and sglang, to say what it has.")
    return askable.pop()
