"""Passes that read stored weights and measure them, and write nothing."""
