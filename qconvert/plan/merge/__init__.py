"""The steps by which `plan/adapter.py` lays an adapter over a source."""
