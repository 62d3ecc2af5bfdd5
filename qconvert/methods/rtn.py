"""Rounding to nearest. It needs no pass over the model: the jobs round each tile as they read it."""

from qconvert.methods.method import Method, Tolerance
from qconvert.plan.method_traits import ROUND_TO_NEAREST

RTN = Method(ROUND_TO_NEAREST, title="Rounding to nearest", tolerance=Tolerance(steps=0.51))
