"""The verbs as functions. Each returns the record that `--json` prints."""
