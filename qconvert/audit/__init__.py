"""Faults that headers and config reveal, in any layout."""
