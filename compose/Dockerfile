# From the repository's root:
#   docker build -f compose/Dockerfile --target cpu -t grainflow:cpu .
#   docker build -f compose/Dockerfile --target cuda -t grainflow:cuda .

# Any image with glibc, libstdc++ and a python3 that has venv. Python's minor version must be that of the clients.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS venv
# A base image may end as another user.
USER 0
ENV PATH=/opt/grainflow/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python3 -m venv /opt/grainflow \
    && echo 'grainflow:x:10001:10001::/home/grainflow:/bin/sh' >> /etc/passwd \
    && echo 'grainflow:x:10001:' >> /etc/group \
    && install -d -o 10001 -g 10001 /home/grainflow

FROM venv AS wheel
COPY . /source
# The dependencies are listed apart, so that a change to the source does not install them again.
RUN pip wheel --no-deps --wheel-dir /dist /source && python -c "import pathlib, tomllib; \
project = tomllib.loads(pathlib.Path('/source/pyproject.toml').read_text())['project']; \
lists = {'base': project['dependencies'], **project['optional-dependencies']}; \
[pathlib.Path(f'/dist/{name}.txt').write_text('\n'.join(lines)) for name, lines in lists.items()]"

FROM venv AS runtime
WORKDIR /opt/grainflow/install
COPY --from=wheel /dist/*.txt ./
COPY compose/healthcheck.py /opt/grainflow/
RUN chmod 644 /opt/grainflow/healthcheck.py && pip install dumb-init -r base.txt
# With the token's file named, a broker that is given no token stops, and does not make one up.
ENV GRAINFLOW_TOKEN_FILE=/run/secrets/grainflow_token GRAINFLOW_BIND=0.0.0.0:7555
EXPOSE 7555
HEALTHCHECK --interval=15s --timeout=15s --start-period=60s CMD ["python", "/opt/grainflow/healthcheck.py"]
# The init reaps what grains leave behind. It signals the supervisor alone, which drains its workers.
ENTRYPOINT ["dumb-init", "--single-child", "--", "grainflow"]
CMD ["--help"]

FROM runtime AS cpu
COPY compose/requirements.txt ./
COPY compose/wheels wheels
COPY --from=wheel /dist/*.whl ./
RUN pip install --find-links wheels -r requirements.txt ./grainflow-*.whl && grainflow --version
ENV GRAINFLOW_DEVICE=cpu
WORKDIR /home/grainflow
USER 10001:10001

# The extra's wheels bring the CUDA libraries, and the NVIDIA runtime mounts the driver, so no CUDA base image is needed.
FROM runtime AS cuda
# Triton and torch.compile build code as they run. Debian's own Python keeps its headers in a package apart.
RUN if command -v apt-get >/dev/null; then \
        headers=$(python -c "import sys; print('python3-dev' if sys.base_prefix == '/usr' else '')") \
        && apt-get update -qq \
        && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends g++ $headers \
        && rm -rf /var/lib/apt/lists/*; \
    fi
# PyPI's PyTorch is built for 13.
ARG CUDA_VERSION=13
RUN test -f "cuda${CUDA_VERSION}.txt" || { echo "CUDA_VERSION must be 12 or 13, not ${CUDA_VERSION}" >&2; exit 1; } \
    && pip install -r "cuda${CUDA_VERSION}.txt"
COPY compose/requirements.txt ./
COPY compose/wheels wheels
COPY --from=wheel /dist/*.whl ./
RUN pip install --find-links wheels -r requirements.txt -r "cuda${CUDA_VERSION}.txt" ./grainflow-*.whl && grainflow --version
# Not `auto`: a container that was given no GPU should say so, and not fall back to the CPU.
ENV GRAINFLOW_DEVICE=cuda NVIDIA_DRIVER_CAPABILITIES=compute,utility CUPY_CACHE_DIR=/tmp/cupy-kernels
# GKE mounts the driver in this folder, and leaves the search path to the image.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# With this set, a worker whose CUDA does not suit the host advises a new build, and not pip.
ENV GRAINFLOW_IMAGE_CUDA=${CUDA_VERSION}
WORKDIR /home/grainflow
USER 10001:10001
