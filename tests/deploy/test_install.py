"""What users install, in an environment of its own and outside the checkout. It needs git and a package index."""

import email
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from manual import blocks
from scripts import script_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[2]
PACKAGES = {"grainflow", "grainflow_broker", "grainflow_gpuworker", "grainflow_protocol"}


def run(folder, *command):
    # Inside a git hook, GIT_DIR would turn the commit below on the real repository.
    leaks = ("PYTHONPATH", "GIT_")
    environment = {name: value for name, value in script_environment().items() if not name.startswith(leaks)}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(folder):
    run(folder, sys.executable, "-m", "venv", "environment")
    return folder / "environment" / "bin"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that changes not yet committed are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = ["env", f"GIT_CONFIG_GLOBAL={os.devnull}", "git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "The working tree"]):
        run(folder, *git, *arguments)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, new_environment(folder) / "pip", "wheel", "--no-deps", repository)
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_has_the_four_typed_packages_and_cupy_only_in_its_extras(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        metadata = email.message_from_bytes(archive.read(next(name for name in names if name.endswith("/METADATA"))))
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == PACKAGES
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)
    cupy = [line for line in metadata.get_all("Requires-Dist") if line.startswith("cupy")]
    assert len(cupy) == 2 and all("extra ==" in line for line in cupy)


@pytest.mark.parametrize("source", ["wheel", "repository"])
def test_the_demo_and_the_readmes_sample_run_from_an_installation(source, request, tmp_path):
    path, programs = request.getfixturevalue(source), new_environment(tmp_path)
    run(tmp_path, programs / "pip", "install", "--no-compile", path if source == "wheel" else f"git+{path.as_uri()}")
    home = run(tmp_path, programs / "python", "-c", "import grainflow; print(grainflow.__file__)")
    assert Path(home.strip()).is_relative_to(tmp_path)
    output = run(tmp_path, programs / "grainflow", "demo")
    assert "pi is about 3.14" in output and "grains moved" in output
    sample = next(block.text for block in blocks(ROOT / "README.md") if "# prints 3.14" in block.text)
    assert run(tmp_path, programs / "python", "-c", sample).startswith("3.14")
