"""What several layouts share: their interfaces, and helpers for configs and tensors."""
