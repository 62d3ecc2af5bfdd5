"""Checks that need only the names, shapes and dtypes of the tensors, and the config."""
