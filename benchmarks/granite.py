"""Quantizes a trained mixture of experts for vLLM, loads it there, and has its dequantized copy answer a question.

python -m benchmarks.granite VLLM_PYTHON [--gpu SM90] [--work FOLDER]

It needs about 12 GB of memory and 7 GB of disk.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

import qconvert
from benchmarks.engines.cases import ERRORS
from benchmarks.engines.clients import Client
from qconvert.engines.vllm import GPUS
from qconvert.schemes.scheme import SCHEMES

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TRIED = ("fp8-token", "int4-group128", "nvfp4")
LEAST_QUANTIZED = 0.85
QUESTION = "What is the capital of France? Answer in one sentence."
EXPECTED_WORD = "Paris"
SECONDS_TO_LOAD = 1800


def quantize(source, scheme, output):
    """Returns the share of the parameters that are quantized, and the worst tensor's relative error."""
    record = qconvert.quantize(source, scheme, output=output, target="vllm", min_quantized=LEAST_QUANTIZED)
    if not record["passed"]:
        sys.exit(f"{scheme} fails qconvert's own checks: {record['findings'][0]['problem']}.")
    sizes = [(torch.Size(row["shape"]).numel(), row["scheme"] != "dense") for row in record["tensors"]]
    share = sum(size for size, is_quantized in sizes if is_quantized) / sum(size for size, _ in sizes)
    return share, record["summary"]["max_relative_error"]


def problems_in_vllm(python, gpu, source, outputs, log):
    """For each output, why vLLM's loader does not hold the source's weights, or "" if it does."""
    client = Client(python, gpu.removeprefix("SM"), log)
    checks = [(str(folder), ERRORS[SCHEMES[scheme].element.name], False) for scheme, folder in outputs.items()]
    try:
        control, problems = client.ask(source=str(source), ranks=1, outputs=checks, seconds=SECONDS_TO_LOAD).result()
    finally:
        client.process.stdin.close()
        client.process.wait()
    if control:
        sys.exit(f"vLLM does not load the original: {control}")
    return dict(zip(outputs, problems, strict=True))


def answer_of(folder):
    """The model's greedy answer to the question. Exits if the folder lacks a tensor or has one too many."""
    model, loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if loaded["missing_keys"] or loaded["unexpected_keys"]:
        sys.exit(f"transformers does not load {folder} whole: {loaded}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**inputs, max_new_tokens=16, do_sample=False)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


def answer_when_dequantized(output):
    dense = output.with_name("dequantized")
    if not qconvert.dequantize(output, output=dense)["passed"]:
        sys.exit(f"{output.name} is not dequantized.")
    answer = answer_of(dense)
    shutil.rmtree(dense)
    return answer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vllm_python", help="the Python of the venv that engines/install.sh made")
    parser.add_argument("--gpu", choices=GPUS, default="SM90", help="the generation that vLLM is shown")
    parser.add_argument("--work", type=Path, help="where the outputs lie while it runs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"]))
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        work = Path(scratch).resolve()
        outputs = {scheme: work / scheme for scheme in TRIED}
        figures = {scheme: quantize(source, scheme, folder) for scheme, folder in outputs.items()}
        problems = problems_in_vllm(arguments.vllm_python, arguments.gpu, source, outputs, work / "vllm.log")
        answers = {scheme: answer_when_dequantized(folder) for scheme, folder in outputs.items()}
    print(f"| Scheme | Quantized | Worst error | vLLM's loader, {arguments.gpu} | The dequantized copy answers |")
    print("|---|--:|--:|---|---|")
    for scheme, (share, error) in figures.items():
        print(f"| `{scheme}` | {share:.1%} | {error:.1%} | {problems[scheme] or 'Loads'} | {answers[scheme]} |")
    makes_sense = all(EXPECTED_WORD in answer for answer in answers.values())
    return 0 if makes_sense and not any(problems.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
