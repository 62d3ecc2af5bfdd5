"""Holds one version of qconvert to another: the bytes and the records of a broad set of conversions.

    PYTHONPATH=EARLIER_CHECKOUT python benchmarks/regression.py record earlier.json [MODEL]...
    python benchmarks/regression.py check earlier.json [MODEL]... [--only TEXT]

The fixtures are always converted, and each MODEL is one more unquantized checkpoint. Only public functions are used.
Files must be identical, but a stamp or a record may gain fields.
A record's statistics are sums in FP32, so they get a tolerance.
"""

import argparse
import hashlib
import json
import math
import shutil
import sys
import tempfile
from pathlib import Path

import qconvert

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
ADDED = ("digests", "method")
REPORT = "qconvert-report.json"
CORE = ["fp8-block128", "nvfp4", "int8-row", "fp8-tensor", "int4-group32-asym"]
SCHEMES = [*CORE, "int8-row-asym", "int8-group128", "fp8-token", "fp8-group128", "fp8-e5m2-token", "fp8-e5m2-block128"]
SCHEMES += ["int4-group32", "int4-group128", "mxfp4", "mxfp8"]
LAYOUTS = [None, "fp8", "modelopt", "comfyui", "dense"]
MIXES = [
    {"scheme": "nvfp4", "set": {"*down_proj*": "fp8-token"}},
    {"scheme": "fp8-token", "skip": ["*.0.*"]},
    {"scheme": "fp8-block128", "skip": ["*experts.1.*"]},
    {"scheme": "int4-group32", "set": {"*experts.2.*": "int8-group128"}},
    {"scheme": "nvfp4", "budget": 5.5},
    {"scheme": "nvfp4", "scale_rule": "search"},
    {"scheme": "fp8-block128", "max_shard_size": "300kB"},
    {"scheme": "fp8-block128", "layout": "fp8", "dry_run": True},
    {"scheme": "int8-row", "layout": "dense"},
    {"scheme": "nvfp4", "target": "vllm", "tensor_parallel": 2},
]


def requests(source):
    """Each is a chain of calls, whose later ones take the output of the one before."""
    back = [("dequantize", {})]
    if source.parent.name == "foreign":
        yield from ([("inspect", {"stats": True})], [("verify", {})], back, [("dequantize", {"dtype": "float16"})])
        for scheme in ("fp8-token", "nvfp4"):
            yield [("quantize", {"scheme": scheme})]
        yield from ([("quantize", {"layout": layout})] for layout in ("compressed-tensors", "modelopt"))
        yield [("quantize", {"max_shard_size": "20kB"})]
        yield [("quantize", {"source": FIXTURES / "foreign" / "dense-llama", "like": source})]
        return
    yield from ([("quantize", {"scheme": scheme}), *back] for scheme in CORE)
    yield from ([("quantize", mix)] for mix in MIXES)
    yield [("quantize", {"scheme": "nvfp4"}), ("quantize", {"layout": "modelopt"}), ("quantize", {"scheme": "mxfp8"})]
    if source.name == "tiny-llama":
        for scheme in SCHEMES:
            yield from ([("quantize", {"scheme": scheme, "layout": layout}), *back] for layout in LAYOUTS)
            for more in ({"scale_rule": "search"}, {"scale_rule": "pow2"}, {"margin": 1}, {"scale_dtype": "float16"}):
                yield [("quantize", {"scheme": scheme, **more})]
    if source.parent.name == "stored-v1":
        calibration = source.parent / "calibration.safetensors"
        for scheme in CORE:
            for more in ({"scale_rule": "search"}, {"activations": "static"}):
                yield [("quantize", {"scheme": scheme, "calibration": calibration, **more})]


def call(verb, *arguments, **options):
    try:
        record = getattr(qconvert, verb)(*arguments, **options)
    except qconvert.QconvertError as error:
        return {"error": f"{type(error).__name__}: {error}"}
    return {key: value for key, value in record.items() if key not in ("run", "versions")}


def run(source, chain, work):
    results, current = [], source
    for number, (verb, options) in enumerate(chain):
        if verb in ("inspect", "verify"):
            return [call(verb, current, **options)]
        options, output = dict(options), work / str(number)
        current = options.pop("source", current)
        results.append(call(verb, current, output=output, **options))
        if not output.exists():
            break
        files = sorted(path for path in output.rglob("*") if path.is_file() and path.name != REPORT)
        results.append({str(path.relative_to(output)): digest_of(path) for path in files})
        results.append(call("verify", output, current))
        current = output
    return results


def digest_of(path):
    """A shard's stamp may gain fields, which moves the tensors but changes none."""
    content = path.read_bytes()
    if path.suffix == ".safetensors":
        end = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(content[8:end])
        stamp = json.loads(header.get("__metadata__", {}).pop("qconvert", "{}"))
        content = json.dumps([header, {k: v for k, v in stamp.items() if k not in ADDED}]).encode() + content[end:]
    return hashlib.sha256(content).hexdigest()


def differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict) and list(old) == [key for key in new if key in old]:
        for key in old:
            yield from differences(old[key], new[key], f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{number}]")
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=2e-6):
            yield f"{path}: {old} became {new}"
    elif old != new:
        yield f"{path}: {str(old)[:300]} became {str(new)[:300]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("record", "check"))
    parser.add_argument("file", type=Path)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases whose name holds this")
    options = parser.parse_args()
    foreign = sorted(path.parent for path in FIXTURES.glob("foreign/*/model.safetensors"))
    sources = [FIXTURES / "tiny-llama", FIXTURES / "stored-v1" / "source", *foreign, *options.models]
    earlier, found, failed = json.loads(options.file.read_text()) if options.action == "check" else {}, {}, 0
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary) / "work"
        for source in sources:
            for chain in requests(source):
                name = f"{source.name} {json.dumps(chain, default=lambda path: path.name)}"
                if options.only not in name:
                    continue
                text = json.dumps(run(source, chain, work))
                found[name] = json.loads(text.replace(str(work), "WORK").replace(str(FIXTURES), "FIXTURES"))
                shutil.rmtree(work, ignore_errors=True)
                if earlier and (changes := list(differences(earlier[name], found[name]))):
                    failed += 1
                    print(name, *changes[:3], sep="\n    ", flush=True)
    if options.action == "record":
        options.file.write_text(json.dumps(found))
    outputs = sum(any(key.endswith("safetensors") for key in each) for results in found.values() for each in results)
    print(f"{len(found)} cases with {outputs} outputs, by {Path(qconvert.__file__).parent}; {failed} differ")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
