"""Arithmetic on tiles. Backends see arrays, never names or files, and all give the same bytes."""
