"""What an engine's folder provides: rules that object to a checkpoint, evidence for a yes, and demands on a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from qconvert.engines.deployment import Deployment, WeightGroup
from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.common.reader_and_writer import Description
from qconvert.layouts.registry import DENSE, READERS
from qconvert.models.model import Model
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight

# The layouts that rules speak of.
CT = "compressed-tensors"
FP8 = "fp8"
MODELOPT = "modelopt"
COMFYUI = "comfyui"
TORCHAO = "torchao"
SERVED = (CT, FP8, MODELOPT)  # those that we write for serving engines
QUANTIZED = tuple(reader.name for reader in READERS)
EVERY = (*QUANTIZED, DENSE)

NOT_RUN = "not run"
RANKS = {False: 0, None: 1, True: 2}  # by a verdict's `loads`, from the worst

Subject = TypeVar("Subject", WeightGroup, Deployment)
Cause = TypeVar("Cause")


@dataclass(frozen=True)
class Verdict:
    """Whether one engine loads a checkpoint, and how that is known."""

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
    """A reason why an engine fails, or may fail, on a checkpoint. A rule never says yes: only a run can."""

    layouts: Collection[str]
    applies: Callable[[Subject], object]  # if it gives a layer's name, that fills {layer} in the reason
    loads: bool | None
    reason: str  # it may also have {ranks} and, in a rule on weights, {scheme}
    evidence: str


class Rules(list[Rule[Subject]]):
    """An engine's rules, in the order of their definitions. A decorator adds the function below it as a rule."""

    def fails(
        self, layouts: Collection[str], reason: str, evidence: str
    ) -> Callable[[Callable[[Subject], Cause]], Callable[[Subject], Cause]]:
        """The engine fails on a checkpoint in one of these layouts if the function returns a true value."""
        return self._adding(layouts, False, reason, evidence)

    def may_fail(
        self, layouts: Collection[str], reason: str, evidence: str
    ) -> Callable[[Callable[[Subject], Cause]], Callable[[Subject], Cause]]:
        """It is unknown whether the engine loads such a checkpoint."""
        return self._adding(layouts, None, reason, evidence)

    def _adding(
        self, layouts: Collection[str], loads: bool | None, reason: str, evidence: str
    ) -> Callable[[Callable[[Subject], Cause]], Callable[[Subject], Cause]]:
        def add(applies: Callable[[Subject], Cause]) -> Callable[[Subject], Cause]:
            self.append(Rule(layouts, applies, loads, reason, evidence))
            return applies

        return add


