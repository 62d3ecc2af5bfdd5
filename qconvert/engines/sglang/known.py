"""What running SGLang has shown."""

from pathlib import Path

from qconvert.engines.serving.knowledge import Knowledge
from qconvert.engines.sglang.config_lists import LIST_CLASSES

KNOWN = Knowledge("sglang", "SGLang", Path(__file__).parent, LIST_CLASSES)
