"""Which engines load which output, and how we know."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from qconvert.checkpoint.documents import Json
from qconvert.layouts.weight import Weight
from qconvert.models.model import Model
from qconvert.targets.case import Case, Setting, cases_of
from qconvert.targets.table import DENSE, TABLE, Engine

ENGINES = tuple(TABLE)


@dataclass(frozen=True)
class Verdict:
    engine: str
    loads: bool | None  # None if we do not know
    reason: str  # with the way out, if it does not load
    evidence: str  # such as "ran with transformers 5.27" or "read in vLLM 0.35"


def verdicts(
    layout: str,
    weights: Sequence[Weight],
    model: Model,
    tensor_parallel: int = 1,
    stored: Json | None = None,
    one_file: bool = False,
) -> list[Verdict]:
    """One for each engine, from headers alone. `weights` are all of the checkpoint's, dense ones included.

    `stored` is the quantization config of a checkpoint that exists. Without it, the config is the one we would write.
    `one_file` is for a file that was named by itself, whatever config lay beside it.
    """
    setting, cases = cases_of(weights, model, tensor_parallel, stored, one_file)
    layout = layout if cases else DENSE
    # A certain failure outranks a doubt, and a doubt success.
    return [
        min(
            _applicable(name, engine, layout, setting, cases),
            key=lambda verdict: (False, None, True).index(verdict.loads),
        )
        for name, engine in TABLE.items()
    ]


def _applicable(name: str, engine: Engine, layout: str, setting: Setting, cases: list[Case]) -> Iterator[Verdict]:
    for rule in engine.weights:
        for case in cases if layout in rule.layouts else ():
            if found := rule.applies(case):
                reason = rule.reason.format(scheme=case.scheme.name, layer=found, ranks=setting.ranks)
                yield Verdict(name, rule.loads, reason, rule.evidence)
    for entry in engine.models:
        if layout in entry.layouts and entry.applies(setting):
            yield Verdict(name, entry.loads, entry.reason.format(ranks=setting.ranks), entry.evidence)
    yield Verdict(name, *engine.layouts.get(layout, (None, f"Nothing is known of the {layout} layout in it.", "none")))
