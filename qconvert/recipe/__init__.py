"""Recipes: which scheme each layer gets, and why."""
