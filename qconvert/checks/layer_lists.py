"""A config's skip and target lists, held to which layers are really quantized.

A list may name a layer as the files do or as either loader does. The gate takes any of these names, and the engines'
verdicts say which engine misses which.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from qconvert.engines.deployment import Deployment
from qconvert.engines.layer_lookup import answers_of_engines, engines_agree
from qconvert.engines.vllm.draft_layers import builds_draft_as_declared, declares_draft
from qconvert.errors import Finding
from qconvert.finding_codes import FindingCode
from qconvert.layouts.auto_round import AutoRoundReader
from qconvert.layouts.common.interfaces import Reader
from qconvert.layouts.common.module_names import ModuleNames
from qconvert.layouts.common.patterns import BY_CLASS
from qconvert.layouts.compressed_tensors import CompressedTensorsReader
from qconvert.layouts.gptq_awq import AwqReader, GptqReader
from qconvert.layouts.mlx.layout import MlxReader
from qconvert.layouts.modelopt import SIDE_FILE, ModelOptReader
from qconvert.layouts.quark import QuarkReader
from qconvert.layouts.reading import Reading
from qconvert.models.model import Model
from qconvert.models.names import is_later_expert
from qconvert.models.roles import LINEAR_TO_LOADERS, Role
from qconvert.weights.weight import Weight

EXCLUDED = LINEAR_TO_LOADERS - {Role.CONV1D}  # what a config has to list when it is not quantized
# Roles that are linear layers only to some loaders, so a config that forgets them may still work.
UNCERTAIN = frozenset({Role.ROUTER, Role.UNKNOWN, Role.SENSITIVE})
DROPPED = "A loader drops its scales and casts the bare codes"


def audit_lists(reading: Reading, model: Model, whole: bool) -> Iterator[Finding]:
    """`whole` is False for one file, which may be a single shard of a model."""
    deployment = Deployment(reading, model)
    if deployment.reader is None:
        return
    found = list(_Lists(deployment, deployment.reader).findings(whole))
    yield from found
    # TensorRT-LLM reads ModelOpt's side file, which has an exclusion list of its own.
    side = deployment.reader.by_side_file() if isinstance(deployment.reader, ModelOptReader) else None
    if side and not any(finding.severity == "error" for finding in found):
        for finding in _Lists(Deployment(replace(reading, reader=side), model), side).findings(whole):
            if finding.severity == "error" and finding.subject.removesuffix(".weight") not in deployment.departures:
                yield replace(finding, mend=f"{finding.mend}, in {SIDE_FILE}")


def _is_skipped(reader: Reader, name: str) -> bool:
    """Whether a skip list has this name, which says more than that no target list has it."""
    if isinstance(reader, CompressedTensorsReader):
        return reader.ignore.rank(name) > BY_CLASS
    if isinstance(reader, ModelOptReader | QuarkReader):
        return name in reader.excluded
    if isinstance(reader, GptqReader):
        return reader.settings.of(name) is None
    if isinstance(reader, AwqReader):
        return reader.is_skipped(name)
    if isinstance(reader, AutoRoundReader):
        return reader.listed(name)[:1] == [None]
    return reader.name != "gpt-oss" and reader.declares(name) is False  # gpt-oss declares only experts


class _Lists:
    def __init__(self, deployment: Deployment, reader: Reader) -> None:
        self.deployment = deployment
        self.model = deployment.model
        self.reader = reader
        self.names = ModuleNames(deployment.model.config)

    def findings(self, whole: bool) -> Iterator[Finding]:
        departures = self.deployment.departures
        for weight in self.deployment.reading.weights.values():
            if weight.module in departures:
                continue
            if weight.scheme and self._is_wrongly_skipped(weight):
                problem = "it is quantized, but the config ignores it"
                yield Finding(FindingCode.NOT_DECLARED, weight.name, problem, DROPPED, "Take it out of the ignore list")
            elif not weight.scheme and self.model.role(weight.name) in EXCLUDED:
                yield from self._forgotten(weight)
        if whole:
            for module in self.model.needed_heads:
                if self.reader.declares(module) and self._declares(module):
                    yield _not_ignored(module, "it is tied to the embedding", "error")

    def _names_of(self, module: str) -> list[str]:
        if isinstance(self.reader, MlxReader):
            return [module]
        return self.names.of(module)

    def _declares(self, module: str) -> bool | None:
        """Whether the config has loaders expect this module quantized, going by all of its names."""
        names = self._names_of(module)
        if any(_is_skipped(self.reader, name) for name in names):
            return False
        answers = [self.reader.declares(name) for name in names]
        if answers[0] is not False:
            return answers[0]
        if True in answers:
            return True
        return None if None in answers else False

    def _is_wrongly_skipped(self, weight: Weight) -> bool:
        if is_later_expert(weight.name) and self.reader.declares(weight.module):
            return False  # loaders look up only the first, and a model may have 90,000
        return self._declares(weight.module) is False and not engines_agree(self.deployment, weight)

    def _forgotten(self, weight: Weight) -> Iterator[Finding]:
        """The finding for an unquantized layer, if the config declares it quantized."""
        role = self.model.role(weight.name)
        is_draft = role is Role.DRAFT or "shared_head" in weight.module
        if not (self._declares_draft(weight.module) if is_draft else self._declares(weight.module)):
            return
        if engines_agree(self.deployment, weight):
            return
        if (
            not is_draft
            and not self.reader.declares(weight.module)
            and True in answers_of_engines(self.deployment, weight)
        ):
            return  # a target reaches it under one loader's name only
        if is_draft:
            is_certain = role is Role.DRAFT and builds_draft_as_declared(self.reader, self.model, weight.module)
        else:
            is_certain = role not in UNCERTAIN or False in answers_of_engines(self.deployment, weight)
        yield _not_ignored(weight.module, f"it is unquantized ({role.value})", "error" if is_certain else "warning")

    def _declares_draft(self, module: str) -> bool | None:
        """Draft layers go by vLLM's reading of the config, since transformers builds none."""
        return declares_draft(self.reader, module, self._names_of(module), self._declares(module))


def _not_ignored(module: str, why: str, severity: Literal["error", "warning"]) -> Finding:
    problem = f"{why}, but the config declares it quantized"
    effect = "A loader leaves its scale uninitialised, and the logits are NaN"
    if severity == "warning":
        effect = "A loader may look for its scale and fail"
    return Finding(
        FindingCode.NOT_IGNORED, module, problem, effect, f"Add {module} to the config's ignore list", severity
    )
