"""Which CUDA each part of this Python environment is built for, and where the parts clash."""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path
from typing import NamedTuple

# CuPy loads these before their `-cu12` twins, whichever CUDA it was built for.
CUDA_13_LIBRARIES = (
    "nvidia-cublas",
    "nvidia-cuda-nvrtc",
    "nvidia-cuda-runtime",
    "nvidia-cufft",
    "nvidia-curand",
    "nvidia-cusolver",
    "nvidia-cusparse",
    "nvidia-nvjitlink",
)
# PyTorch loads these first, whichever CUDA it was built for, and CuPy then takes them for its own.
CUDA_12_LIBRARIES = tuple(f"{name}-cu12" for name in CUDA_13_LIBRARIES)


class Installation(NamedTuple):
    """Each `_cuda` field is a major version of CUDA, or None if that part is missing or does not tell."""

    wheels: dict[str, str]  # versions, by normalised name
    cupy_cuda: int | None = None
    nvrtc_cuda: int | None = None
    headers_cuda: int | None = None
    torch_cuda: int | None = None

    @property
    def cupy_wheels(self) -> list[str]:
        """The wheels that provide the `cupy` package."""
        return sorted(filter(_is_cupy, self.wheels))

    def clashes(self) -> str:
        """What does not belong together, in words, or "" if all does. Kernels may run in spite of a clash."""
        if len(self.cupy_wheels) > 1:
            return f"{' and '.join(self.cupy_wheels)} overwrite each other"
        if self.cupy_cuda == self.torch_cuda == 13 and self.wheels.keys() & CUDA_12_LIBRARIES:
            return "CuPy and PyTorch are for CUDA 13, but PyTorch will load the CUDA 12 libraries that are here too"
        parts = {"NVRTC is": self.nvrtc_cuda, "the headers are": self.headers_cuda, "PyTorch is": self.torch_cuda}
        odd = [f"{part} for CUDA {cuda}" for part, cuda in parts.items() if cuda not in (None, self.cupy_cuda)]
        return f"CuPy is for CUDA {self.cupy_cuda}, but {' and '.join(odd)}" if odd and self.cupy_cuda else ""


def find_installation() -> Installation:
    """Imports neither CuPy nor PyTorch, so only a process that has CuPy learns of NVRTC and the headers."""
    wheels = _wheels()
    named = next((int(match[1]) for name in wheels if (match := re.fullmatch(r"cupy-cuda(\d+)x", name))), None)
    found = Installation(wheels, cupy_cuda=named, torch_cuda=_torch_cuda() if "torch" in wheels else None)
    # A damaged install may raise anything, and then the other parts are still worth telling.
    if (cupy := sys.modules.get("cupy")) is not None:
        with contextlib.suppress(Exception):
            found = found._replace(cupy_cuda=cupy.cuda.runtime.runtimeGetVersion() // 1000)
        with contextlib.suppress(Exception):
            found = found._replace(nvrtc_cuda=cupy.cuda.nvrtc.getVersion()[0])
        with contextlib.suppress(Exception):
            found = found._replace(headers_cuda=_headers_cuda())
    return found


def _is_cupy(wheel: str) -> bool:
    return wheel == "cupy" or wheel.startswith(("cupy-cuda", "cupy-rocm"))


def _wheels() -> dict[str, str]:
    """Only the folders' names are read, since parsing all the metadata would slow each worker's start."""
    wheels: dict[str, str] = {}
    for folder in sys.path:
        has_cupy = any(map(_is_cupy, wheels))  # a CuPy later on the path is only hidden, which does no harm
        for record in Path(folder).glob("*.dist-info"):
            name, _, version = record.stem.rpartition("-")
            name = re.sub(r"[-_.]+", "-", name).lower()
            if not (has_cupy and _is_cupy(name)):
                wheels.setdefault(name, version)
    return wheels


def _torch_cuda() -> int | None:
    files = (Path(folder, "torch", "version.py") for folder in sys.path)
    file = next((file for file in files if file.is_file()), None)
    return None if file is None else _number_in(file, r"""^cuda\b.*= ['"](\d+)\.""")


def _headers_cuda() -> int | None:
    from cuda.pathfinder import find_nvidia_header_directory  # CuPy finds them this way too

    folder = find_nvidia_header_directory("cudart")
    return None if folder is None else _number_in(Path(folder, "cuda_runtime_api.h"), r"CUDART_VERSION +(\d+)\d{3}$")


def _number_in(file: Path, pattern: str) -> int | None:
    with contextlib.suppress(OSError):
        if match := re.search(pattern, file.read_text(errors="replace"), re.MULTILINE):
            return int(match[1])
    return None
