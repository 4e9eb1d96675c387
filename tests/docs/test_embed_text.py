"""The embedding example, with the real model. It needs `uv sync --group embedding`, and downloads 90 MB."""

import importlib.util

import numpy as np
import pytest
from numpy.testing import assert_allclose
from test_examples import cpu_address, gpu_address, place, refusal, run, standin_address  # noqa: F401

import grainflow as gf
from gpu_report import has_gpu_runtime

# ruff: noqa: F811
needs_model = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime"), reason="needs the group `embedding`")
# With their similarities, from the quick start of Sentence Transformers.
SENTENCES = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
SIMILARITIES = [[1, 0.6660, 0.1046], [0.6660, 1, 0.1411], [0.1046, 0.1411, 1]]


@pytest.mark.slow
@needs_model
@pytest.mark.parametrize("place", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_each_line_gets_the_models_vector_whatever_its_batch(run, place, tmp_path):
    if place == "gpu" and not has_gpu_runtime():
        pytest.skip("needs onnxruntime-gpu")
    lines = [*SENTENCES, "", "naïve \u2028 日本語", "word " * 1000, *(f"{'very ' * n}long" for n in range(40, 0, -1))]
    (tmp_path / "lines.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    assert "46 vectors of 384 numbers" in run("embed_text", "lines.txt", "--batch", 8)
    run("embed_text", "lines.txt", "--batch", 1, "--output", "alone.npy")
    vectors = np.load("embeddings.npy")
    assert vectors.dtype == "float32"
    assert_allclose(vectors[:3] @ vectors[:3].T, SIMILARITIES, atol=1e-3)
    assert_allclose(vectors, np.load("alone.npy"), atol=1e-3, equal_nan=False)


@pytest.mark.slow
@needs_model
@pytest.mark.parametrize("place", ["standin"])
def test_a_gpu_worker_does_not_fall_back_to_its_cpu(run, tmp_path):
    (tmp_path / "lines.txt").write_text("a line")
    with pytest.raises(gf.DeviceError, match=r"onnxruntime-gpu|could not use the GPU"):
        run("embed_text", "lines.txt")


def test_bad_input_is_explained(refusal, tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "binary").write_bytes(b"\xff\xfe")
    assert "no lines" in refusal("embed_text", "empty.txt")
    assert "cannot read binary" in refusal("embed_text", "binary")
    assert "cannot read missing" in refusal("embed_text", "missing")
    assert "at least 1" in refusal("embed_text", "empty.txt", "--batch", 0)
    assert "folder that exists" in refusal("embed_text", "empty.txt", "--output", "no/such.npy")
