# docker build -t qconvert .                            CPU only
# docker build -t qconvert --build-arg TORCH=cu130 .    with CUDA; run it with --gpus all
FROM python:3.11-slim

ARG TORCH=cpu
# Triton builds a small launcher with the C compiler at run time.
RUN if [ "$TORCH" != cpu ]; then \
        apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi
RUN python -m venv /opt/qconvert
ENV PATH=/opt/qconvert/bin:$PATH
# torch comes from the PyTorch project's own builds, since the default one brings several GB of CUDA libraries.
RUN pip install --no-cache-dir torch==2.13.0 --index-url "https://download.pytorch.org/whl/$TORCH"
COPY pyproject.toml README.md /src/
COPY qconvert /src/qconvert
RUN pip install --no-cache-dir /src

# The cache is keyed by processor, so the kernels are built for a baseline (AVX2), not for the build machine.
# On Arm, pass --build-arg CPU=generic.
ARG CPU=x86-64-v3
ENV NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES="" NUMBA_CACHE_DIR=/opt/qconvert/kernels
# Other schemes compile at first use, into the same cache, whichever user runs the image.
COPY fixtures/tiny-llama /src/tiny-llama
RUN qconvert quantize /src/tiny-llama --scheme nvfp4 --scale-rule search --device cpu --quiet \
    && rm -r /src && chmod -R a+rwX "$NUMBA_CACHE_DIR"

RUN useradd --create-home --uid 1000 qconvert && install -d -o qconvert /work
USER qconvert
WORKDIR /work
ENTRYPOINT ["qconvert"]
CMD ["--help"]
