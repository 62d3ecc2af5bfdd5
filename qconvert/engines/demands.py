"""What the engines ask of a plan, all together, so that the planner need name none of them.

Each function puts one question of `interface.Engine` to every engine, and joins the answers.
"""

from collections.abc import Callable, Collection

from qconvert.engines.deployment import Deployment
from qconvert.engines.interface import Engine
from qconvert.engines.layer_lookup import engines_agree, listed_names
from qconvert.engines.registry import DEFAULT_ENGINES, ENGINES
from qconvert.io.json_documents import Json
from qconvert.layouts.common.conv1d import Conv1dForm
from qconvert.layouts.common.reader_and_writer import Description
from qconvert.models.model import Model
from qconvert.schemes.scheme import Scheme
from qconvert.weights.weight import Weight


def required_layouts(targets: Collection[str]) -> list[str]:
    """Returns the layouts of those targets that load only one."""
    return [engine.layout for engine in ENGINES.values() if engine.layout and engine.name in targets]


def can_quantize(model: Model, module: str) -> bool:
    """Whether some engine is known to take this module as a quantized linear layer."""
    return any(engine.can_quantize(model, module) for engine in ENGINES.values())


def conv1d_form(layout: str, targets: Collection[str]) -> Conv1dForm | None:
    """Returns how a layout is to store Conv1D layers. None if no engine runs them in it.

    Where engines differ, a target prevails, and then the order of the default engines.
    """
    preferred = [*DEFAULT_ENGINES, *ENGINES]
    targeted = [name for name in preferred if name in targets]
    for name in targeted + preferred:
        if layout in ENGINES[name].conv1d_forms:
            return ENGINES[name].conv1d_forms[layout]
    return None


def runs_conv1d(layout: str) -> bool:
    """Whether some engine runs quantized Conv1D layers in this layout."""
    return any(layout in engine.conv1d_forms for engine in ENGINES.values())


def check_conv1d(form: Conv1dForm, scheme: Scheme, name: str) -> None:
    """Raises InputError if the engine that takes this form cannot decode a Conv1D weight from this scheme."""
    for engine in ENGINES.values():
        engine.check_conv1d(form, scheme, name)


def quantized_stack_name(model: Model, stack: str, layout: str) -> str | None:
    """Returns the name under which a stack of experts is quantized whole. None if they are written one by one."""
    for engine in ENGINES.values():
        name = engine.quantized_stack_name(model, stack, layout)
        if name:
            return name
    return None


def splits_unquantized_stacks(model: Model, layout: str, quantizes_experts: bool) -> bool:
    """Whether the stacks of experts that stay unquantized must be split too."""
    return any(engine.splits_unquantized_stacks(model, layout, quantizes_experts) for engine in ENGINES.values())


def config_settings(weights: Collection[Weight], layout: str, conv1d: Conv1dForm | None) -> Json:
    """Returns what a quantization config must also say for engines to load these quantized weights."""
    settings: Json = {}
    for engine in ENGINES.values():
        settings |= engine.config_settings(weights, layout, conv1d)
    return settings


def draft_names(model: Model, module: str) -> list[str]:
    """Returns what engines call a module of a draft layer, where that is not its name in the files."""
    names = []
    for engine in ENGINES.values():
        names += engine.draft_names(model, module)
    return names


def respelled(
    description: Description, read_back: Callable[[Description], Deployment]
) -> tuple[Description, Deployment]:
    """Returns the description with the names added under which engines look its layers up, and how it reads back.

    Each engine matches names in its own way, so one's entries may take layers from another. The earlier then prevails.
    Entries that would misdescribe another layer are left out as well, and that engine's verdict says what it misses.
    """
    deployment = read_back(description)
    earlier: list[Engine] = []
    for name in dict.fromkeys([*DEFAULT_ENGINES, *ENGINES]):
        for step in (ENGINES[name].reworded, ENGINES[name].respelled):
            proposal = step(description, deployment)
            if proposal is description:
                continue
            proposed = read_back(proposal)
            misleads = any(_misbuilt(engine, proposed) - _misbuilt(engine, deployment) for engine in earlier)
            if not misleads and _describes_as_well(proposed, deployment):
                description, deployment = proposal, proposed
        earlier.append(ENGINES[name])
    return description, deployment


def _describes_as_well(proposed: Deployment, present: Deployment) -> bool:
    """Whether a config with more entries still gives every weight its scheme, and skips no further one."""
    reads_alike = _schemes_by_name(proposed) == _schemes_by_name(present)
    return reads_alike and _wrongly_skipped(proposed) <= _wrongly_skipped(present)


def _schemes_by_name(deployment: Deployment) -> dict[str, Scheme | None]:
    return {weight.name: weight.scheme for weight, _ in deployment.weights}


def _wrongly_skipped(deployment: Deployment) -> set[str]:
    """Returns the names of the quantized weights that the config skips, under a name that a loader has for them."""
    reader = deployment.reader
    skipped = set()
    for weight, _ in deployment.weights:
        names = [weight.module, *listed_names(deployment.model, weight.module)] if weight.scheme else []
        if reader and any(map(reader.is_skipped, names)) and not engines_agree(deployment, weight):
            skipped.add(weight.name)
    return skipped


def _misbuilt(engine: Engine, deployment: Deployment) -> set[str]:
    """Returns the names of the weights whose layers an engine would build otherwise than they are stored."""
    weights = (weight for weight, _ in deployment.weights)
    return {weight.name for weight in weights if engine.builds_as_stored(deployment, weight) is False}
