"""Follows docs/new-model.md on a model that no table has: a remote-code mixture of experts with a draft layer.

python -m tools.conformance.new_model ENGINES WORK

The model has seeded weights and a class name of its own. vLLM, in the folder ENGINES, gets that class from a
plugin, as it does from a maker whose code is not merged yet.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from tools.conformance.headers import read_outlines
from tools.conformance.sources import save_random

PAGE = Path(__file__).parents[2] / "docs" / "new-model.md"
CLASS = "NovaMoeForCausalLM"
LIKE = "PanguUltraMoEForCausalLM+draft"  # the source whose shapes it has
VLLM_PLUGIN = f"""
def register():
    from vllm import ModelRegistry

    ModelRegistry.register_model("{CLASS}", "vllm.model_executor.models.openpangu:PanguUltraMoEForCausalLM")
"""
# A command of the page, and any exit status that a comment after it announces.
COMMAND = re.compile(r"^qconvert ((?:quantize|verify) .*?)(?: +# exits (\d).*)?$", re.MULTILINE)


def write_model(folder):
    outline = read_outlines()[LIKE]
    outline["config"]["architectures"] = [CLASS]
    save_random(outline, folder)


def write_plugin(folder):
    """Writes a package that vLLM finds by its entry point, once the folder is on Python's path."""
    information = folder / "nova-1.0.dist-info"
    information.mkdir(parents=True)
    (information / "METADATA").write_text("Name: nova\nVersion: 1.0\n")
    (information / "entry_points.txt").write_text("[vllm.general_plugins]\nnova = nova:register\n")
    (folder / "nova.py").write_text(VLLM_PLUGIN)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("engines", type=Path)
    parser.add_argument("work", type=Path)
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    shutil.rmtree(work, ignore_errors=True)
    write_plugin(work / "plugin")
    write_model(work / "new")
    (work / "vllm-venv").symlink_to(arguments.engines.resolve() / "vllm")
    path = os.pathsep.join([str(work / "plugin"), str(PAGE.parents[1])])
    environment = os.environ | {"PYTHONPATH": path, "XDG_CACHE_HOME": str(work / "cache")}
    for words, status in COMMAND.findall(PAGE.read_text().replace("\\\n", "")):
        print(f"\n$ qconvert {words}", flush=True)
        command = [sys.executable, "-m", "qconvert", *shlex.split(words)]
        if subprocess.call(command, cwd=work, env=environment) != int(status or 0):
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
