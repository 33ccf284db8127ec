# The image that the Helm chart runs: docker build --tag tailrace:0.1.0 .
# torch's wheels bring CUDA's libraries, so the host needs only NVIDIA's driver.
FROM python:3.11-slim-bookworm

# Triton compiles its launchers with gcc at run time, and Numba's threads need OpenMP.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev libgomp1 \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt
WORKDIR /src

# torch is most of the image, so it has a layer that changes of code leave alone.
# With the address of PyTorch's CPU wheels as TORCH_INDEX_URL, the image has no CUDA.
ARG TORCH_INDEX_URL=
COPY constraints.txt ./
RUN pip install ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"} torch

COPY pyproject.toml README.md LICENSE ./
COPY cluster cluster
COPY workers workers
COPY kernels kernels
RUN pip install .

RUN useradd --uid 1000 --create-home tailrace \
    && install --directory --owner tailrace /models /data
USER 1000
WORKDIR /home/tailrace
ENV HF_HOME=/models/huggingface \
    NUMBA_CACHE_DIR=/models/numba \
    TRITON_CACHE_DIR=/models/triton \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

EXPOSE 8000
# KubeRay replaces this with `ray start`.
ENTRYPOINT ["tailrace"]
