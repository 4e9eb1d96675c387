"""How data reaches the grains: in any form, once, in bounded memory, and while others compute."""

import json
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import grainflow as gf
from clusters import COMMAND, TcpCluster
from cuda_clusters import standin_environment
from grainflow_gpuworker.host import cpus
from grainflow_gpuworker.host.discovery import find_slots
from standin_device import Card, control, kernels

MIB = 1 << 20
GIB = 1 << 30


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    """The workers `small` and `large`, each behind a relay of its own."""
    with TcpCluster(tmp_path_factory.mktemp("cpu")) as cluster:
        cluster.start_broker()
        cluster.relays = {name: cluster.relay() for name in ("small", "large", "client")}
        cluster.start_worker("small", "--memory", "1g", address=cluster.relays["small"].address)
        cluster.start_worker("large", address=cluster.relays["large"].address, GRAINFLOW_MEMORY="8g")
        cluster.client().wait_for_workers(2, timeout=60)
        yield cluster


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    with TcpCluster(folder, **standin_environment(folder, cards=[Card(memory=64 * MIB)])) as cluster:
        cluster.start_broker()
        cluster.start_worker("gpu", "--memory", "16m", device="cuda")
        yield cluster.client()


def meet(folder, count):
    """Hold this grain until `count` workers have started one."""
    (folder / gf.device().name).touch()
    deadline = time.monotonic() + 30
    while len(list(folder.iterdir())) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


# Budgets


def test_setup_reads_its_own_workers_budget(cpu, tmp_path):
    def budget(_):
        meet(tmp_path, 2)
        return gf.device().name, gf.device().state

    client, budgets = cpu.client(), {"small": GIB, "large": 8 * GIB}
    assert dict(client.map(budget, range(2), setup=lambda device: device.memory)) == budgets
    assert {worker.name: worker.memory for worker in client.workers()} == budgets


def test_a_budget_caps_the_pool_of_a_gpu(cuda):
    def allocate(size):
        return gf.device().memory, gf.device().xp.empty(size, "uint8").size

    fits, too_large = cuda.map(allocate, [12 * MIB, 20 * MIB], errors="return")
    assert fits == (16 * MIB, 12 * MIB)
    assert "limit set to: 16,777,216 bytes" in str(too_large)


def test_budgets_that_overdraw_the_host_get_a_warning(caplog):
    half = cpus.usable_memory() // 2
    assert [slot.memory for slot in find_slots("cpu", 2, half)] == [half] * 2 and not caplog.text
    assert [slot.memory for slot in find_slots("cpu", 3, half)] == [half] * 3
    assert "for each of 3 processes, but this host has" in caplog.text


@pytest.mark.slow
def test_a_budget_larger_than_the_card_is_the_card(tmp_path):
    with TcpCluster(tmp_path, **standin_environment(tmp_path, cards=[Card(memory=64 * MIB)])) as cluster:
        cluster.start_broker()
        worker = cluster.start_worker("gpu", "--memory", "1g", device="cuda")
        assert cluster.client().map(lambda _: gf.device().memory, [0]) == [64 * MIB]
        assert "--memory asks for 1,024 MiB, but Stand-in GPU has 64 MiB" in worker.log.read_text()