class Engine(ABC):
    """One engine. It must give `support`. Every other member has a default that asks for nothing."""

    name: ClassVar[str]  # the value of --target, and of `engine` in a record
    title: ClassVar[str]  # its name in a sentence
    runner: ClassVar[Path | None] = None  # its script for `verify --run`; inference/trial/__init__.py describes one
    model_rules: ClassVar[Sequence[Rule[Deployment]]] = ()  # each is asked about the whole checkpoint
    weight_rules: ClassVar[Sequence[Rule[WeightGroup]]] = ()  # each is asked about every form of weight in it
    layout: ClassVar[str | None] = None  # the layout that --target gives it, if it loads only one of ours
    conv1d_forms: ClassVar[Mapping[str, Conv1dForm]] = {}  # by layout: how it takes quantized Conv1D layers

    # Its verdict on a checkpoint.

    @abstractmethod
    def support(self, deployment: Deployment) -> Verdict:
        """Returns what runs have shown of checkpoints like this one, whatever the rules say."""

    def further_objections(self, deployment: Deployment) -> Iterable[Verdict]:
        """Returns the objections that no rule can state, such as those that come from a generated table."""
        return ()

    def stand_in(self, deployment: Deployment) -> str | None:
        """Returns the name of another engine, if its verdict on this checkpoint counts as this one's."""
        return None

    def objections(self, deployment: Deployment) -> Iterator[Verdict]:
        """Yields every reason why it fails, or may fail, on this checkpoint."""
        yield from self._objections_to_model(deployment)
        yield from self._objections_to_weights(deployment)
        yield from self.further_objections(deployment)

    def verdict(self, deployment: Deployment) -> Verdict:
        """Returns the worst of its objections and its support."""
        return _worst([*self.objections(deployment), self.support(deployment)])

    def _objections_to_model(self, deployment: Deployment) -> Iterator[Verdict]:
        """Yields a verdict for each rule about the whole model that applies to this checkpoint."""
        for rule in self.model_rules:
            if deployment.layout not in rule.layouts:
                continue
            cause = rule.applies(deployment)
            if cause:
                reason = rule.reason.format(layer=cause, ranks=deployment.ranks)
                yield Verdict(self.name, rule.loads, reason, rule.evidence)

    def _objections_to_weights(self, deployment: Deployment) -> Iterator[Verdict]:
        for rule in self.weight_rules:
            if deployment.layout not in rule.layouts:
                continue
            for group in deployment.groups:
                cause = rule.applies(group)
                if cause:
                    reason = rule.reason.format(scheme=group.scheme.name, layer=cause, ranks=deployment.ranks)
                    yield Verdict(self.name, rule.loads, reason, rule.evidence)

    # How it builds a model's layers. `fused_sets.py` and `layer_lookup.py` join these answers.

    def fused_members(self, model: Model, module: str) -> Sequence[str] | None:
        """Returns the last names of the layers that it fuses with this one, itself included, the leader first.

        The result is empty for a layer that it builds alone, and None if that is unknown.
        """
        return None

    def can_quantize(self, model: Model, module: str) -> bool:
        """Whether it is known to build this module as a linear layer, and to quantize that if the config says so."""
        return False

    def listed_names(self, model: Model, module: str) -> list[str]:
        """Returns the names under which a config that was written for it may list this module."""
        return []

    def knows_layers(self, deployment: Deployment) -> bool:
        """Whether we know how it finds this checkpoint's layers in the config's skip and target lists."""
        return False

    def builds_as_stored(self, deployment: Deployment, weight: Weight) -> bool | None:
        """Whether the config has it build this weight's layer in the weight's scheme. None if that is unknown."""
        return None

    def vouches_for(self, deployment: Deployment, weight: Weight) -> bool:
        """Whether it builds this weight's layer as it is stored, in a layout of which no other engine has a say."""
        return False

    # Its demands on a plan. `demands.py` joins these answers.

    def never_quantizes(self, deployment: Deployment, modules: Iterable[str]) -> Collection[str]:
        """Returns those of these linear layers that it builds unquantized, whatever the config says."""
        return ()

    def quantized_stack_name(self, model: Model, stack: str, layout: str) -> str | None:
        """Returns the name under which it takes this stack of experts quantized whole, if it needs that."""
        return None

    def splits_unquantized_stacks(self, model: Model, layout: str, quantizes_experts: bool) -> bool:
        """Whether it needs even the stacks of experts that stay unquantized to be split."""
        return False

    def check_conv1d(self, form: Conv1dForm, scheme: Scheme, name: str) -> None:
        """Raises InputError if this form is its own, and it cannot decode a Conv1D weight from this scheme."""
        return

    def config_settings(self, weights: Collection[Weight], layout: str, conv1d: Conv1dForm | None) -> Json:
        """Returns what the quantization config must also say for it to load these quantized weights."""
        return {}

    def draft_names(self, model: Model, module: str) -> list[str]:
        """Returns what it calls a module of a draft layer, where that is not the name in the files."""
        return []

    def reworded(self, description: Description, deployment: Deployment) -> Description:
        """Returns the description with other words for the entries that it would misread, or else the same object."""
        return description

    def respelled(self, description: Description, deployment: Deployment) -> Description:
        """Returns the description with its own names for the layers that it would miss, or else the same object."""
        return description

    # Its part in `verify --run`.

    def source_settings(self, config: Json) -> Json:
        """Returns more entries for its runner's job, with which it runs the source as that is meant to be run."""
        return {}


def _worst(verdicts: Sequence[Verdict]) -> Verdict:
    """A failure outranks a doubt, and a doubt success. A GPU is named as loading only if nothing speaks against it."""
    worst = min(verdicts, key=lambda verdict: (verdict.rank, verdict.gpus is not None))
    if worst.gpus is None:
        return worst
    if any(verdict.loads is None for verdict in verdicts):
        failing = {gpu: False for gpu, loads in worst.gpus.items() if not loads}
        return replace(worst, gpus=failing)
    outcomes = [verdict.gpus for verdict in verdicts if verdict.gpus]
    gpus = {}
    for gpu in worst.gpus:
        gpus[gpu] = all(outcome.get(gpu, True) for outcome in outcomes)
    loading = " and ".join(gpu for gpu, loads in gpus.items() if loads)
    reason = f"{worst.reason} It loads on {loading}." if loading else worst.reason
    return replace(worst, gpus=gpus, reason=reason)
