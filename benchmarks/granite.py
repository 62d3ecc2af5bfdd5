"""Quantizes a trained mixture of experts for vLLM, loads it there, and has its dequantized copy answer a question.

python -m benchmarks.granite VLLM_PYTHON [--gpu SM90] [--work FOLDER]

It needs about 12 GB of memory and 4 GB of disk.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import qconvert
from benchmarks.predictions import downloaded
from qconvert.engines.serving.knowledge import GPUS
from tools.conformance.clients import Client

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TRIED = ("fp8-token", "int4-group128", "nvfp4")
LEAST_QUANTIZED = 0.85
QUESTION = "What is the capital of France? Answer in one sentence."
EXPECTED_WORD = "Paris"
ROUNDING_OF_COPY = 0.005  # the relative error that storing decoded weights in BF16 may add
SECONDS_TO_LOAD = 1800


def quantize(source, scheme, output):
    """Returns the share of the parameters that are quantized, and the worst tensor's relative error."""
    record = qconvert.quantize(source, scheme, output=output, target="vllm", min_quantized=LEAST_QUANTIZED)
    if not record["passed"]:
        sys.exit(f"{scheme} fails qconvert's own checks: {record['findings'][0]['problem']}.")
    sizes = [(torch.Size(row["shape"]).numel(), row["scheme"] != "dense") for row in record["tensors"]]
    share = sum(size for size, is_quantized in sizes if is_quantized) / sum(size for size, _ in sizes)
    return share, record["summary"]["max_relative_error"]


def problem_in_vllm(client, output, dense):
    """Why vLLM's loader does not get the dense copy's weights from the output, or "" if it does."""
    check = (str(output), ROUNDING_OF_COPY, False)
    control, problems = client.ask(source=str(dense), ranks=1, outputs=[check], seconds=SECONDS_TO_LOAD).result()
    return control or problems[0]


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


def try_scheme(client, source, scheme, work):
    """Prints the scheme's row, and returns whether vLLM loads the output and its dense copy makes sense."""
    output = work / "quantized"
    dense = work / "dequantized"
    share, error = quantize(source, scheme, output)
    if not qconvert.dequantize(output, output=dense)["passed"]:
        sys.exit(f"{scheme} is not dequantized.")
    problem = problem_in_vllm(client, output, dense)
    answer = answer_of(dense)
    shutil.rmtree(output)
    shutil.rmtree(dense)
    print(f"| `{scheme}` | {share:.1%} | {error:.1%} | {problem or 'Loads'} | {answer} |", flush=True)
    return not problem and EXPECTED_WORD in answer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vllm_python", help="the Python of the venv that engines/install.sh made")
    parser.add_argument("--gpu", choices=GPUS, default="SM90", help="the generation that vLLM is shown")
    parser.add_argument("--work", type=Path, help="where the outputs lie while it runs")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    source = downloaded(MODEL)
    print(f"| Scheme | Quantized | Worst error | vLLM's loader, {arguments.gpu} | The dequantized copy answers |")
    print("|---|--:|--:|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        work = Path(scratch).resolve()
        client = Client(arguments.vllm_python, "vllm", arguments.gpu, work / "vllm.log")
        with client.process:
            passed = [try_scheme(client, source, scheme, work) for scheme in TRIED]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
