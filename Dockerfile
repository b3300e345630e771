# AWS's advice for neuronx-distributed. A plain Python base, such as python:3.12, gives the CPU and GPU image.
ARG BASE_IMAGE=public.ecr.aws/neuron/pytorch-training-neuronx:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04

# Empty unless the build is given local wheels: --build-context wheels=FOLDER
FROM scratch AS wheels
WORKDIR /empty

FROM ${BASE_IMAGE}

# LLAMA_TRAINER_IMAGE: tells the trainer that what it writes outside a mount ends with the container.
# USER: libraries ask for the user's name, which an arbitrary user id does not have.
# NVIDIA_DRIVER_CAPABILITIES: by default enroot mounts no libcuda. NVIDIA_VISIBLE_DEVICES must not be set here, or a
# Kubernetes pod that asks for no GPU would see them all.
ENV PIP_BREAK_SYSTEM_PACKAGES=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PIP_ROOT_USER_ACTION=ignore \
    PYTHONUNBUFFERED=1 \
    LLAMA_TRAINER_IMAGE=1 \
    USER=trainer \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    TPU_SKIP_MDS_QUERY=1 \
    TPU_ACCELERATOR_TYPE=v4-8 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    RAY_USAGE_STATS_ENABLED=0

# For a host whose driver is newer than the base's runtime, such as NEURON_RUNTIME=2.33. Not confirmed on a device.
ARG NEURON_RUNTIME=""
RUN if [ -n "${NEURON_RUNTIME}" ]; then \
        apt-get update \
        && apt-get install -y --no-install-recommends \
            "aws-neuronx-runtime-lib=${NEURON_RUNTIME}.*" "aws-neuronx-collectives=${NEURON_RUNTIME}.*" \
        && rm -rf /var/lib/apt/lists/*; \
    fi

WORKDIR /opt/trainer
COPY pyproject.toml docker/install_dependencies.py docker/hostname.c ./
COPY requirements/ requirements/
# For a host whose NVIDIA driver is older than 580: PyTorch's index of CUDA 12 builds.
ARG TORCH_INDEX_URL=""
# Behind a proxy that re-signs TLS: --secret id=ca-bundle,src=FILE
RUN --mount=type=bind,from=wheels,target=/run/wheels --mount=type=secret,id=ca-bundle \
    python3 install_dependencies.py

COPY README.md ./
COPY scripts/accept scripts/
COPY scripts/acceptance/ scripts/acceptance/
COPY configs/ configs/
COPY entrypoint/ entrypoint/
COPY trainer/ trainer/
RUN python3 -m pip install --no-cache-dir --no-deps --no-build-isolation . \
    && rm -rf build ./*.egg-info \
    && install -d -m 1777 /work

# enroot copies the labels into its start script, which the TorchNeuron base's description of several lines would break.
LABEL org.opencontainers.image.title="llama-trainer" \
    org.opencontainers.image.description="Pretrains and fine-tunes Llama on AWS Trainium, GPUs or CPUs" \
    org.opencontainers.image.version="0.3.0"
WORKDIR /work
# The Neuron base polls an inference port that training never serves, and its entrypoint passes arguments to eval.
HEALTHCHECK NONE
ENTRYPOINT ["trainer"]
CMD []
