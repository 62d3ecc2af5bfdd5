"""The layout that mlx-lm reads and writes: its tensors, its names for them, and the config keys that it needs."""
