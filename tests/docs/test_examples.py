"""The examples, run as a user runs them: on the CPU, on the stand-in device and on a real GPU.

A test for a GPU that has no `standin` case meets the stand-in under `python -m standin_device`.
"""

import math
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageFilter

import standin_device
from cuda_clusters import gpu_cluster, standin_cluster
from manual import blocks

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
KERNELS = {
    name: source
    for example in EXAMPLES
    for source, name in re.findall(r'r"""([^"]*"C" __global__ void (\w+).*?)"""', example.read_text(), re.DOTALL)
}
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
SLOW_STANDIN = pytest.param("standin", marks=pytest.mark.slow)
everywhere = pytest.mark.parametrize("place", ["cpu", "standin", GPU])


@pytest.fixture(scope="module")
def standin_address(tmp_path_factory):
    with standin_cluster(tmp_path_factory.mktemp("standin")) as cluster:
        yield cluster.address


@pytest.fixture(scope="module")
def gpu_address():
    with gpu_cluster() as cluster:
        yield cluster.address


@pytest.fixture(scope="module")
def cpu_address(client):
    return client.address


@pytest.fixture
def place():
    return "cpu"


@pytest.fixture
def run(place, request, tmp_path, monkeypatch, capsys):
    """Runs an example as a script on the place's shared cluster, and gives what it printed."""
    monkeypatch.setenv("GRAINFLOW_ADDRESS", request.getfixturevalue(f"{place}_address"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # an example changes it
    monkeypatch.chdir(tmp_path)

    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(path_of(name)), run_name="__main__")
        return capsys.readouterr().out

    return run_example


@pytest.fixture
def python(place, request):
    """Runs Python in a process of its own, as a client of the place's shared cluster, and gives what it printed."""
    environment = os.environ | {"GRAINFLOW_ADDRESS": request.getfixturevalue(f"{place}_address")}

    def run_python(*arguments):
        process = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_python


@pytest.fixture
def refusal(run, capsys):
    """Gives what an example says as it exits with an error."""

    def refused(*command):
        with pytest.raises(SystemExit) as stop:
            run(*command)
        assert stop.value.code
        return f"{capsys.readouterr().err}{stop.value.code}"

    return refused


def path_of(name):
    return next(example for example in EXAMPLES if example.stem == name)


def numbers(text):
    return [float(number) for number in re.findall(r"-?\d[\d.]*(?:e[-+]\d+)?", text.replace(",", ""))]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_explains_itself(run, capsys, example):
    with pytest.raises(SystemExit, match="0"):
        run(example.stem, "--help")
    summary = example.read_text().split('"""')[1]
    assert summary in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_every_kernel_compiles(architecture):
    pytest.importorskip("cupy")
    assert len(KERNELS) == sum(example.read_text().count("__global__") for example in EXAMPLES) > 0
    for name, source in KERNELS.items():
        cubin = standin_device.nvrtc.compile_cubin(source, architecture)
        assert cubin.startswith(b"\x7fELF") and name.encode() in cubin


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("pi --grains 0", "at least 1"),
        ("nas_ep Z", "invalid choice"),
        ("mandelbrot --width 0", "above 0"),
        ("kmeans --clusters 0", "at least 1"),
        ("kmeans missing.csv", "cannot read missing.csv"),
        ("image_filter missing.png", "cannot read missing.png"),
        ("image_filter any.png --tile 0", "at least 1"),
    ],
)
def test_bad_arguments_are_explained(refusal, command, reason):
    assert reason in refusal(*command.split())


# Pi


def is_pi(estimate, darts):
    """Within four standard errors."""
    return abs(estimate - math.pi) < 4 * math.sqrt(math.pi * (4 - math.pi) / darts)


@pytest.mark.parametrize(("place", "grains"), [("cpu", 20), ("standin", 3), pytest.param("gpu", 20, marks=GPU.marks)])
def test_pi_is_within_its_statistical_error(run, grains):
    estimate, darts, _ = numbers(run("pi", "--grains", grains))
    assert darts == grains * 1e6 and is_pi(estimate, darts)


@pytest.mark.parametrize("place", [SLOW_STANDIN, GPU])
def test_the_readmes_sample_prints_pi(python):
    sample = next(block.text for block in blocks(ROOT / "README.md") if "# prints 3.14" in block.text)
    assert is_pi(float(python("-c", sample)), darts=1e8)


