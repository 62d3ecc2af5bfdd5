"""The steps by which `plan/steps/adapter/step.py` lays an adapter over a source."""
