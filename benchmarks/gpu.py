"""What grainflow costs and gains on one GPU, beside a bare CuPy loop. tests/gpu_report.py runs this.

The bare loops run inside one grain, so that both sides have the same process and device. Runs alternate.
"""

import functools
import time
from statistics import median

import numpy as np
from common import main, report, timed

import grainflow as gf

GRAIN_S, GRAINS, PAIRS = 0.001, 1000, 5
LAUNCHES = 4  # in a grain
ELEMENTS = 4 << 20  # 16 MiB, and enough threads to fill any card
STAGED_GRAINS = 200
KERNEL = r"""
extern "C" __global__ void relax(float* values, int steps) {
    const int at = blockIdx.x * blockDim.x + threadIdx.x;
    float value = values[at];
    for (int step = 0; step < steps; step++) value = 0.5f * value + 0.5f;
    values[at] = value;
}
"""


@functools.cache
def kernel():
    return gf.device().xp.RawKernel(KERNEL, "relax")


@functools.cache
def host_ones():
    return np.ones(ELEMENTS, np.float32)


def relax(values, steps):
    """Keep the whole GPU busy for a time in proportion to `steps`. Ones stay ones."""
    for _ in range(LAUNCHES):
        kernel()((ELEMENTS // 256,), (256,), (values, np.int32(steps)))
    return values


def relax_ones(steps):
    return relax(gf.device().xp.ones(ELEMENTS, np.float32), steps)


def waits(steps):
    return float(relax_ones(steps)[0])


def leaves_on_device(steps):
    return relax_ones(steps)[:256].copy()


def on_worker(client, function, *arguments):
    return client.map(lambda _: function(*arguments), [None])[0]


def seconds_each(action, count):
    """For a loop that waits for the GPU only at its end."""
    action()
    gf.device().synchronize()
    began_s = time.perf_counter()
    for _ in range(count):
        action()
    gf.device().synchronize()
    return (time.perf_counter() - began_s) / count


def steps_in(seconds):
    steps = 1
    while (took_s := seconds_each(functools.partial(relax_ones, steps), 5)) < seconds / 2:
        steps *= 2
    for _ in range(2):
        steps = max(1, round(steps * seconds / took_s))
        took_s = seconds_each(functools.partial(relax_ones, steps), 20)
    return steps


def bare_map(grain, items):
    """Device results are fetched together at the end, so the GPU never waits for them."""
    results = [grain(item) for item in items]
    return results if grain is waits else gf.device().xp.stack(results).get()


def bare_sum(grain, items):
    return sum(map(grain, items)).get()


def overhead():
    with gf.LocalCluster(1, device="cuda") as cluster, gf.Client(cluster) as client:
        items = [on_worker(client, steps_in, GRAIN_S)] * GRAINS
        map_reduce = functools.partial(client.map_reduce, reduce=gf.add)
        cases = {
            "`map`, returning a number": (client.map, bare_map, waits, 1),
            "`map`, returning a device array": (client.map, bare_map, leaves_on_device, 1),
            "`map_reduce` of device arrays": (map_reduce, bare_sum, leaves_on_device, GRAINS),
        }
        for name, (ours, bare, grain, expected) in cases.items():
            assert np.all(np.equal(ours(grain, items), expected))
            assert np.all(np.equal(on_worker(client, bare, grain, items), expected))
            pairs = [(timed(ours, grain, items), on_worker(client, timed, bare, grain, items)) for _ in range(PAIRS)]
            ratio, grain_ms = median(a / b for a, b in pairs), 1000 * median(b for _, b in pairs) / GRAINS
            case = f"{name}, grains of {grain_ms:.2f} ms: time over a bare CuPy loop"
            report(case, f"{ratio - 1:+.1%}", "under 3%", ratio < 1.03)


class CopyComputeCopy(gf.Grain):
    def input(self, steps):
        self.steps, self.values = steps, self.device.upload(host_ones())

    def compute(self):
        relax(self.values, self.steps)

    def output(self):
        self.host = self.device.download(self.values)

    def result(self):
        last = float(self.host[-1])
        del self.values, self.host
        return last


def stage_seconds(steps):
    """Each stage, repeated alone."""
    grain = CopyComputeCopy()
    stages = functools.partial(grain.input, steps), grain.compute, grain.output
    return [seconds_each(stage, 50) for stage in stages]


def overlap():
    """A grain copies 16 MiB in, runs kernels, and copies it out."""
    with gf.LocalCluster(1, device="cuda") as cluster, gf.Client(cluster) as client:
        copy_s = max(on_worker(client, stage_seconds, 0))
        with client.job(CopyComputeCopy, range(STAGED_GRAINS)) as job:
            for kernels_over_copy in (1, 3):
                steps = on_worker(client, steps_in, kernels_over_copy * copy_s)
                assert job.run(steps).results == [1] * STAGED_GRAINS
                pairs = [(timed(job.run, steps), on_worker(client, stage_seconds, steps)) for _ in range(PAIRS)]
                ratio = median(took_s / STAGED_GRAINS / max(stages) for took_s, stages in pairs)
                stages_ms = ", ".join(f"{1000 * each:.2f}" for each in np.median([each for _, each in pairs], axis=0))
                case = f"copy, compute, copy ({stages_ms} ms): time over the slowest stage"
                report(case, f"{ratio:.2f}", "1.15", ratio <= 1.15)


if __name__ == "__main__":
    main(__doc__, overhead, overlap)
