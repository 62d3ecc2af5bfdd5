"""What the engines ask of a plan, all together, so that the planner need name none of them.

Each function puts one question of `interface.Engine` to every engine, and joins the answers.
"""

from collections.abc import Collection

from qconvert.engines.deployment import Deployment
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


def respelled(description: Description, deployment: Deployment) -> Description:
    """Returns the description with the names added under which engines look its layers up.

    `deployment` is the checkpoint as it reads back with this description. With nothing to add, the result is the
    same object.
    """
    for engine in ENGINES.values():
        description = engine.respelled(description, deployment)
    return description
