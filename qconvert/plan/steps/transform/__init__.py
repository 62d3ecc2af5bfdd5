"""A transform as a step: its record, its file, and its terms on a source's weights. `methods/transforms/` finds one."""
