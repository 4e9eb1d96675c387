"""The CUDA extras resolve beside PyTorch's releases, with uv and with pip. Only metadata is read from the index."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from grainflow_gpuworker.host.installation import CUDA_12_LIBRARIES, CUDA_13_LIBRARIES
from grainflow_gpuworker.host.reinstall import torch_requirement

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(sys.platform != "linux", reason="PyPI has PyTorch's CUDA builds only for Linux"),
    pytest.mark.skipif(not shutil.which("uv"), reason="uv is not on PATH"),
]

ROOT = Path(__file__).parents[2]
LIBRARIES = {12: set(CUDA_12_LIBRARIES), 13: set(CUDA_13_LIBRARIES)}
# An older pip downloads every wheel that it has chosen, even in a dry run.
PIP = ["uv", "tool", "run", "--python", sys.executable, "--from", "pip>=25.3", "pip"]


class Unresolved(Exception):
    """Carries the resolver's own words."""


def output_of(command, text=None):
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    if done.returncode:
        raise Unresolved(done.stderr)
    return done.stdout


def with_uv(*requirements):
    # The target is fixed, since older releases of PyTorch have no wheels for newer Pythons or no CUDA on Arm.
    target = ["--python-version=3.11", "--python-platform=x86_64-manylinux_2_28"]
    pins = output_of(["uv", "pip", "compile", "--directory", ROOT.anchor, *target, "-"], "\n".join(requirements))
    return dict(re.findall(r"^([\w-]+)==(\S+)", pins, re.MULTILINE))


def with_pip(*requirements):
    options = ["--quiet", "--dry-run", "--ignore-installed", "--use-feature=fast-deps", "--report=-"]
    report = json.loads(output_of([*PIP, "install", *options, *requirements]))
    return {each["metadata"]["name"].replace("_", "-"): each["metadata"]["version"] for each in report["install"]}


def extra(cuda):
    return f"{ROOT}[cuda{cuda}]"


def assert_all_is_for(cuda, pins):
    """CuPy has every library that it loads, and none of another CUDA that it could load by mistake."""
    assert [name for name in pins if name.startswith("cupy")] == [f"cupy-cuda{cuda}x"]
    assert pins.keys() & (LIBRARIES[12] | LIBRARIES[13]) == LIBRARIES[cuda]
    assert [name for name in pins if re.search(rf"-cu(?!{cuda})\d+$", name)] == []


@pytest.fixture(scope="module", autouse=True)
def index():
    try:
        output_of(["uv", "pip", "compile", "--no-cache", "--no-deps", "-"], "click")
    except Unresolved as error:
        pytest.skip(f"no package index can be reached: {' '.join(str(error).split())}")


@pytest.mark.parametrize("cuda", [12, 13])
def test_an_extra_alone_brings_the_cuda_libraries_and_no_pytorch(cuda):
    pins = with_uv(extra(cuda))
    assert_all_is_for(cuda, pins)
    assert "torch" not in pins


@pytest.mark.parametrize("resolve", [with_uv, with_pip])
@pytest.mark.parametrize("cuda", [12, 13])
def test_the_advised_install_gets_the_newest_pytorch_for_its_cuda(cuda, resolve):
    torch = torch_requirement(cuda, None)
    pins = resolve(extra(cuda), torch)
    assert_all_is_for(cuda, pins)
    assert pins["torch"] == with_uv(torch)["torch"]


def test_the_install_advised_for_a_pascal_card_gets_the_last_pytorch_that_has_kernels_for_it():
    pins = with_uv(extra(12), torch_requirement(12, (6, 1)))
    assert_all_is_for(12, pins)
    assert pins["torch"] == "2.7.1"


@pytest.mark.parametrize("minor", range(6, 17))
def test_each_release_resolves_beside_the_extra_for_its_cuda(minor):
    cuda = 13 if minor >= 11 else 12
    assert_all_is_for(cuda, with_uv(extra(cuda), f"torch==2.{minor}.*"))


def test_cuda12_refuses_a_pytorch_for_cuda_13():
    with pytest.raises(Unresolved, match="No solution"):
        with_uv(extra(12), torch_requirement(13, None))