@pytest.mark.parametrize(("size", "words"), [("lots", "is not a size"), ("8", "give a unit")])
def test_a_bad_budget_is_named(size, words):
    done = subprocess.run([*COMMAND, "worker", "--memory", size], capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and f"--memory {size!r}" in done.stderr and words in done.stderr


# Loading


class SlowLoader(gf.Grain):
    def input(self):
        self.loading_s = [time.monotonic()]
        time.sleep(0.02)
        self.loading_s.append(time.monotonic())
        self.values = self.device.upload(np.zeros(256, "float32"))

    def compute(self):
        kernels.fill(self.values, self.item, seconds=0.005)

    def result(self):
        return self.loading_s


def test_loading_overlaps_compute_and_other_loading(cuda):
    with cuda.job(SlowLoader, range(48), lanes=4) as job:
        job.run()  # compiles the kernel
        cuda.map(lambda _: control.clear_timeline(), [0])
        loads = job.run().results
    [timeline] = cuda.map(lambda _: control.timeline(), [0])
    computes = [(record.start_s, record.end_s) for record in timeline if record.name == "standin_fill"]

    def loads_at(moment_s):
        return sum(start_s <= moment_s < end_s for start_s, end_s in loads)

    assert len(computes) == 48
    assert max(loads_at(start_s) for start_s, _ in loads) == 4
    assert sum(loads_at((start_s + end_s) / 2) > 0 for start_s, end_s in computes) > 24


ROWS = np.arange(24_000).reshape(20, 30, 40)
ITEMS = {
    "fortran": np.asfortranarray(ROWS),
    "axes swapped": ROWS.transpose(1, 2, 0),
    "reversed": ROWS[::-2, ::3],
    "big-endian": ROWS.astype(">f4"),
    "half": ROWS.astype("f2"),
    "complex": ROWS.astype(np.clongdouble),
    "bool": ROWS % 2 == 0,
    "dates": ROWS.astype("M8[s]"),
    "text": ROWS[0].astype("U5"),
    "objects": ROWS[0].astype(object),
    "records": np.ones((9, 2), np.dtype([("a", "i1"), ("b", "f8", 2)], align=True)),
    "scalars": ROWS[0, 0].astype("f4"),
    "empty rows": np.empty((5, 0), "i2"),
    "masked": np.ma.masked_less(ROWS[0], 50),
}


@pytest.mark.parametrize("array", ITEMS.values(), ids=ITEMS)
def test_an_array_of_any_dtype_and_order_serves_as_items(client, array):
    def describe(row):
        return type(row), row.dtype, row.shape, repr(row.tolist())

    with client.job(describe, array) as job:
        assert client.map(describe, array) == job.run().results == list(map(describe, array))


def test_an_item_keeps_its_order(client):
    for back, order in zip(client.map(lambda item: item, [ROWS, np.asfortranarray(ROWS)]), "CF", strict=True):
        assert back.flags[order] and np.array_equal(back, ROWS)


@pytest.mark.parametrize("way", ["closure", "round argument"])
def test_a_large_array_crosses_once_to_each_worker(cpu, tmp_path, way):
    table = np.arange(MIB // 2, dtype="f8")
    client = cpu.client(cpu.relays["client"].address)

    def look_up(item, table):
        meet(tmp_path, 2)
        time.sleep(0.002)
        return table[item]

    function, arguments = (lambda item: look_up(item, table), ()) if way == "closure" else (look_up, (table,))
    before = {name: len(relay.recorded) for name, relay in cpu.relays.items()}
    with client.job(function, range(300)) as job:
        for _ in range(2 if way == "closure" else 1):
            assert job.run(*arguments).results == list(range(300))
    for name, relay in cpu.relays.items():
        assert 1 < (len(relay.recorded) - before[name]) / table.nbytes < 1.1, name


CAPPED_CLIENT = """
import json, resource, sys
import numpy as np, grainflow as gf

path, cap = sys.argv[1], int(sys.argv[2])
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
with gf.Client() as client, client.job(lambda row: int(row[-1]), np.load(path, mmap_mode="r")) as job:
    print(json.dumps([job.run().results, job.run().results]))
"""


def peak_bytes(pid):
    [line] = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM")]
    return int(line.split()[1]) << 10


@pytest.mark.slow
def test_a_memmap_of_four_times_the_memory_cap_serves_for_two_rounds(tcp, tmp_path):
    """The limit is on the client's own memory. The file's pages are the kernel's, to drop when it needs to."""
    cap, path = 512 * MIB, tmp_path / "rows.npy"
    rows = np.lib.format.open_memmap(path, "w+", "i8", (4 * cap // MIB, MIB // 8))
    rows[:, -1] = range(len(rows))
    rows.flush()
    broker = tcp.start_broker()
    tcp.start_worker("w", procs=2)
    script = tcp.run_script(CAPPED_CLIENT, path, cap, OPENBLAS_NUM_THREADS="1")
    assert script.wait(110) == 0, script.log.read_text()
    assert json.loads(script.log.read_text()) == [list(range(len(rows)))] * 2
    assert peak_bytes(broker.pid) < cap


# Machines

CLIENT_AS_ON_WINDOWS = """
import os, psutil, select, signal, sys
sys.modules.update(dict.fromkeys(["uvloop", "fcntl", "termios", "resource", "pwd", "grp"]))
import asyncio, numpy as np, zmq

for module, names in {
    os: "fork register_at_fork killpg getuid geteuid sched_getaffinity memfd_create",
    select: "epoll poll",
    signal: "SIGKILL SIGHUP SIGCHLD pthread_sigmask",
}.items():
    for name in names.split():
        delattr(module, name)

def without_ipc(method):
    def call(self, address):
        if address.startswith("ipc://"):
            raise zmq.ZMQError(zmq.EPROTONOSUPPORT)
        return method(self, address)
    return call

zmq.has = lambda feature, has=zmq.has: feature != "ipc" and has(feature)
zmq.Socket.bind, zmq.Socket.connect = without_ipc(zmq.Socket.bind), without_ipc(zmq.Socket.connect)

import grainflow as gf

with gf.Client() as client:
    assert client.map(abs, [-1, -2], checkpoint=sys.argv[1]) == list(client.imap(abs, [-1, -2])) == [1, 2]
    assert client.map_reduce(lambda item: np.full(9000, item), range(10), gf.add).min() == 45
    with client.job(lambda item, step: item + step, range(3)) as job:
        assert job.run(1).results == [1, 2, 3]

async def main():
    async with gf.AsyncClient() as client:
        print(await client.map(abs, [-3]))

asyncio.run(main())
"""


def test_a_client_without_uvloop_fcntl_or_ipc_drives_a_tcp_cluster(cpu, tmp_path):
    script = cpu.run_script(CLIENT_AS_ON_WINDOWS, tmp_path / "journal")
    assert (script.wait(60), script.log.read_text()) == (0, "[3]\n")
