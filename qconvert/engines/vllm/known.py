"""What running vLLM has shown."""

from pathlib import Path

from qconvert.engines.serving.knowledge import Knowledge
from qconvert.engines.vllm.config_lists import LIST_CLASSES

KNOWN = Knowledge("vllm", "vLLM", Path(__file__).parent, LIST_CLASSES)
