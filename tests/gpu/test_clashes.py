"""Parts built for different CUDAs are named, with a command that ends the clash, and stop no worker that works."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from cuda_clusters import standin_environment
from grainflow_gpuworker.host import nvml, remedies
from grainflow_gpuworker.host.installation import Installation, find_installation
from standin_device import Card

HOPPER, VOLTA, PASCAL = (9, 0), (7, 0), (6, 1)
CUDA_12 = ["cupy-cuda12x", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12"]
CUDA_13 = ["cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"]

START_A_WORKER = """
from grainflow_gpuworker.backends.selection import open_backend
from grainflow_gpuworker.host.slots import Slot
print(open_backend(Slot("cuda", 0), "w").kind)
"""


def installed(*wheels, **cudas):
    return Installation(dict.fromkeys(["pip", *wheels], "2.0"), **cudas)


@pytest.fixture
def advise(monkeypatch):
    def advise(found, driver=(13, 0), card=HOPPER):
        monkeypatch.setattr(nvml, "driver_cuda_version", lambda: driver)
        monkeypatch.setattr(nvml, "list_cards", lambda: [nvml.Gpu(compute_capability=card), nvml.Gpu()])
        return remedies.install_advice(found)

    monkeypatch.delenv(remedies.IMAGE_VARIABLE, raising=False)
    return advise


def steps(advice):
    """The arguments of each of pip's runs, as a shell reads them."""
    commands = [shlex.split(command) for command in re.search("`(.*)`", advice)[1].split(" && ")]
    assert all(command[:3] == [sys.executable, "-m", "pip"] for command in commands)
    return [" ".join(command[3:]) for command in commands]


def lay_out(folder, *wheels, torch_cuda=None):
    for name in ("torch", *(f"{wheel}.dist-info" for wheel in wheels)):
        (folder / name).mkdir(parents=True)
    (folder / "torch/version.py").write_text(f"cuda: Optional[str] = {torch_cuda!r}\nhip: Optional[str] = None\n")
    return str(folder)


@pytest.mark.parametrize(
    ("found", "words"),
    [
        (installed(*CUDA_13, cupy_cuda=13, nvrtc_cuda=13, headers_cuda=13, torch_cuda=13), ""),
        (installed(*CUDA_13, *CUDA_12[1:], cupy_cuda=13, nvrtc_cuda=13), ""),
        (installed("torch", torch_cuda=13), ""),
        (installed(*CUDA_12, *CUDA_13), "cupy-cuda12x and cupy-cuda13x overwrite each other"),
        (installed(cupy_cuda=12, nvrtc_cuda=13), "CuPy is for CUDA 12, but NVRTC is for CUDA 13"),
        (installed(cupy_cuda=12, headers_cuda=13), "CuPy is for CUDA 12, but the headers are for CUDA 13"),
        (installed(cupy_cuda=13, torch_cuda=12), "CuPy is for CUDA 13, but PyTorch is for CUDA 12"),
    ],
)
def test_only_parts_that_disagree_clash(found, words):
    assert found.clashes() == words


def test_a_host_without_cupy_only_installs(advise):
    assert steps(advise(installed())) == ["install grainflow[cuda13]"]
    assert steps(advise(installed(), driver=(12, 4))) == ["install grainflow[cuda12]"]
    assert steps(advise(installed(), driver=None)) == ["install grainflow[cuda12]"]


@pytest.mark.parametrize(("driver", "card"), [((13, 0), VOLTA), ((12, 4), HOPPER)])
def test_the_way_to_cuda_12_removes_the_libraries_that_would_hide_its_own(advise, driver, card):
    assert steps(advise(installed(*CUDA_13), driver, card)) == [
        "uninstall -y cupy-cuda13x nvidia-cuda-nvrtc nvidia-cuda-runtime",
        "install grainflow[cuda12]",
    ]


def test_two_cupy_wheels_both_go_since_they_share_their_files(advise):
    assert steps(advise(installed(*CUDA_12, *CUDA_13))) == [
        "uninstall -y cupy-cuda12x cupy-cuda13x",
        "install grainflow[cuda13]",
    ]


@pytest.mark.parametrize(("cupy", "cuda"), [("cupy-cuda12x", 13), ("cupy-cuda13x", 12)])
def test_cupy_follows_pytorch_where_the_host_can_run_either(advise, cupy, cuda):
    assert steps(advise(installed(cupy, "torch", torch_cuda=cuda))) == [
        f"uninstall -y {cupy}",
        f"install grainflow[cuda{cuda}] torch==2.0",
    ]


def test_cuda_12_libraries_that_an_upgrade_of_pytorch_left_behind_are_removed(advise):
    found = installed(*CUDA_13, "torch", "nvidia-cusolver-cu12", cupy_cuda=13, torch_cuda=13)
    assert "PyTorch will load the CUDA 12 libraries" in found.clashes()
    assert steps(advise(found)) == [
        "uninstall -y cupy-cuda13x nvidia-cusolver-cu12",
        "install grainflow[cuda13] torch==2.0",
    ]


