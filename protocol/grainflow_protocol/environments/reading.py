"""From each form of `env=` to a spec."""

from __future__ import annotations

import os
import re
import sys
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from grainflow_protocol.environments.requirements import Listing, read_text
from grainflow_protocol.environments.spec import EnvSpec, without_secrets
from grainflow_protocol.environments.uv import run_uv

_FORMS = 'env is "mine", a list of requirements, or the path of a requirements.txt, a pyproject.toml or a script'
_PYTHON = "{}.{}".format(*sys.version_info)
_INLINE = re.compile(r"^# /// script[ \t]*\n((?:#.*\n)*?)# ///[ \t]*$", re.MULTILINE)
_OTHER_LOCKS = ("pylock.toml", "poetry.lock", "pdm.lock")


def read_env(env: object) -> EnvSpec:
    """The Python is always this one's minor version, since pickled code runs on no other."""
    if isinstance(env, EnvSpec):
        return env
    if env == "mine":
        from grainflow_protocol.environments.installed import copy_installed

        return copy_installed(_PYTHON)
    if isinstance(env, str) and env.endswith(".spec"):  # how a detached run's script gets its environment
        return EnvSpec.decode(Path(env).read_bytes())
    listing = Listing()
    if isinstance(env, str | os.PathLike):
        _add_path(listing, Path(env).expanduser())
    elif isinstance(env, list | tuple | set) and all(isinstance(line, str) for line in env):
        listing.add(env, Path(), "env, item")
    else:
        hint = ". Environment variables go in variables=" if isinstance(env, dict) else ""
        raise TypeError(f"{_FORMS}, not this {type(env).__name__}{hint}")
    done: set[Path] = set()
    while projects := {path.resolve() for path in listing.projects} - done:
        done |= projects
        for path in sorted(projects):
            _add_project(listing, path)
    return listing.spec(_PYTHON)


def has_inline_metadata(script: str | os.PathLike[str]) -> bool:
    return _INLINE.search(Path(script).read_text(encoding="utf-8-sig", errors="replace")) is not None


def _add_path(listing: Listing, path: Path) -> None:
    if path.is_dir() or path.name in ("uv.lock", *_OTHER_LOCKS):
        path = (path if path.is_dir() else path.parent) / "pyproject.toml"
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {without_secrets(str(path))!r}: {_FORMS}")
    if path.suffix.lower() in (".yml", ".yaml"):
        raise ValueError(f"{path} seems to be for conda, whose packages uv cannot install: {_FORMS}")
    if path.suffix.lower() == ".toml":
        _add_project(listing, path)
        _add_lock(listing, path.parent)
    elif path.suffix.lower() == ".py":
        _add_script(listing, path)
    else:
        listing.add_file(path)


def _toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} has bad TOML: {error}") from None


def _add_script(listing: Listing, path: Path) -> None:
    if (block := _INLINE.search(read_text(path))) is None:
        raise ValueError(f"{path} has no `# /// script` block: add one, as with `uv add --script {path} PACKAGE`")
    table = _toml(re.sub(r"(?m)^# ?", "", block[1]), path)
    _add_table(listing, table, table.get("tool", {}).get("uv", {}), path)
    if Path(f"{path}.lock").is_file():
        _add_export(listing, path.parent, "--script", path.name)


def _add_project(listing: Listing, path: Path) -> None:
    document = _toml(read_text(path), path)
    project = document.get("project")
    if project is None or "dependencies" in project.get("dynamic", ()):
        raise ValueError(f'{path} lists no dependencies under [project]: give a requirements.txt, or "mine"')
    if project.get("name") != "grainflow":
        _add_table(listing, project, document.get("tool", {}).get("uv", {}), path)


def _add_table(listing: Listing, table: dict[str, Any], uv: dict[str, Any], path: Path) -> None:
    wanted, lines = table.get("requires-python", ""), table.get("dependencies", [])
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in (*lines, wanted)):
        raise ValueError(f"in {path}, dependencies must be a list of strings, and requires-python a string")
    if "{}.{}.{}".format(*sys.version_info) not in SpecifierSet(wanted):
        raise ValueError(f"{path} needs Python {wanted}, but workers must have this client's, which is {_PYTHON}")
    sources = {canonicalize_name(name): source for name, source in uv.get("sources", {}).items()}
    listing.add([_from_source(line, sources) for line in lines], path.parent, f"{path}, dependency")
    indexes = [
        f"{'--index-url' if index.get('default') else '--extra-index-url'} {index.get('url', '')}"
        for index in uv.get("index", ())
    ]
    listing.add(indexes, path.parent, f"{path}, index")


def _from_source(line: str, sources: dict[Any, Any]) -> str:
    """A dependency, as `tool.uv.sources` redirects it."""
    name = re.split(r"[^\w.-]", line.strip())[0]
    source: Any = sources.get(canonicalize_name(name))
    match source:
        case {"path": path}:
            return "" if name == "grainflow" else os.path.join(".", path)
        case {"workspace": True}:
            return ""  # its code travels by itself, and the lock has its dependencies
        case {"url": url}:
            return f"{name} @ {url}"
        case {"git": url}:
            revision = source.get("rev") or source.get("tag") or source.get("branch")
            folder = f"#subdirectory={source['subdirectory']}" if "subdirectory" in source else ""
            return f"{name} @ git+{url}{f'@{revision}' if revision else ''}{folder}"
    return line


def _add_lock(listing: Listing, folder: Path) -> None:
    if (folder / "uv.lock").is_file():
        _add_export(listing, folder, "--no-default-groups", "--no-emit-local")
    elif path := next((folder / name for name in _OTHER_LOCKS if (folder / name).is_file()), None):
        lock = _toml(read_text(path), path)
        packages = [each for each in lock.get("package") or lock.get("packages", ()) if "version" in each]
        counts = Counter(each["name"] for each in packages)  # one with several versions depends on the platform
        pins = [f"{each['name']}=={each['version']}" for each in packages if counts[each["name"]] == 1]
        listing.add(pins, folder, f"{path}, package", constrains=True)


def _add_export(listing: Listing, folder: Path, *arguments: str) -> None:
    pins = run_uv("export", "--frozen", "--no-hashes", "--python", sys.executable, *arguments, folder=str(folder))
    listing.add(pins.splitlines(), folder, f"the lock in {folder}, line")
