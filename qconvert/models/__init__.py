"""What a model is, beyond its headers: its architecture, the role of each tensor, and those it should have."""