@pytest.mark.parametrize(("card", "torch"), [(VOLTA, "torch>=2.6,<2.11"), (PASCAL, "torch>=2.6,<2.8")])
def test_a_pytorch_that_the_card_cannot_run_is_replaced_with_all_that_was_built_for_it(advise, card, torch):
    wheels = [*CUDA_12, "nvidia-cublas", "torch", "torchvision", "nvidia-nccl-cu12", "nvidia-nccl-cu13", "nvidia-ml-py"]
    assert steps(advise(installed(*wheels, torch_cuda=13), card=card)) == [
        "uninstall -y cupy-cuda12x nvidia-cublas nvidia-nccl-cu13 nvidia-nccl-cu12 torch torchvision",
        f"install grainflow[cuda12] {torch} torchvision",
    ]


def test_an_environment_without_pip_gets_uv_s_command(advise):
    python = shlex.quote(sys.executable)
    assert advise(Installation({"cupy-cuda12x": "14"})).endswith(
        f"`uv pip uninstall cupy-cuda12x --python {python} && uv pip install 'grainflow[cuda13]' --python {python}`"
    )


def test_a_container_is_told_how_to_build_its_image(advise, monkeypatch):
    monkeypatch.setenv(remedies.IMAGE_VARIABLE, "13")
    advice = advise(installed(*CUDA_13, "torch", torch_cuda=13), driver=(12, 4))
    assert "build the image with CUDA_VERSION=12, and torch>=2.6,<2.11 and" in advice and "pip" not in advice


def test_a_failure_that_no_clash_explains_says_what_to_try_after_the_reinstall(monkeypatch):
    def failure(found):
        monkeypatch.setattr(remedies, "find_installation", lambda: found)
        return str(remedies.cupy_failure("it broke"))

    assert failure(installed(*CUDA_12, cupy_cuda=12)).endswith(remedies.IF_IT_PERSISTS)
    explained = failure(installed(*CUDA_12, cupy_cuda=12, nvrtc_cuda=13))
    assert explained.startswith("it broke. CuPy is for CUDA 12, but NVRTC is for CUDA 13. ")
    assert remedies.IF_IT_PERSISTS not in explained


@pytest.mark.parametrize(("built_for", "cuda"), [("13.2", 13), (None, None)])
def test_the_wheels_tell_their_cuda_without_being_imported(monkeypatch, tmp_path, built_for, cuda):
    first = lay_out(tmp_path / "first", "cupy_cuda12x-14.3.0", "torch-2.16.0+local", torch_cuda=built_for)
    hidden = lay_out(tmp_path / "hidden", "cupy_cuda13x-14.2.0", "torch-2.8.0", torch_cuda="12.8")
    monkeypatch.setattr(sys, "path", [first, hidden])
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    assert find_installation() == Installation({"cupy-cuda12x": "14.3.0", "torch": "2.16.0+local"}, 12, torch_cuda=cuda)


def start_a_worker(tmp_path, *wheels, torch_cuda=None, prepare="", card=HOPPER):
    environment = standin_environment(tmp_path, cards=[Card(compute_capability=card)])
    environment["PYTHONPATH"] += os.pathsep + lay_out(tmp_path / "site", *wheels, torch_cuda=torch_cuda)
    command = [sys.executable, "-c", prepare + START_A_WORKER]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_a_worker_that_can_run_a_kernel_starts_with_a_warning(tmp_path):
    worker = start_a_worker(tmp_path, "torch-2.10.0", torch_cuda="12.8")
    assert worker.stdout == "cuda\n"
    assert worker.stderr.startswith("w: CuPy is for CUDA 13, but PyTorch is for CUDA 12, so ")
    assert "install 'grainflow[cuda12]' torch==2.10.0" in worker.stderr


@pytest.mark.slow
def test_a_worker_whose_parts_agree_says_nothing(tmp_path):
    worker = start_a_worker(tmp_path, "torch-2.16.0", torch_cuda="13.2")
    assert (worker.stdout, worker.stderr) == ("cuda\n", "")


@pytest.mark.slow
def test_a_worker_that_cannot_run_a_kernel_names_the_real_compiler_and_headers(tmp_path):
    as_if_for_12 = "import cupy; cupy.cuda.runtime.runtimeGetVersion = lambda: 12090"
    worker = start_a_worker(tmp_path, prepare=as_if_for_12, card=VOLTA)
    error = worker.stderr.splitlines()[-1]
    assert "CuPy is for CUDA 12, but NVRTC is for CUDA 13 and the headers are for CUDA 13." in error
    assert re.search(r"uninstall .*nvidia-cuda-nvrtc nvidia-cuda-runtime.* install 'grainflow\[cuda12\]'", error)
