"""Checks of the files beside the weights: configs, tokenizers and templates."""
