"""Makes one environment with uv."""

from __future__ import annotations

import glob
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from grainflow_gpuworker.environments.cards import Target
from grainflow_gpuworker.environments.recipes import OWN, Recipe, name_of, recipes
from grainflow_protocol.environments.spec import EnvSpec, without_secrets
from grainflow_protocol.errors import BuildError

Uv = Callable[..., str]

_MOST_LEFT_OUT = 50
_PYTHONS = ("~/.pyenv/versions/*", "~/*conda*", "~/miniforge*", "/opt/conda")  # uv does not look here


def build(spec: EnvSpec, target: Target, folder: Path, code: list[str], uv: Uv) -> list[str]:
    """Fill `folder`, and link the packages in `code` into it. Returns what the client should be told."""
    try:
        uv("venv", "--no-project", "--allow-existing", "--python", _interpreter(spec.python), str(folder))
    except BuildError as error:
        raise BuildError(f"{error}. Install Python {spec.python} on the host, or let uv download it") from None
    packages = next(folder.glob("lib/python*/site-packages"))
    left_out: list[str] = []
    while True:
        try:
            recipe = _install_any(recipes(spec, target), folder, uv)
            break
        except BuildError as error:
            if not spec.is_copy or len(left_out) >= _MOST_LEFT_OUT or (line := _blamed(spec, str(error))) is None:
                raise
            left_out.append(without_secrets(line))
            spec = _without(spec, line)
    for path in code:
        (packages / os.path.basename(path)).symlink_to(path)
    _check_imports(folder)
    notes = [
        f"has {name} {_version(packages, name)} in place of {name}{asked}, "
        + ("of which it can get no build for its card and driver" if name == "torch" else "as grainflow needs 14")
        for name, asked in recipe.forced
    ]
    if left_out:
        notes.append(f"goes without {', '.join(left_out)}, which its index lacks, or which clash or do not compile")
    if spec.local:
        notes.append(f"goes without {', '.join(spec.local)}: compiled packages from the client's disk do not travel")
    return notes


def _check_imports(folder: Path) -> None:
    """A worker that cannot even be imported could only say so in its host's log."""
    command = [str(folder / "bin/python"), "-P", "-c", "import grainflow, grainflow_gpuworker.run.main"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
        raise BuildError(f"grainflow cannot be imported in it ({last_line})")


def _interpreter(python: str) -> str:
    if python == "{}.{}".format(*sys.version_info):
        return os.path.realpath(sys.executable)
    found = (path for each in _PYTHONS for path in glob.glob(os.path.expanduser(f"{each}/bin/python{python}")))
    return max(found, default=python)


def _install_any(choices: list[Recipe], folder: Path, uv: Uv) -> Recipe:
    errors: dict[str, BuildError] = {}
    for recipe in choices:
        try:
            _install(recipe, folder, uv)
            return recipe
        except BuildError as error:
            errors.setdefault(recipe.backend, error)
            if "torch" not in str(error):  # another build of it would not help
                raise
    raise errors.get("") or next(iter(errors.values()))


def _install(recipe: Recipe, folder: Path, uv: Uv) -> None:
    """The lines go in files, since they may hold passwords and a command line is public."""
    files = {folder / "requirements.txt": recipe.requirements, folder / "constraints.txt": recipe.constraints}
    backend = ["--torch-backend", recipe.backend] if recipe.backend else []
    try:
        for path, lines in files.items():
            path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        requirements, constraints = map(str, files)
        uv("pip", "install", "--python", str(folder / "bin/python"), "-r", requirements, "-c", constraints, *backend)
    finally:
        for path in files:
            path.unlink(missing_ok=True)


def _blamed(spec: EnvSpec, words: str) -> str | None:
    """Of the lines that uv names, the least loss: a version before a package, and never what a worker needs."""
    if not re.search("No solution found|Failed to (download and )?build", words):
        return None
    lines = {name_of(line): line for line in (*spec.constraints, *spec.requirements)}
    own = set(map(name_of, OWN))
    named = re.findall(r"([\w.-]+)(?:==|[<>]| was not found|` \(v)", words)
    blamed = [lines[name] for name in named if name in lines and name not in own]
    return min(blamed, key=lambda line: (name_of(line) == "torch", line in spec.requirements), default=None)


def _without(spec: EnvSpec, line: str) -> EnvSpec:
    requirements, constraints = (
        [each for each in lines if each != line] for lines in (spec.requirements, spec.constraints)
    )
    return replace(spec, requirements=tuple(requirements), constraints=tuple(constraints))


def _version(packages: Path, name: str) -> str:
    records = [*packages.glob(f"{name}-*.dist-info"), *packages.glob(f"{name}_cuda*.dist-info")]
    return records[0].stem.rpartition("-")[2] if records else "left out"
