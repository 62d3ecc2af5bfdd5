"""Code that runs inside a serving engine's own Python, and drives that engine's loader on a machine with no GPU.

That Python may lack qconvert's dependencies and be as old as 3.10, so nothing here imports the rest of qconvert.
`loader.py` says what each engine provides. `survey.py` learns how it builds a model, and `loading.py` whether it takes
a checkpoint. Both serve the user's own engine, through `inference/trial/`, and the conformance run that writes the
tables.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from qconvert.probe.loader import Loader


def start(engine: str, capability: int) -> "Loader":
    """Pretends a GPU of this compute capability, such as 90, and then imports the engine. A process does this once."""
    import_module(f"{__name__}.{engine}_pretence").pretend(capability)
    loader: Loader = import_module(f"{__name__}.{engine}_loader").LOADER
    return loader
