"""Limits on input, each well above what real checkpoints need. docs/safety.md lists them."""

HEADER_BYTES = 100_000_000  # safetensors' own
INDEX_BYTES = 256_000_000
REPORT_BYTES = 1_000_000_000
CONFIG_BYTES = 32_000_000
NESTING = 64
SIDE_FILE_BYTES = 256 << 20  # of a tokenizer, or another side file that is parsed
TENSORS = 2_000_000
FILES = 100_000
NAME_LENGTH = 4096
RANK = 32
EMPTY_SIZE = 1 << 24  # of a tensor with no values, the product of its other axes, which no file's size holds in check
EXPERTS = 1 << 14  # of one stack that is taken apart
PATTERN_LENGTH = 100_000
PATTERN_SECONDS = 0.5
COLUMNS = 1 << 20  # of a weight to be converted; tiles hold whole rows
