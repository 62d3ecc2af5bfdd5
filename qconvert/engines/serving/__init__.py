"""What vLLM and SGLang have in common. Each fuses and splits layers, and finds them in a config by names of its own.

An engine of this kind has a folder with two generated tables, `layers.tsv` and `results.tsv`, its way of matching a
config's lists, and its rules. `engine.ServingEngine` joins them.
"""
