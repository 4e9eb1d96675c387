# A node of a cluster of several hosts, with a worker per GPU. See docs/deployment.md.
#   ./new-token - <the-token-of-the-broker
#   GRAINFLOW_ADDRESS=broker-host docker compose -p grainflow-node -f node.yaml up --build -d
# On a host with no GPU, add `cpu-worker` to that line.

x-service: &service
  restart: unless-stopped
  secrets: [grainflow_token]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

services:
  gpu-worker:
    <<: *service
    image: ${GRAINFLOW_IMAGE:-grainflow}:cuda
    build:
      context: ..
      dockerfile: compose/Dockerfile
      target: cuda
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
        CUDA_VERSION: ${CUDA_VERSION:-13}
    command: [worker]
    stop_grace_period: 1m  # to finish the grains that have started
    shm_size: ${GRAINFLOW_SHM_SIZE:-8g}  # NCCL and PyTorch's data loaders need more than Docker's 64 MB
    hostname: ${GRAINFLOW_NAME:-}
    environment:
      GRAINFLOW_ADDRESS: ${GRAINFLOW_ADDRESS:?set it to the host of the broker}
      GRAINFLOW_PROCS:
      GRAINFLOW_LANES:
      GRAINFLOW_MEMORY:
      GRAINFLOW_LABEL:
      GRAINFLOW_GANG_LISTEN:
      GRAINFLOW_GANG_ADVERTISE:
      GRAINFLOW_LOG_FORMAT:
      CUDA_VISIBLE_DEVICES:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  cpu-worker:
    <<: *service
    image: ${GRAINFLOW_IMAGE:-grainflow}:cpu
    build:
      context: ..
      dockerfile: compose/Dockerfile
      target: cpu
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
    command: [worker]
    stop_grace_period: 1m  # to finish the grains that have started
    shm_size: ${GRAINFLOW_SHM_SIZE:-8g}  # NCCL and PyTorch's data loaders need more than Docker's 64 MB
    profiles: [cpu]
    hostname: ${GRAINFLOW_NAME:-}
    environment:
      GRAINFLOW_ADDRESS: ${GRAINFLOW_ADDRESS:?set it to the host of the broker}
      GRAINFLOW_PROCS:
      GRAINFLOW_LANES:
      GRAINFLOW_MEMORY:
      GRAINFLOW_LABEL:
      GRAINFLOW_GANG_LISTEN:
      GRAINFLOW_GANG_ADVERTISE:
      GRAINFLOW_LOG_FORMAT:

secrets:
  grainflow_token:
    file: ${GRAINFLOW_TOKEN_FILE:-./secrets/token}
