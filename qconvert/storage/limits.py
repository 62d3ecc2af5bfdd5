"""Limits on input, each well above what real checkpoints need. docs/safety.md lists them."""

HEADER_BYTES = 100_000_000  # safetensors' own
INDEX_BYTES = 256_000_000
CONFIG_BYTES = 32_000_000
NESTING = 64
TENSORS = 2_000_000
FILES = 100_000
NAME_LENGTH = 4096
RANK = 32
COLUMNS = 1 << 20  # of a weight to be converted; tiles hold whole rows
