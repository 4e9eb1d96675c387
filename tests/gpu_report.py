"""Run the `gpu` tests, the examples and the GPU benchmark on this machine's GPUs, and write a report.

It runs from a checkout. grainflow need not be installed, and nothing is downloaded.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
import wave
import zipfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [ROOT / name for name in ("client", "broker", "gpuworker", "protocol")]
LIMIT_S = 465  # for all the steps together
TEST_LIMIT_S = 90
KEPT_LINES = 300


class Outcome(NamedTuple):
    step: str
    verdict: str
    seconds: float
    output: str


def steps():
    """Python's arguments for each step. The steps run in this order, in one empty folder."""
    # By file, so that the other tests' libraries need not be installed.
    tests = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    examples = {
        "pi": [],
        "nas_ep": ["W"],
        "mandelbrot": [],
        "image_filter": [ROOT / "docs" / "images" / "dashboard.png", "blurred.png"],
        "kmeans": [],
        "option_pricing": [],
        "heat": [],
        "embed_text": [ROOT / "README.md"],
        "transcribe": ["."],
        "sweep": ["--trials", "8"],
        "ddp": ["--ranks", "1"],
    }
    return {
        "demo": ["-m", "grainflow", "demo"],
        **{name: [ROOT / "examples" / f"{name}.py", *arguments] for name, arguments in examples.items()},
        "speed": [ROOT / "benchmarks" / "gpu.py", "--check"],
        "tests": ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", f"--timeout={TEST_LIMIT_S}", *tests],
    }


def has_gpu_runtime():
    return any(importlib.metadata.distributions(name="onnxruntime-gpu"))


def run(step, arguments, folder, log, limit_s):
    """Run one step, with its output going straight to the end of `log`."""
    if step == "embed_text" and not has_gpu_runtime():
        return Outcome(step, "skipped", 0, "It needs onnxruntime-gpu, tokenizers and huggingface-hub.")
    if (package := {"sweep": "optuna", "ddp": "torch"}.get(step)) and not importlib.util.find_spec(package):
        return Outcome(step, "skipped", 0, f"It needs {package}.")
    if step == "transcribe":
        if not all(map(importlib.util.find_spec, ["av", "torch", "transformers"])):
            return Outcome(step, "skipped", 0, "It needs av, torch and transformers.")
        with wave.open(os.path.join(folder, "silence.wav"), "wb") as recording:
            recording.setparams((1, 2, 16_000, 0, "NONE", ""))
            recording.writeframes(bytes(32_000))
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GRAINFLOW_")}
    environment |= {"GRAINFLOW_DEVICE": "cuda", "PYTHONUNBUFFERED": "1"}
    print(f"\n== {step}", file=log, flush=True)
    began_s, offset = time.monotonic(), log.tell()
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    ) as process:
        try:
            verdict = f"failed with status {status}" if (status := process.wait(limit_s)) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    log.seek(offset)
    return Outcome(step, verdict, time.monotonic() - began_s, "".join(log.readlines()[-KEPT_LINES:]))


def use_checkout(wheels, site):
    """Make the checkout and the unpacked wheels importable, here and in the steps."""
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    paths = [str(path) for path in (*SOURCES, site)]
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")]))
    needed = {"zmq": "pyzmq", "msgspec": "msgspec", "tblib": "tblib", "psutil": "psutil"}
    if missing := [package for module, package in needed.items() if importlib.util.find_spec(module) is None]:
        sys.exit(f"The report needs {', '.join(missing)}: install them, or give their wheels with --wheels")


def describe_machine():
    from grainflow_gpuworker.host import discovery, nvml
    from grainflow_protocol.errors import DeviceError
    from standin_device.cards import FOLDER_VARIABLE

    try:
        slots = discovery.find_slots("cuda")
    except DeviceError as error:
        sys.exit(f"The report needs a working GPU: {str(error).removesuffix(', ' + nvml.OR_USE_THE_CPU)}")
    packages = {f"{each.name} {each.version}" for each in importlib.metadata.distributions()}
    wanted = ("cupy", "numpy ", "nvidia-cuda-nvrtc", "torch ", "numba")
    return [
        *["**This ran on the stand-in device, and says nothing about a GPU.**"] * (FOLDER_VARIABLE in os.environ),
        f"Date: {datetime.datetime.now(datetime.UTC):%Y-%m-%d %H:%M} UTC",
        *(f"GPU: {slot.model}, {slot.memory / 2**30:.1f} GiB" for slot in slots),
        f"The driver's CUDA version: {'.'.join(map(str, nvml.driver_cuda_version() or ['unknown']))}",
        f"Python {platform.python_version()} on {platform.platform()}",
        ", ".join(sorted(package for package in packages if package.startswith(wanted))),
    ]


def render(facts, outcomes):
    lines = ["# GPU report", "", *(f"- {fact}" for fact in facts), "", "| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {each.step} | {each.verdict} | {each.seconds:.1f} |" for each in outcomes]
    for each in outcomes:
        lines += ["", f"## {each.step}", "", "````", each.output.rstrip(), "````"]
    return "\n".join(lines) + "\n"


def parse_arguments(known):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"some of: {', '.join(known)} (default: all)")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "gpu-report.md", help="a .log grows beside it (default: %(default)s)"
    )
    parser.add_argument("--wheels", type=Path, nargs="+", default=[], help="of the libraries that this Python lacks")
    parser.add_argument("--limit", type=float, default=LIMIT_S, help="seconds for all steps (default: %(default)s)")
    options = parser.parse_args()
    if unknown := [step for step in options.steps if step not in known]:
        parser.error(f"there is no step {unknown[0]}: choose from {', '.join(known)}")
    if unreadable := [wheel for wheel in options.wheels if not zipfile.is_zipfile(wheel)]:
        parser.error(f"{unreadable[0]} is not a wheel")
    return options


def main():
    options = parse_arguments(known := steps())
    ends_s, outcomes = time.monotonic() + options.limit, []
    with tempfile.TemporaryDirectory() as site, tempfile.TemporaryDirectory() as folder:
        use_checkout(options.wheels, site)
        facts = describe_machine()
        with options.out.with_suffix(".log").open("w+", errors="replace") as log:
            for step in options.steps or known:
                print(step, end=": ", flush=True)
                outcomes.append(run(step, known[step], folder, log, max(ends_s - time.monotonic(), 0)))
                print(outcomes[-1].verdict, flush=True)
                options.out.write_text(render(facts, outcomes))  # each time, so that an interrupted run leaves one
    print(f"Wrote {options.out}")
    sys.exit(any(each.verdict not in ("passed", "skipped") for each in outcomes))


if __name__ == "__main__":
    main()
