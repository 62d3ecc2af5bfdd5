"""What an engine's file provides: rules that object to a checkpoint, and the evidence that can support a yes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from qconvert.engines.case import Case, Deployment
from qconvert.layouts.registry import DENSE, READERS
from qconvert.models.roles import Role

CT, FP8, MODELOPT, COMFYUI, TORCHAO = "compressed-tensors", "fp8", "modelopt", "comfyui", "torchao"
SERVED = (CT, FP8, MODELOPT)
QUANTIZED = tuple(reader.name for reader in READERS)
EVERY = (*QUANTIZED, DENSE)
ONE_FILE = "One file has no config of its own; name the whole model folder."
NO_CONFIG = "No config.json names its architecture; convert the whole model folder."
NOT_RUN = "not run"
RANKS = {False: 0, None: 1, True: 2}  # by `loads`, from the worst

Subject = TypeVar("Subject", Case, Deployment)


@dataclass(frozen=True)
class Verdict:
    engine: str
    loads: bool | None  # None if we do not know
    reason: str  # with the fix, if it does not load
    evidence: str  # such as "ran with transformers 5.27" or "read in vLLM 0.35"
    gpus: Mapping[str, bool] | None = None  # by generation, where they differ; `loads` is then False

    @property
    def rank(self) -> int:
        return RANKS[self.loads]


@dataclass(frozen=True)
class Rule(Generic[Subject]):
    """A rule never says yes: only a run can."""

    layouts: Collection[str]
    applies: Callable[[Subject], object]  # if it gives a layer's name, that fills {layer} in the reason
    loads: bool | None
    reason: str
    evidence: str


@dataclass(frozen=True)
class Engine:
    name: str
    weights: Sequence[Rule[Case]]
    models: Sequence[Rule[Deployment]]
    support: Callable[[Deployment], Verdict]  # what is known of checkpoints like this one
    # Objections from the generated tables: forms with no kernel, and layers that the config misses.
    checks: Sequence[Callable[[Deployment], Iterable[Verdict]]] = ()

    def objections(self, deployment: Deployment) -> Iterator[Verdict]:
        for entry in self.models:
            if deployment.layout in entry.layouts and (found := entry.applies(deployment)):
                yield Verdict(
                    self.name, entry.loads, entry.reason.format(layer=found, ranks=deployment.ranks), entry.evidence
                )
        for rule in self.weights:
            for case in deployment.cases if deployment.layout in rule.layouts else ():
                if found := rule.applies(case):
                    reason = rule.reason.format(scheme=case.scheme.name, layer=found, ranks=deployment.ranks)
                    yield Verdict(self.name, rule.loads, reason, rule.evidence)
        for check in self.checks:
            yield from check(deployment)


DEPARTS: Rule[Deployment] = Rule(
    EVERY, lambda s: min(s.departures, default=None), None, "{layer} is stored otherwise than the config says.", NOT_RUN
)


REARRANGED: Rule[Deployment] = Rule(
    EVERY,
    lambda s: s.reading.is_in_mlx_form(s.model),
    False,
    "mlx-lm has rearranged its tensors; start from the original model.",
    "ran with mlx-lm",
)


def with_role(*roles: Role) -> Callable[[Case], object]:
    return lambda case: case.first(lambda layer: layer.role in roles)


def ragged(case: Case) -> str | None:
    return case.first(lambda layer: case.scheme.is_ragged(layer.columns))
