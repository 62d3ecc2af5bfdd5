"""Debian's Python for aarch64, with qconvert's dependencies, run by `qemu-aarch64`."""

import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version

PROGRAMS = {
    "qemu-aarch64": "qemu-user",
    "mmdebstrap": "mmdebstrap",
    "aarch64-linux-gnu-objdump": "binutils-aarch64-linux-gnu",
}
DEBIAN, PYTHON = "bookworm", "3.11"
# Later wheels of torch for aarch64 need gigabytes of CUDA's libraries. Only the tests' reference uses it.
TORCH = "torch==2.10.0"
TORCHS_NEEDS = ["sympy", "networkx", "fsspec", "typing-extensions"]
AS_INSTALLED_HERE = (
    "click filelock huggingface_hub jinja2 llvmlite ml_dtypes numba numpy protobuf pytest pytest-xdist pyyaml regex "
    "rich safetensors sentencepiece tokenizers tqdm"
)


def require_programs():
    missing = [package for program, package in PROGRAMS.items() if not shutil.which(program)]
    if missing:
        sys.exit(f"Install these Debian packages first: {' '.join(missing)}")


def install(folder, checkout):
    """Unpacks the system and the wheels into a folder, unless they are there. Nothing of aarch64 is run for it."""
    ready = folder / "ready"
    if ready.exists():
        return
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    system = ["--variant=extract", "--arch=arm64", "--include=python3,libstdc++6,libgomp1", "--skip=output/dev"]
    subprocess.run(["mmdebstrap", "--quiet", *system, DEBIAN, folder / "root"], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--target", folder / "packages"]
    pip += ["--python-version", PYTHON]
    for glibc in (28, 27, 17):
        pip += ["--platform", f"manylinux_2_{glibc}_aarch64"]
    pip += ["--platform", "manylinux2014_aarch64"]
    subprocess.run(
        [*pip, *TORCHS_NEEDS, *(f"{name}=={version(name)}" for name in AS_INSTALLED_HERE.split())], check=True
    )
    subprocess.run([*pip, "--no-deps", TORCH], check=True)  # pip would choose its dependencies for this machine
    subprocess.run([*pip, "--no-deps", "--editable", checkout], check=True)
    ready.touch()


def python(folder, cpu):
    """Returns a script that starts Python on this emulated processor. It is `sys.executable` there too."""
    root = folder / "root"
    script = folder / f"python-{cpu.partition(',')[0]}"
    variables = f"PYTHONHOME={shlex.quote(str(root / 'usr'))} PYTHONPATH={shlex.quote(str(folder / 'packages'))}"
    emulator = shlex.join(["qemu-aarch64", "-cpu", cpu, "-L", str(root), "-0", str(script)])
    interpreter = shlex.quote(str(root / f"usr/bin/python{PYTHON}"))
    script.write_text(f'#!/bin/sh\n{variables} exec {emulator} {interpreter} "$@"\n')
    script.chmod(0o755)
    return script
