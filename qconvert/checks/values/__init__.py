"""Checks of the values that the weights hold: their errors against a source, their scales and their digests."""
