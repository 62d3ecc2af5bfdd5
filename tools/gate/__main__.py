"""The mutation table of docs/verify.md: sound releases must pass, and fail once they are broken.

python -m tools.gate.__main__ WORK [FOLDER]

FOLDER holds other tools' releases, from tools/gate/sound_releases.py.
"""

import json
import os
import shutil
import sys
from collections import Counter, defaultdict
from itertools import cycle
from pathlib import Path

import transformers
from huggingface_hub import snapshot_download

import qconvert
from benchmarks.checkpoints import with_tokenizer
from tools.gate.mutations import MUTATIONS
from tools.tiny_models import save_tiny

SCHEMES = ("fp8-token", "nvfp4", "int8-row", "int4-group32", "fp8-block128")
TRAINED = ("EleutherAI/pythia-70m", "google-t5/t5-small", "sentence-transformers/all-MiniLM-L6-v2")
TRAINED += ("openai/whisper-base", "facebook/dinov2-small")
SMALL = "llama mistral mixtral qwen2 qwen3 qwen3_moe qwen2_moe gemma2 gemma3 phi phi3 granite cohere olmo2 olmoe"
SMALL += " starcoder2 glm4 deepseek_v3 opt bloom falcon gptj roberta bart llava"


def small(model_type, folder):
    """With random weights, and a tokenizer."""
    save_tiny(model_type, folder)
    return with_tokenizer(folder)


def ours(work):
    files = ["*.json", "*.txt", "*.model", "model.safetensors"]
    sources = [Path(snapshot_download(name, allow_patterns=files, ignore_patterns=["o*/*"])) for name in TRAINED]
    sources += [small(name, work / name) for name in SMALL.split()]
    for number, (source, scheme) in enumerate(zip(sources, cycle(SCHEMES), strict=False)):
        size = sum(file.stat().st_size for file in source.glob("*.safetensors")) // 4
        qconvert.quantize(source, scheme, output=work / str(number), max_shard_size=size, overwrite=True)
        yield "ours", work / str(number), source


def theirs(folder):
    for name, source in json.loads((folder / "sources.json").read_text()).items():
        if (folder / name).exists():
            yield "theirs", folder / name, folder / source


def outcomes(release, source, scratch):
    """Each mutation that applies, and whether it was caught."""
    for each in MUTATIONS:
        shutil.rmtree(scratch, ignore_errors=True)
        shutil.copytree(release, scratch, copy_function=os.link)
        if each.apply(scratch, source):
            yield each, not qconvert.verify(scratch, source if each.needs_source else None)["passed"]


def main(work, others=None):
    transformers.logging.disable_progress_bar()
    counts, types, work = defaultdict(Counter), set(), Path(work)
    for whose, release, source in (*(theirs(Path(others)) if others else ()), *ours(work)):
        types.add(kind := json.loads((source / "config.json").read_text())["model_type"])
        records = qconvert.verify(release), qconvert.verify(release, source)
        counts["Sound releases that pass", ""].update({(whose, all(each["passed"] for each in records)): 1})
        for finding in (each for record in records for each in record["findings"] if each["severity"] == "error"):
            print(f"FAILED {release.name} ({kind}): {finding['subject']}: {finding['problem']}", file=sys.stderr)
        for each, caught in outcomes(release, source, work / "mutant"):
            counts[f"{each.group}: {each.name}".capitalize(), "yes" * each.needs_source][whose, caught] += 1
            if not caught:
                print(f"MISSED {release.name} ({kind}): {each.name}", file=sys.stderr)
    print(f"{len(types)} architectures\n\n| Case | With the source | Ours | Other tools' |\n|---|---|--:|--:|")
    for (name, with_source), found in sorted(counts.items()):
        cells = (f"{found[w, True]} of {found[w, True] + found[w, False]}" for w in ("ours", "theirs"))
        print(f"| {name} | {with_source} | {' | '.join(cell.replace('0 of 0', '') for cell in cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