@pytest.mark.timeout(300)  # the stand-in takes most of a minute of one core
@pytest.mark.parametrize("place", [SLOW_STANDIN, GPU])
def test_the_demo_prints_pi(python):
    output = python("-m", "grainflow", "demo")
    (darts,), (estimate,) = (numbers(re.search(pattern, output)[0]) for pattern in (r"\S+ darts", r"pi is about \S+"))
    assert darts >= 1e8 and is_pi(estimate, darts)


def test_a_script_with_a_cluster_of_its_own_gives_the_same_answer(run):
    shared = run("pi", "--grains", 5)
    environment = {name: value for name, value in os.environ.items() if name != "GRAINFLOW_ADDRESS"}
    command = [sys.executable, path_of("pi"), "--grains", "5"]
    script = subprocess.run(command, env=environment | {"GRAINFLOW_DEVICE": "cpu"}, capture_output=True, text=True)
    assert (script.returncode, script.stdout, script.stderr) == (0, shared, "")


# NAS EP


@everywhere
def test_ep_class_s_gives_the_published_values(run):
    counts, sums, _ = run("nas_ep").splitlines()
    assert numbers(counts)[:2] == [13_176_389, 2**24]
    assert numbers(sums) == pytest.approx([-3.247834652034740e3, -6.958407078382297e3], rel=1e-8)


@pytest.mark.parametrize("place", ["cpu", GPU])
def test_ep_class_w_gives_the_published_values(run):
    _, sums, _ = run("nas_ep", "W").splitlines()
    assert numbers(sums) == pytest.approx([-2.863319731645753e3, -6.320053679109499e3], rel=1e-8)


# The image filter


def noise(mode, size=(53, 37)):
    rng = np.random.default_rng(0)
    if mode == "F":
        return Image.fromarray(rng.integers(-999, 999, size[::-1]).astype("float32") / 8)
    image = Image.frombytes(mode, size, rng.bytes(4 * size[0] * size[1]))
    if mode == "P":
        image.putpalette(rng.bytes(768))
    return image


def pixels_of(path):
    with Image.open(path) as image:
        return image.mode, np.asarray(image)


def blurred_in_one_piece(image, radius):
    pixels = np.asarray(image)
    padded = np.pad(pixels, [(radius, radius)] * 2 + [(0, 0)] * (pixels.ndim - 2), mode="edge")
    mean = sliding_window_view(padded, (2 * radius + 1,) * 2, (0, 1)).mean((-2, -1), dtype="float64")
    return (mean if image.mode == "F" else mean.round()).astype(pixels.dtype)


@everywhere
def test_tiles_give_the_one_process_result_and_agree_with_pillows_blur(run):
    image = noise("RGB")
    image.save("photo.png")
    run("image_filter", "photo.png", "--tile", 16, "--radius", 3)
    _, blurred = pixels_of("photo-blurred.png")
    assert_array_equal(blurred, blurred_in_one_piece(image, 3))
    assert_allclose(blurred, np.asarray(image.filter(ImageFilter.BoxBlur(3)), float), atol=1)  # it rounds twice


@pytest.mark.parametrize("place", ["cpu", GPU])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA", "CMYK", "LAB", "I", "I;16", "I;16B", "F"])
def test_every_common_mode_is_blurred(run, mode):
    noise(mode).save("in.tiff")
    run("image_filter", "in.tiff", "out.tiff", "--tile", 20, "--radius", 2)
    expected = (
        noise(mode).convert(wanted) if (wanted := {"1": "L", "P": "RGB", "LAB": "RGB"}.get(mode)) else noise(mode)
    )
    assert pixels_of("out.tiff")[0] == expected.mode
    assert_array_equal(pixels_of("out.tiff")[1], blurred_in_one_piece(expected, 2))


@pytest.mark.parametrize(
    ("size", "tile", "radius"), [((1, 1), 512, 4), ((40, 1), 7, 9), ((5, 6), 1, 0), ((8, 8), 4, 1)]
)
def test_any_size_is_blurred(run, size, tile, radius):
    noise("L", size).save("in.png")
    run("image_filter", "in.png", "out.png", "--tile", tile, "--radius", radius)
    assert_array_equal(pixels_of("out.png")[1], blurred_in_one_piece(noise("L", size), radius))


