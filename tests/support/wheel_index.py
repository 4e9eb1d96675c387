"""A package index of wheels that are packed from the installed distributions, so that it needs no network."""

import importlib.metadata
import zipfile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def requirements_of(name):
    listed = map(Requirement, importlib.metadata.requires(name) or [])
    return [each.name for each in listed if each.marker is None or each.marker.evaluate({"extra": ""})]


def write_index(folder, names, compression=zipfile.ZIP_STORED):
    """It has these distributions, and all that they require."""
    waiting = list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if not (folder / name).exists():
            (folder / name).mkdir(parents=True)
            wheel = _pack(importlib.metadata.distribution(name), folder / name, compression)
            (folder / name / "index.html").write_text(f'<a href="{wheel}">{wheel}</a>')
            waiting += requirements_of(name)


def _pack(distribution, folder, compression):
    info = next(path.parts[0] for path in distribution.files if path.parts[0].endswith(".dist-info"))
    stem = info.removesuffix(".dist-info")
    tags = [line[5:].split("-") for line in distribution.read_text("WHEEL").splitlines() if line.startswith("Tag: ")]
    wheel = "-".join([stem, *(".".join(sorted(set(part))) for part in zip(*tags, strict=True))]) + ".whl"
    with zipfile.ZipFile(folder / wheel, "w", compression, compresslevel=1) as archive:
        for path in distribution.files:
            if path.parts[-2:] == ("bin", "uv"):
                archive.write(path.locate(), f"{stem}.data/scripts/uv")
            elif path.parts[0] != ".." and path.suffix != ".pyc" and path.name not in ("RECORD", "INSTALLER"):
                archive.write(path.locate(), str(path))
        archive.writestr(f"{info}/RECORD", "".join(f"{name},,\n" for name in [*archive.namelist(), f"{info}/RECORD"]))
    return wheel
