"""What the Dockerfile and the compose files say of the `cuda` image, whose gigabytes no test builds."""

import re
from pathlib import Path

import pytest
import yaml

from grainflow_gpuworker.host.reinstall import torch_requirement
from grainflow_gpuworker.host.remedies import IMAGE_VARIABLE

COMPOSE = Path(__file__).parents[2] / "compose"
STAGE = (COMPOSE / "Dockerfile").read_text().partition(" AS cuda\n")[2]


def test_the_stage_finds_the_driver_on_gke_and_has_a_compiler():
    assert re.search(r"^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", STAGE, re.MULTILINE)
    assert re.search(r"apt-get install .* g\+\+ ", STAGE)


def test_the_stage_tells_its_workers_that_they_are_in_an_image():
    assert f"\nENV {IMAGE_VARIABLE}=" in STAGE


@pytest.mark.parametrize("file", ["compose.yaml", "node.yaml"])
def test_every_worker_has_shared_memory_and_the_default_cuda_is_that_of_pytorch(file):
    services = yaml.safe_load((COMPOSE / file).read_text())["services"]
    sizes = [service.get("shm_size") for service in services.values() if service["command"] == ["worker"]]
    assert sizes == ["${GRAINFLOW_SHM_SIZE:-8g}"] * 2
    assert services["gpu-worker"]["build"]["args"]["CUDA_VERSION"] == "${CUDA_VERSION:-13}"
    assert "\nARG CUDA_VERSION=13\n" in STAGE


@pytest.mark.parametrize("cuda", [12, 13])
def test_the_requirements_file_names_the_pytorch_that_workers_advise(cuda):
    assert torch_requirement(cuda, None) in (COMPOSE / "requirements.txt").read_text()
