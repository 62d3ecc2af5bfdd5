"""The methods that `--method` names: the ways of choosing a weight's codes.

To add one, write a file or a folder that defines a `Method` (see `method.py`, and `gptq/` for an example), and list it
in `METHODS`. Nothing else names a method. This module imports neither torch nor NumPy, since `--help` loads it.
"""

from qconvert.methods.gptq import GPTQ
from qconvert.methods.method import Method
from qconvert.methods.rtn import RTN
from qconvert.methods.tune import TUNE

METHODS: dict[str, Method] = {method.name: method for method in (RTN, GPTQ, TUNE)}


def moves_weights(name: str | None) -> bool:
    """Whether the method that a stamp or a record names moves weights on purpose. False for an unknown name."""
    return name in METHODS and METHODS[name].traits.moves_weights
