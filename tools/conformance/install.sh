#!/bin/sh
# install.sh ENGINE VERSION VENV [REQUIREMENT]...: installs vLLM or SGLang, each about 8 GB, for a machine with no GPU.
set -eu
engine=$1 version=$2 venv=$3
shift 3
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install -q uv
install="$venv/bin/uv pip install -q -p $venv"
if [ "$engine" = vllm ]; then
    $install "vllm==$version" accelerate "$@"
else
    # Its packages of GPU kernels are left out, since qconvert/probe/ stands in for them.
    $install --no-deps "sglang==$version"
    "$venv/bin/python" -c 'from importlib.metadata import requires; print(*requires("sglang"), sep="\n")' |
        grep -v 'extra ==' |
        grep -vE '^(sgl|flashinfer|nvidia-(cutlass|mathdx)|cuda|nvshmem|quack|tilelang|humming|tml|torch(_m|codec|audio))' |
        $install -r - "$@"
fi
