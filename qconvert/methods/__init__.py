"""Methods that choose codes by running the model."""
