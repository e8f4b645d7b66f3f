# docker build --target cpu -t gausscore:cpu .
# docker build --target cuda -t gausscore:cuda .

# Any Debian image whose python3 has venv and, for CUDA, its headers. torch's wheels bring the CUDA libraries.
ARG BASE=python:3.12-slim-bookworm
ARG TORCH_VERSION=2.13.0

FROM ${BASE} AS environment
ENV PATH=/opt/gausscore/bin:$PATH
WORKDIR /source
RUN python3 -m venv /opt/gausscore

FROM environment AS cuda-packages
ARG TORCH_VERSION
RUN pip install --no-cache-dir "torch==${TORCH_VERSION}"
COPY . .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[server,tracing]"

FROM environment AS cpu-packages
ARG TORCH_VERSION
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir --no-deps --index-url "${TORCH_CPU_INDEX}" "torch==${TORCH_VERSION}" \
    && rm -r /opt/gausscore/lib/python*/site-packages/torch/include /opt/gausscore/lib/python*/site-packages/torch/test
COPY . .
# hadolint ignore=DL3013
RUN pip install --no-cache-dir ".[server,tracing]"

FROM ${BASE} AS runtime
RUN useradd --uid 10001 --no-create-home --user-group --home-dir /cache gausscore \
    && install -d -o gausscore -g gausscore /cache /models
# The server writes to these two folders alone. Kernels are compiled for the machine at hand, on the first start.
ENV PATH=/opt/gausscore/bin:$PATH \
    HOME=/cache \
    TMPDIR=/cache \
    NUMBA_CACHE_DIR=/cache/numba \
    TRITON_CACHE_DIR=/cache/triton \
    GAUSSCORE_MODELS_DIR=/models \
    GAUSSCORE_HOST=0.0.0.0 \
    GAUSSCORE_HEALTH_PORT=50052
VOLUME ["/cache", "/models"]
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=15s --timeout=10s --start-period=10m \
    CMD ["sh", "-c", "gausscore health --server 127.0.0.1:$GAUSSCORE_HEALTH_PORT"]
ENTRYPOINT ["gausscore"]
CMD ["serve"]

FROM runtime AS cuda
# Triton builds its launchers with a C compiler. Debian drops old versions of packages, so none is pinned.
# hadolint ignore=DL3008
RUN export TMPDIR=/tmp \
    && apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
ENV GAUSSCORE_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=cuda-packages /opt/gausscore /opt/gausscore
USER 10001:10001

FROM runtime AS cpu
ENV GAUSSCORE_DEVICE=cpu
COPY --from=cpu-packages /opt/gausscore /opt/gausscore
USER 10001:10001
