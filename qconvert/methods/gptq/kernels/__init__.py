"""GPTQ's loop over a few columns, three times: in torch, in Numba for a CPU, and in Triton for a GPU.

`torch_columns.py` is the definition. The other two do the same FP32 operations in the same order, and so give its bits.
"""

from importlib.util import find_spec

from qconvert.methods.gptq.kernels import torch_columns
from qconvert.methods.gptq.kernels.torch_columns import Columns, Outcome
from qconvert.schemes.scheme import Scheme

__all__ = ["Columns", "Outcome", "round_columns"]


def round_columns(columns: Columns, scheme: Scheme) -> Outcome:
    """Rounds some columns in turn under each candidate's scales, by the quickest kernel that their device has."""
    if columns.wanted.is_cpu:
        from qconvert.methods.gptq.kernels import numba_columns

        return numba_columns.round_columns(columns, scheme)
    if columns.wanted.is_cuda and find_spec("triton"):
        from qconvert.methods.gptq.kernels import triton_columns

        if triton_columns.works_on(columns.wanted.device):
            return triton_columns.round_columns(columns, scheme)
    return torch_columns.round_columns(columns, scheme)
