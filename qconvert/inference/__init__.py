"""Running models: here in transformers, which the `eval` extra installs, or in an engine's own process."""
