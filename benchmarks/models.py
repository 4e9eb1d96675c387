"""Warm models, tuned batch sizes and reports. Run it as:

uv run --with sentence-transformers --with 'ray[data]' --with daft python benchmarks/models.py
"""

import functools
import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path
from statistics import median

import numpy as np
import sealed
from common import TOKEN, main, report, tcp_cluster, timed

import grainflow as gf
from cuda_clusters import standin_cluster
from standin_device import Card, kernels

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FOLDER_VARIABLE = "MINILM_FOLDER"
LINES = 20_000
PEER_BATCHES = 64, 256, 1024
MIB, GIB = 1 << 20, 1 << 30

SCRIPT = f"""
import os, time
import grainflow as gf

@gf.keep
def model(name):
    from sentence_transformers import SentenceTransformer
    return SentenceTransformer(name, device="cpu")

name = os.environ[{FOLDER_VARIABLE!r}]
with gf.Client() as client:
    began_s = time.perf_counter()
    next(client.imap(lambda texts: model(name).encode(texts), ["a line of text"] * 100, vectorize="auto"))
    print(time.perf_counter() - began_s)
"""


def second_run():
    with tcp_cluster(1) as (client, _):
        environment = os.environ | {"GRAINFLOW_ADDRESS": client.address, "GRAINFLOW_TOKEN": TOKEN}
        command = [sys.executable, "-c", SCRIPT]
        first_s, *later = (float(subprocess.check_output(command, env=environment).split()[-1]) for _ in range(4))
    figure = (
        f"{later[0] / first_s:.3f}: {later[0]:.3f} s against {first_s:.1f} s; then {later[1]:.3f}, {later[2]:.3f} s"
    )
    report("a script's second run, from its call to a first result", figure, "under 0.1", later[0] < first_s / 10)


# Two workers, one throttled to a third


def text_lines(count):
    """Of 4 to 16 words, drawn from the manual."""
    words = [word for word in (Path(__file__).parents[1] / "docs/guide.md").read_text().split() if word.isalpha()]
    draw = random.Random(0)
    return [" ".join(draw.choices(words, k=draw.randint(4, 16))) for _ in range(count)]


class Embedder:
    """The same in every system. Of two that are made with one folder, the second sleeps twice as long as it works."""

    def __init__(self, folder):
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(1)
        self._model = SentenceTransformer(os.environ[FOLDER_VARIABLE], device="cpu")
        self._model.encode(["warm"] * 32)
        try:
            os.mkdir(Path(folder, "fast"))
            self._is_throttled = False
        except FileExistsError:
            self._is_throttled = True
        self._log = Path(folder, f"{uuid.uuid4()}.log")
        self._log.touch()
        while len(list(Path(folder).glob("*.log"))) < 2:  # no system is timed while a model loads
            time.sleep(0.005)

    def embed(self, texts):
        began_s = time.monotonic()
        vectors = self._model.encode(list(texts))
        if self._is_throttled:
            time.sleep(2 * (time.monotonic() - began_s))
        with self._log.open("a") as log:
            print(began_s, time.monotonic(), len(texts), file=log)
        return vectors


def with_grainflow(folder, lines, size):
    embedder = gf.keep(Embedder)
    with tcp_cluster(2) as (client, _):
        return client.map(
            lambda texts: gf.device().state.embed(texts), lines, vectorize=size, setup=lambda _: embedder(folder)
        )


