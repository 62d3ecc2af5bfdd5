"""Running models in this process, in transformers, which the extra `eval` installs. `trial/` runs them in an engine."""
