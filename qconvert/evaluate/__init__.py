"""Running models in transformers, which the `eval` extra installs. Nothing else in the package needs it."""
