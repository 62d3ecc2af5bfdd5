"""Writes qconvert/report/usual.tsv: the least and the greatest error that each scheme gives a whole trained model.

python -m tools.tables.usual_errors
"""

import tempfile
from itertools import product

from huggingface_hub import snapshot_download

import qconvert
from qconvert.report.usual import TABLE
from qconvert.schemes.scheme import MLX_SCHEMES, SCHEMES

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m", "distilbert/distilgpt2"]
MODELS += ["google/flan-t5-small", "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"]


def main():
    sources = [snapshot_download(model, allow_patterns=["config.json", "model.safetensors"]) for model in MODELS]
    lines = [f"# Written by tools/tables/usual_errors.py, from {len(MODELS)} models under the rules max and search."]
    with tempfile.TemporaryDirectory() as folder:
        for scheme in (*SCHEMES, *MLX_SCHEMES):
            options = {"layout": "dense", "output": f"{folder}/out", "overwrite": True, "max_error": 1}
            records = (
                qconvert.quantize(source, scheme, scale_rule=rule, **options)
                for source, rule in product(sources, ("max", "search"))
            )
            errors = [record["summary"]["relative_error"] for record in records]
            lines.append(f"{scheme}\t{min(errors):.3g}\t{max(errors):.3g}")
            print(lines[-1], flush=True)
    TABLE.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
