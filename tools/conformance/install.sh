#!/bin/sh
# install.sh VENV: installs vLLM's own CUDA build, about 9 GB, so that it imports on a machine with no GPU. Needs cc and nm.
set -eu
venv=$1
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install -q uv
"$venv/bin/uv" pip install -q -p "$venv" vllm==0.35.0 accelerate
# vLLM's extensions link against the driver. In this one, every function reports that there is no device.
find "$venv"/lib/python*/site-packages/vllm -name '*.so' -exec nm -D -u {} + | grep -oE '\bcu[A-Z]\w+' | sort -u |
    sed 's/.*/int &(void) { return 100; }/' | cc -x c -shared -fPIC -Wl,-soname,libcuda.so.1 -o "$venv/libcuda.so.1" -
