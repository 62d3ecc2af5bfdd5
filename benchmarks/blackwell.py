"""Runs the README's command for a Blackwell release of Granite, and loads the result in vLLM's loader for SM100.

    python -m benchmarks.blackwell VLLM_PYTHON WORK [--tokens N]

The release stays in WORK/release. The exit status is 1 if the command fails, if vLLM does not get its weights, or if
its dequantized copy cannot answer a simple question.
"""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import qconvert
from benchmarks.granite import EXPECTED_WORD, MODEL, answer_of, problem_in_vllm
from benchmarks.predictions import downloaded
from benchmarks.timing import QCONVERT
from tools.conformance.clients import Client

ROOT = Path(__file__).parent.parent


def readme_flags():
    """The words after the model's name in the README's command, which may go on over several lines."""
    readme = (ROOT / "README.md").read_text().replace("\\\n", "")
    return shlex.split(re.search(rf"^qconvert quantize {re.escape(MODEL)} (.*)", readme, re.MULTILINE)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("vllm_python", help="the Python of the venv that tools/conformance/install.sh made")
    parser.add_argument("work", type=Path)
    parser.add_argument("--tokens", help="fit to fewer tokens than the command does")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    release = work / "release"
    dense = work / "dequantized"
    work.mkdir(parents=True, exist_ok=True)

    flags = readme_flags() + (["--tokens", arguments.tokens] if arguments.tokens else [])
    command = [*QCONVERT, "quantize", downloaded(MODEL), *flags, "-o", release, "--overwrite"]
    if subprocess.call(command, cwd=ROOT) or not qconvert.dequantize(release, output=dense, overwrite=True)["passed"]:
        return 1
    client = Client(arguments.vllm_python, "vllm", "SM100", work / "vllm.log")
    with client.process:
        problem = problem_in_vllm(client, release, dense)
    answer = answer_of(dense)
    shutil.rmtree(dense)
    print(f"vLLM's loader, SM100: {problem or 'loads'}\nThe dequantized copy answers: {answer}")
    return 1 if problem or EXPECTED_WORD not in answer else 0


if __name__ == "__main__":
    sys.exit(main())
