"""Converts a model in the main schemes and back, and prints the SHA-256 of every shard as JSON.

python -m tools.processors.conversions SOURCE
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import qconvert

JOBS = [
    ("fp8-block128", "max"),
    ("int8-row", "max"),
    ("nvfp4", "max"),
    ("nvfp4", "search"),
    ("int4-group32-asym", "search"),
]


def main():
    (source,) = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        for scheme, rule in JOBS:
            output = Path(scratch, f"{scheme}-{rule}")
            qconvert.quantize(source, scheme, output=output, scale_rule=rule, activations="none", device="cpu")
            assert qconvert.verify(output, source, device="cpu")["passed"]
            qconvert.dequantize(output, output=f"{output}-back", device="cpu")
        shards = sorted(Path(scratch).glob("*/*.safetensors"))
        digests = {str(shard.relative_to(scratch)): hashlib.sha256(shard.read_bytes()).hexdigest() for shard in shards}
    print(json.dumps(digests))


if __name__ == "__main__":
    main()
