"""From each form of `env=` to a spec."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import uv

import grainflow as gf
from grainflow_gpuworker.environments import recipes
from grainflow_protocol.environments.reading import read_env
from grainflow_protocol.environments.spec import without_secrets


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def test_a_requirements_file_as_people_write_one(tmp_path):
    write(tmp_path / "more" / "base.txt", "pillow  # images\n-r ../requirements.txt\n-c pins.txt\n")
    write(tmp_path / "more" / "pins.txt", "numpy==2.1.0\n")
    write(tmp_path / "pyproject.toml", '[project]\nname = "own"\ndependencies = ["tqdm"]\n')
    lines = [
        "# the job's packages",
        "-i https://index.example/simple",
        "  SciPy >= 1.14 ; sys_platform == 'linux'",
        "",
        "six==1.16.0 \\",
        "    --hash=sha256:abc",
        "-r more/base.txt",
        "-e .[dev]",
        "git+https://git.example/tool.git#egg=tool",
    ]
    spec = read_env(write(tmp_path / "requirements.txt", "\r\n".join(lines), "utf-8-sig"))
    assert spec.requirements == (
        'SciPy>=1.14; sys_platform == "linux"',
        "git+https://git.example/tool.git#egg=tool",
        "pillow",
        "six==1.16.0 --hash=sha256:abc",
        "tqdm",
    )
    assert (spec.constraints, spec.options) == (("numpy==2.1.0",), ("--index-url https://index.example/simple",))


def test_the_order_and_spacing_of_a_list_do_not_make_another_environment():
    assert read_env(["a >= 1", "b"]).digest == read_env(("b", "a>=1")).digest != read_env(["a", "b"]).digest


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("r.txt", "six\nnumpy=1.26\n", r"r.txt, line 2: 'numpy=1.26' is not a requirement"),
        ("r.txt", "-r gone.txt", r"line 1: .*gone.txt"),
        ("r.txt", "./dist/own-1.0-py3-none-any.whl", "a path on this machine"),
        ("r.txt", "--index-ur x", "not an option"),
        ("r.txt", "a b @ https://me:hunter2@host/a.whl", r"https://\*\*\*\*@host"),
        ("r.txt", "# caf\xe9", "not UTF-8"),
        ("environment.yml", "dependencies:", "conda"),
        ("pyproject.toml", "[project", "bad TOML"),
        ("pyproject.toml", "[tool.poetry]", "no dependencies"),
        ("pyproject.toml", '[project]\ndependencies = "six"', "list of strings"),
        ("pyproject.toml", '[project]\nrequires-python = "<3"', "needs Python <3"),
        ("script.py", "import six", "no `# /// script` block"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, text, words):
    with pytest.raises(ValueError, match=words):
        read_env(write(tmp_path / name, text, "latin-1"))


def test_a_bad_env_is_refused_before_anything_starts():
    with pytest.raises(FileNotFoundError, match="a list of requirements"):
        gf.Client(env="scipy")
    with pytest.raises(TypeError, match="variables="):
        gf.Client(env={"HOME": "/"})


def test_a_script_gives_its_inline_metadata(tmp_path):
    text = (
        '#!/usr/bin/env python\r\n# /// script\r\n# dependencies = [\r\n#   "six<2",\r\n#\r\n# ]\r\n# ///\r\nimport six'
    )
    assert read_env(write(tmp_path / "job.py", text)).requirements == ("six<2",)


def test_a_project_gets_the_versions_of_its_lock(tmp_path, wheels, offline):
    wheels.add("on-top", "1.0", "sample")
    text = '[project]\nname = "own"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["on-top"]\n'
    project = write(tmp_path / "pyproject.toml", text)
    write(tmp_path / "poetry.lock", '[[package]]\nname = "sample"\nversion = "1.0"\n')
    assert read_env(project).constraints == ("sample==1.0",)
    subprocess.run([uv.find_uv_bin(), "lock", "-q", "--python", sys.executable], cwd=tmp_path, check=True)
    assert read_env(tmp_path).requirements == ("on-top", "on-top==1.0", "sample==2.0")


def test_mine_requires_only_what_nothing_else_needs(tmp_path, wheels, monkeypatch):
    for name, version, *requires in [
        ("app", "1.0+cu128", "helper", "plugin; extra == 'all'", "elsewhere; sys_platform == 'none'"),
        ("helper", "2.0"),
        ("plugin", "3.0"),
        ("elsewhere", "4.0"),
        ("hen", "1.0", "egg"),
        ("egg", "1.0", "hen"),
        ("own", "0.1", "plugin"),
    ]:
        wheels.install(tmp_path, name, version, *requires)
    write(tmp_path / "own-0.1.dist-info" / "direct_url.json", json.dumps({"url": "file:///home/me/own"}))
    write(tmp_path / "own-0.1.dist-info" / "WHEEL", "Root-Is-Purelib: false")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", [str(tmp_path), *(path for path in sys.path if "-packages" not in path)])
        spec = read_env("mine")
    assert spec.requirements == ("app==1.0", "egg==1.0", "elsewhere==4.0", "plugin==3.0")
    assert spec.constraints == ("helper==2.0", "hen==1.0") and spec.local == ("own",)


def test_secrets_are_hidden():
    assert without_secrets("at `https://me:p@ss@host/a?token=x`.") == "at `https://****@host/a?****`."
    assert "hunter2" not in repr(read_env(["-i https://me:hunter2@host/simple"]))


def test_environments_get_what_grainflow_itself_asks_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert set(recipes.OWN) <= set(project["dependencies"])
    for cuda, libraries in recipes.LIBRARIES.items():
        assert {f"cupy-cuda{cuda}x>=14", *libraries} == set(project["optional-dependencies"][f"cuda{cuda}"])