def with_ray(folder, lines, size):
    sealed.require()
    import ray

    class Embed(Embedder):
        def __call__(self, batch):
            return {"vector": self.embed(batch["text"])}

    ray.init(num_cpus=2, include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    try:
        ray.data.DataContext.get_current().enable_progress_bars = False
        data = ray.data.from_items([{"text": line} for line in lines], override_num_blocks=-(-len(lines) // size))
        pool = ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=2)
        data = data.map_batches(Embed, batch_size=size, compute=pool, num_cpus=0.5, fn_constructor_args=[folder])
        return [vector for batch in data.iter_batches(batch_size=None) for vector in batch["vector"]]
    finally:
        ray.shutdown()


def with_daft(folder, lines, size):
    sealed.require()
    import daft

    @daft.cls(max_concurrency=2, use_process=True)
    class Embed:
        def __init__(self):
            self.embedder = Embedder(folder)

        @daft.method.batch(return_dtype=daft.DataType.fixed_size_list(daft.DataType.float32(), 384), batch_size=size)
        def embed(self, texts):
            return self.embedder.embed(texts.to_pylist())

    frame = daft.from_pydict({"text": lines}).into_batches(size)
    return frame.select(Embed().embed(frame["text"]).alias("vector")).to_pydict()["vector"]


def embed_with(system, lines, size):
    """Seconds from the first call's start to the last one's end, and those over the ideal for the speeds measured."""
    with tempfile.TemporaryDirectory() as folder:
        vectors = system(folder, lines, size)
        calls = [np.loadtxt(log, ndmin=2) for log in Path(folder).glob("*.log") if log.stat().st_size]
    assert np.shape(vectors) == (len(lines), 384)
    seconds = max(each[:, 1].max() for each in calls) - min(each[:, 0].min() for each in calls)
    speed = sum(each[:, 2].sum() / (each[:, 1] - each[:, 0]).sum() for each in calls)
    return seconds, seconds / (len(lines) / speed)


def embedding():
    lines = text_lines(LINES)
    ours_s, ratio = embed_with(with_grainflow, lines, "auto")
    case = f"embedding {LINES:,} lines on two workers, one throttled to a third"
    report(case, f"{ratio:.3f} of the ideal, {ours_s:.1f} s", 1.05, ratio <= 1.05)
    for name, system in ("Ray Data", with_ray), ("Daft", with_daft):
        runs = {size: embed_with(system, lines, size) for size in PEER_BATCHES}
        figure = "; ".join(f"{ratio:.3f}, {seconds:.1f} s at {size}" for size, (seconds, ratio) in runs.items())
        report(f"the same with {name}, by batch size", figure, "slower", ours_s < min(runs.values())[0])


# Stand-in cards


def forward(items):
    """Stands for resnet18 on photos: each takes 8 MiB of activations and 0.1 ms, and a call 20 ms more."""
    xp = gf.device().xp
    activations = xp.empty(len(items) * 8 * MIB, "uint8")
    kernels.fill(xp.empty(1, "float32"), 0, 0.02 + 1e-4 * len(items))
    gf.device().synchronize()
    return [activations.size] * len(items)


def cards():
    for gibibytes in 1, 8:
        most, count = gibibytes * GIB // (8 * MIB) - 1, 40_000 * min(gibibytes, 2)
        with (
            tempfile.TemporaryDirectory() as folder,
            standin_cluster(Path(folder), cards=[Card(memory=gibibytes * GIB)]) as cluster,
            gf.Client(cluster) as client,
        ):
            client.map(lambda _: forward([0]), [0])
            rates = {
                size: 30 * size / timed(fixed(client, size, 30 * size)) for size in (most // 2, most * 9 // 10, most)
            }
            round = client.job(forward, range(count), vectorize="auto").run()
        part, (size,) = count / round.seconds / max(rates.values()), round.batch_sizes.values()
        figure = f"{part:.2f}, search included; it chose {size}, and the best is {max(rates, key=rates.get)}"
        report(
            f"`auto` on a stand-in card of {gibibytes} GiB, over the best fixed size's rate", figure, 0.9, part >= 0.9
        )


def fixed(client, size, count):
    return functools.partial(client.map, forward, range(count), vectorize=size)


def report_cost():
    def flood(_):
        return timed(lambda: [gf.report(epoch=epoch, loss=0.5) for epoch in range(100_000)]) / 100_000

    def now_and_then(_):
        costs = []
        for epoch in range(300):
            sum(range(200_000))
            costs.append(timed(lambda epoch=epoch: gf.report(epoch=epoch, loss=0.5, sent_s=time.monotonic())))
        return median(costs)

    delays = []
    with tcp_cluster(1) as (client, _):
        (flood_s,) = client.map(flood, [0], on_report=lambda _: None)
        (rare_s,) = client.map(
            now_and_then, [0], on_report=lambda r: delays.append(time.monotonic() - r.values["sent_s"])
        )
    figure = f"{flood_s * 1e6:.1f} µs in a flood, and {rare_s * 1e6:.1f} µs between steps of work"
    report("a report's cost to its grain", figure, "20 µs", max(flood_s, rare_s) < 20e-6)
    report("from a report to `on_report`, worst of 300", f"{max(delays):.3f} s", "0.2 s", max(delays) < 0.2)


if __name__ == "__main__":
    if FOLDER_VARIABLE not in os.environ:  # nothing can be downloaded inside the seal
        from huggingface_hub import snapshot_download

        os.environ[FOLDER_VARIABLE] = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    sealed.enter()
    main(__doc__, second_run, embedding, cards, report_cost)
