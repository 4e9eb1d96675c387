"""A folder that stands in for a package index."""

import importlib.metadata
import site
import zipfile

from packaging.requirements import Requirement

from grainflow_gpuworker.environments.recipes import OWN


class WheelFolder:
    """Its wheels of grainflow's dependencies are empty, and put this Python's own packages last on the path."""

    def __init__(self, folder):
        self.folder = folder / "wheels"
        self.folder.mkdir()
        (folder / "uv.toml").write_text("no-index = true\n")
        self.variables = {
            "UV_CONFIG_FILE": str(folder / "uv.toml"),
            "UV_OFFLINE": "1",
            "UV_FIND_LINKS": str(self.folder),
            "UV_PYTHON_DOWNLOADS": "never",
        }
        for name in (Requirement(line).name for line in OWN):
            self.add(name, importlib.metadata.version(name), files={"outer.pth": site.getsitepackages()[0]})
        for version in ("1.0", "2.0"):
            self.add("sample", version)

    def add(self, name, version, *requires, files=None):
        """By default the wheel has one module, of its own name, with a `VERSION`."""
        stem = f"{name.replace('-', '_')}-{version}"
        needs = "".join(f"Requires-Dist: {line}\n" for line in requires)
        contents = {f"{name.replace('-', '_')}.py": f"VERSION = {version!r}\n"} if files is None else dict(files)
        contents[f"{stem}.dist-info/METADATA"] = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"
        contents[f"{stem}.dist-info/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        contents[f"{stem}.dist-info/RECORD"] = "".join(
            f"{path},,\n" for path in [*contents, f"{stem}.dist-info/RECORD"]
        )
        with zipfile.ZipFile(path := self.folder / f"{stem}-py3-none-any.whl", "w") as wheel:
            for member, text in contents.items():
                wheel.writestr(member, text)
        return path

    def install(self, folder, name, version, *requires, **options):
        """Unpack a new wheel into `folder`, and leave it out of the index."""
        with zipfile.ZipFile(path := self.add(name, version, *requires, **options)) as wheel:
            wheel.extractall(folder)
        path.unlink()
