"""The record that describes a method, and what a method that runs the model has to provide."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from qconvert.inference.progress import StartProgress
from qconvert.plan.method_traits import MethodTraits

if TYPE_CHECKING:
    from qconvert.backends.select import Device
    from qconvert.plan.request import Dataset
    from qconvert.plan.schedule import Job
    from qconvert.plan.source import StoredModel
    from qconvert.runtime.chosen_codes import OutputError


@dataclass(frozen=True)
class Tolerance:
    """How far one way of choosing codes may leave a weight from its source."""

    steps: float  # the worst value's error, in steps of its block's grid
    growth: float = 1.0  # of the relative error, over the limit for rounding to nearest
    ruin: float = 0.35  # neither that nor an option widens a limit past this, where a model stops working
    gain: float = 0.0  # how far the gain may lie from 1; if zero, that goes by the weight's error


class MethodSummary(NamedTuple):
    """What a method's run of the model adds to the record."""

    name: str
    # The error in each layer's outputs on held-out tokens, by the name of its quantized weight.
    errors: dict[str, "OutputError"]
    # The numbers of tokens and weights, under their keys in the record's `summary.method`.
    counts: dict[str, int]
    # How many layers an earlier, interrupted run had finished.
    resumed_layers: int


class ModelPass(Protocol):
    """What chooses codes by running the model, before the jobs write any shard."""

    def choose_device(self, device: str, threads: int | None) -> "Device":
        """Returns where the model will run, given `--device`. Raises if it cannot run on this machine."""

    def choose_codes(
        self,
        source: "StoredModel",
        dataset: "Dataset",
        jobs: Sequence["Job"],
        folder: Path,
        machine: "Device",
        start_progress: StartProgress,
    ) -> tuple[list["Job"], MethodSummary]:
        """Leaves codes and scales in `folder`, through `runtime.chosen_codes`, and returns jobs that point at them.

        The folder outlives an interrupted run, so the pass may also keep there what it needs to resume.
        """


@dataclass(frozen=True)
class Method:
    """One choice of `--method`. The planner, the pipeline, the checks and the reports know a method only by this."""

    traits: MethodTraits
    # Its name in a sentence of a report.
    title: str
    # The limits to which `quantize` and `verify` hold a weight that is stamped with this method.
    tolerance: Tolerance
    # Its scale rule if the user names none. None lets the planner pick the best for the schemes.
    scale_rule: str | None = None
    # For a method that runs the model, imports the pass that does so. That import may load torch.
    load_pass: Callable[[], ModelPass] | None = None

    @property
    def name(self) -> str:
        return self.traits.name
