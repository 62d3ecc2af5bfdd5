"""vLLM: its rules, the results of its conformance runs, and its runner. Start at `engine.py`."""
