"""Which engines load which output, how we know, and what each engine asks of a plan.

An engine is one folder, and one line of `registry.py`. `interface.Engine` lists what the folder provides.
"""

from qconvert.engines.interface import Verdict as Verdict
from qconvert.engines.registry import ENGINES as ENGINES
from qconvert.engines.registry import verdicts as verdicts