def test_orientation_and_transparency_are_kept(run):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise("P").save("in.png", exif=exif, transparency=3)
    run("image_filter", "in.png", "out.png", "--radius", 0)
    with Image.open("in.png") as source:
        assert_array_equal(pixels_of("out.png")[1], np.rot90(source.convert("RGBA"), -1))


def test_files_that_cannot_be_used_are_explained_and_left_alone(refusal):
    noise("RGBA").save("good.png")
    Path("cut.png").write_bytes(Path("good.png").read_bytes()[:200])
    Path("text.jpg").write_text("not an image")
    assert "cannot read cut.png: image file is truncated" in refusal("image_filter", "cut.png")
    assert "cannot read text.jpg: cannot identify" in refusal("image_filter", "text.jpg")
    assert "RGBA as JPEG" in refusal("image_filter", "good.png", "text.jpg")
    assert "such as .png" in refusal("image_filter", "good.png", "out.txt")
    assert "no folder" in refusal("image_filter", "good.png", "missing/out.png")
    assert Path("text.jpg").read_text() == "not an image"


# Mandelbrot


def escape_time(c, limit):
    z = 0
    for step in range(1, limit + 1):
        z = z * z + c
        if abs(z) > 2:
            return step
    return 0


@everywhere
def test_the_first_frame_has_the_area_of_the_mandelbrot_set(run):
    run("mandelbrot", "--frames", 1, "--width", 250, "--height", 170, "--steps", 1000)
    inside = ~pixels_of("frames/frame-0000.png")[1].any(axis=2)
    assert inside.sum() * (4 / 250) ** 2 == pytest.approx(1.5066, rel=0.015)


@everywhere
def test_each_frame_of_the_zoom_equals_a_plain_loop(run):
    run("mandelbrot", "--frames", 3, "--width", 30, "--height", 41, "--zoom", 10, "--steps", 60, "--out", "a/b")
    example = runpy.run_path(str(path_of("mandelbrot")))
    frames = sorted(Path("a/b").iterdir())
    assert len(frames) == 3
    for number, frame in enumerate(frames):
        points = example["CENTRE"] + 4 / 30 / 10**number * (np.arange(-15, 15) + 1j * np.arange(20, -21, -1)[:, None])
        times = np.array([[escape_time(c, 60) for c in row] for row in points.tolist()])
        assert_array_equal(pixels_of(frame)[1], example["paint"](times))


# k-means


def clusters_in(output):
    return np.array(sorted(numbers(line) for line in output.splitlines() if "points around" in line))


@pytest.mark.parametrize("place", ["cpu", SLOW_STANDIN, GPU])
def test_kmeans_finds_planted_clusters(run):
    rng = np.random.default_rng(1)
    planted = [(30_000, (0, 0)), (60_000, (90, 10)), (90_000, (-20, 70))]
    blobs = [rng.normal(centre, size=(count, 2)) for count, centre in planted]
    np.save("points.npy", rng.permutation(np.vstack(blobs)))
    output = run("kmeans", "points.npy", "--clusters", 3)
    assert_allclose(clusters_in(output), [[len(blob), *blob.mean(0)] for blob in blobs], rtol=1e-7)
    inertia = float(re.findall(r"inertia (\S+)", output)[-1])
    assert inertia == pytest.approx(sum(len(blob) * blob.var(0).sum() for blob in blobs))


def test_kmeans_reaches_the_known_optimum_of_a_uniform_line(run):
    np.savetxt("line.csv", np.linspace(0, 1, 4000))
    output = run("kmeans", "line.csv", "--clusters", 4, "--rounds", 200)
    assert_allclose(np.sort(clusters_in(output)[:, 1]), [1 / 8, 3 / 8, 5 / 8, 7 / 8], atol=0.002)


def test_kmeans_copes_with_equal_points_and_explains_bad_ones(run, refusal):
    Path("equal.csv").write_text("1,2\n1,2\n1,2\n")
    assert clusters_in(run("kmeans", "equal.csv", "--clusters", 2)).tolist() == [[0, 1, 2], [3, 1, 2]]
    assert "3 points cannot make 8 clusters" in refusal("kmeans", "equal.csv")
    Path("gap.csv").write_text("1,2\nnan,3\n")
    assert "finite numbers" in refusal("kmeans", "gap.csv")
