"""Checkpoint files: headers, indexes and the places that their bytes come from."""
