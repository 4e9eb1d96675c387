# A cluster on one host. See docs/deployment.md.
#   ./new-token
#   docker compose up --build --scale worker=4
#   docker compose --profile gpu up --build --scale worker=0

x-service: &service
  restart: unless-stopped
  secrets: [grainflow_token]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "3"}

services:
  broker:
    <<: *service
    image: ${GRAINFLOW_IMAGE:-grainflow}:broker
    build:
      context: ..
      dockerfile: compose/Dockerfile
      target: cpu
      args:
        BASE_IMAGE: ${BASE_IMAGE:-python:3.11-slim}
    command: [broker]
    ports:
      - ${GRAINFLOW_PUBLISH:-127.0.0.1:7555}:7555
      - ${GRAINFLOW_PUBLISH_HTTP:-127.0.0.1:7556}:7556
    # A name with no value is passed on if it is set, here or in .env.
    environment:
      GRAINFLOW_HTTP: 0.0.0.0:7556
      GRAINFLOW_SILENCE:
      GRAINFLOW_LOG_FORMAT:

  worker:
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
    environment:
      GRAINFLOW_ADDRESS: broker
      GRAINFLOW_PROCS: ${GRAINFLOW_PROCS:-1}  # a core each, so that --scale counts cores
      GRAINFLOW_LANES:
      GRAINFLOW_MEMORY:
      GRAINFLOW_LABEL:
      GRAINFLOW_GANG_LISTEN:
      GRAINFLOW_GANG_ADVERTISE:
      GRAINFLOW_LOG_FORMAT:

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
    profiles: [gpu]
    environment:
      GRAINFLOW_ADDRESS: broker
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

secrets:
  grainflow_token:
    file: ${GRAINFLOW_TOKEN_FILE:-./secrets/token}
