"""Writes the table of expected tensors, for every architecture in the census or again for those that are named.

python -m tools.tables.expected [MODEL_TYPE...]
"""

import gc
import json
import lzma
import resource
import sys
import time
import warnings

import transformers

from qconvert.models.census import architectures
from qconvert.models.expected import TABLE
from tools.tables.expected.table import generate

MEMORY = 4 << 30  # a constructor that never ends on a forced decision then raises an error


def main(model_types):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    rows = {}
    for model_type in model_types or architectures():
        start = time.process_time()
        gc.collect()
        gc.freeze()  # or each collection would walk all of transformers
        try:
            entry, pruned = generate(model_type)
        except Exception as error:
            print(f"{model_type}: left out ({type(error).__name__}: {str(error)[:100]})", flush=True)
            continue
        rows[json.dumps(model_type)] = json.dumps(entry, separators=(",", ":"))
        print(
            f"{model_type}: {len(entry['rules'])} rules, {pruned} pruned, {time.process_time() - start:.1f} s",
            flush=True,
        )
    if model_types and TABLE.exists():
        older = dict(line.split("\t") for line in lzma.decompress(TABLE.read_bytes()).decode().splitlines()[1:])
        rows = {name: row for name, row in older.items() if json.loads(name) not in model_types} | rows
    lines = [f"# Written by tools/tables/expected with transformers {transformers.__version__}."]
    lines += [f"{name}\t{rows[name]}" for name in sorted(rows)]
    TABLE.write_bytes(lzma.compress("".join(f"{line}\n" for line in lines).encode()))
    print(f"{len(rows)} architectures")
    gc.unfreeze()


if __name__ == "__main__":
    main(sys.argv[1:])
