"""This machine's own copy of grainflow, for hosts. It is on no package index, so it travels over ssh."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import importlib.util
import io
import zipfile
from pathlib import Path

from grainflow_protocol import VERSION

_PACKAGES = "grainflow", "grainflow_broker", "grainflow_gpuworker", "grainflow_protocol"


@functools.cache
def _files() -> dict[str, bytes]:
    files = {}
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec is not None and spec.origin is not None
        folder = Path(spec.origin).parent
        for path in folder.rglob("*.*"):
            if path.is_file() and "__pycache__" not in path.parts:
                files[path.relative_to(folder.parent).as_posix()] = path.read_bytes()
    lines = ["Metadata-Version: 2.1", "Name: grainflow", f"Version: {VERSION}"]
    lines += [f"Requires-Dist: {each}" for each in _declared()]
    files[f"grainflow-{VERSION}.dist-info/METADATA"] = "\n".join([*lines, ""]).encode()
    return dict(sorted(files.items()))


@functools.cache
def _declared() -> list[str]:
    return importlib.metadata.requires("grainflow") or []


def requirements() -> list[str]:
    return [each for each in _declared() if "extra ==" not in each]


@functools.cache
def digest() -> str:
    whole = hashlib.sha256()
    for name, data in _files().items():
        whole.update(f"{name} {len(data)}\n".encode() + data)
    return whole.hexdigest()[:16]


@functools.cache
def zipped() -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in _files().items():
            archive.writestr(name, data)
    return buffer.getvalue()
