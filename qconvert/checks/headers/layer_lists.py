"""A config's skip and target lists, held to which layers are really quantized.

A list may name a layer as the files do or as either loader does. The gate takes any of these names, and the engines'
verdicts say which engine misses which.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from qconvert.engines.deployment import Deployment
from qconvert.engines.layer_lookup import answers_of_engines, engines_agree
from qconvert.engines.vllm.draft_layers import builds_draft_as_declared, declares_draft
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode, Severity
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.reader_and_writer import Reader
from qconvert.layouts.mlx.layout import MlxReader
from qconvert.layouts.modelopt import SIDE_FILE, ModelOptReader
from qconvert.layouts.reading import Reading
from qconvert.models.model import Model
from qconvert.models.names import is_later_expert
from qconvert.models.roles import LINEAR_TO_LOADERS, Role
from qconvert.weights.weight import Weight

ROLES_TO_LIST = LINEAR_TO_LOADERS - {Role.CONV1D}  # what a config has to list when it is not quantized
# Roles that are linear layers only to some loaders, so a config that forgets them may still work.
UNCERTAIN_ROLES = frozenset({Role.ROUTER, Role.UNKNOWN, Role.SENSITIVE})
SCALES_DROPPED = "A loader drops its scales and casts the bare codes"


def audit_lists(reading: Reading, model: Model, whole: bool) -> Iterator[Finding]:
    """Yields a finding for each layer that is quantized and skipped, or unquantized and not skipped.

    `whole` is False for one file, which may be a single shard of a model.
    """
    deployment = Deployment(reading, model)
    if deployment.reader is None:
        return
    findings = list(_ListAudit(deployment, deployment.reader).findings(whole))
    yield from findings
    if not any(finding.severity == "error" for finding in findings):
        yield from _audit_side_file(deployment, whole)


def _audit_side_file(deployment: Deployment, whole: bool) -> Iterator[Finding]:
    """Yields the errors in ModelOpt's side file, which TensorRT-LLM reads and which has a skip list of its own."""
    side_reader = deployment.reader.by_side_file() if isinstance(deployment.reader, ModelOptReader) else None
    if not side_reader:
        return
    side_deployment = Deployment(replace(deployment.reading, reader=side_reader), deployment.model)
    for finding in _ListAudit(side_deployment, side_reader).findings(whole):
        if finding.severity == "error" and finding.subject.removesuffix(".weight") not in deployment.departures:
            yield replace(finding, mend=f"{finding.mend}, in {SIDE_FILE}")


@dataclass
class _ListAudit:
    """Holds the lists of one config, as this reader understands them, to a model's weights."""

    deployment: Deployment
    reader: Reader

    def findings(self, whole: bool) -> Iterator[Finding]:
        """Yields a finding for each weight that the lists have wrong and, in a whole model, for a tied head."""
        model = self.deployment.model
        departures = self.deployment.departures
        for weight in self.deployment.reading.weights.values():
            if weight.module in departures:
                continue
            if weight.scheme:
                if self._is_wrongly_skipped(weight):
                    yield _not_declared(weight)
            elif model.role(weight.name) in ROLES_TO_LIST:
                yield from self._audit_unquantized(weight)
        if whole:
            for module in model.needed_heads:
                if self.reader.declares(module) and self._declares(module):
                    yield _not_ignored(module, "it is tied to the embedding", "error")

    @cached_property
    def _module_names(self) -> ModuleNames:
        return ModuleNames(self.deployment.model.config)

    def _names_of(self, module: str) -> list[str]:
        """Returns the names by which a list may mean this module, with the stored one first."""
        if isinstance(self.reader, MlxReader):
            return [module]
        return self._module_names.of(module)

    def _declares(self, module: str) -> bool | None:
        """Whether the config has loaders expect this module quantized, going by all of its names."""
        names = self._names_of(module)
        if any(self.reader.is_skipped(name) for name in names):
            return False
        answers = [self.reader.declares(name) for name in names]
        if answers[0] is not False:
            return answers[0]
        if True in answers:
            return True
        return None if None in answers else False

    def _is_wrongly_skipped(self, weight: Weight) -> bool:
        """Whether the config has loaders build this quantized weight's layer unquantized."""
        if is_later_expert(weight.name) and self.reader.declares(weight.module):
            return False  # loaders look up only the first, and a model may have 90,000
        return self._declares(weight.module) is False and not engines_agree(self.deployment, weight)

    def _audit_unquantized(self, weight: Weight) -> Iterator[Finding]:
        """Yields a finding for an unquantized layer, if the config declares it quantized."""
        role = self.deployment.model.role(weight.name)
        if role is Role.DRAFT or "shared_head" in weight.module:
            severity = self._severity_in_draft(weight, role)
        else:
            severity = self._severity_in_model(weight, role)
        if severity:
            yield _not_ignored(weight.module, f"it is unquantized ({role.value})", severity)

    def _severity_in_model(self, weight: Weight, role: Role) -> Severity | None:
        """Returns how grave it is that this layer is unquantized, or None if loaders expect that."""
        if not self._declares(weight.module) or engines_agree(self.deployment, weight):
            return None
        if not self.reader.declares(weight.module) and True in answers_of_engines(self.deployment, weight):
            return None  # a target reaches it under one loader's name only
        is_certain = role not in UNCERTAIN_ROLES or False in answers_of_engines(self.deployment, weight)
        return "error" if is_certain else "warning"

    def _severity_in_draft(self, weight: Weight, role: Role) -> Severity | None:
        """Returns how grave it is that this part of a draft layer is unquantized, or None if loaders expect that.

        Draft layers go by vLLM's reading of the config, since transformers builds none.
        """
        module = weight.module
        is_declared = declares_draft(self.reader, module, self._names_of(module), self._declares(module))
        if not is_declared or engines_agree(self.deployment, weight):
            return None
        is_certain = role is Role.DRAFT and builds_draft_as_declared(self.reader, self.deployment.model, module)
        return "error" if is_certain else "warning"


def _not_declared(weight: Weight) -> Finding:
    problem = "it is quantized, but the config ignores it"
    return Finding(FindingCode.NOT_DECLARED, weight.name, problem, SCALES_DROPPED, "Take it out of the ignore list")


def _not_ignored(module: str, state: str, severity: Severity) -> Finding:
    problem = f"{state}, but the config declares it quantized"
    if severity == "error":
        effect = "A loader leaves its scale uninitialised, and the logits are NaN"
    else:
        effect = "A loader may look for its scale and fail"
    mend = f"Add {module} to the config's ignore list"
    return Finding(FindingCode.NOT_IGNORED, module, problem, effect, mend, severity)
