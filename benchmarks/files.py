"""Files in and out of two hosts that share no disk with the client, over encrypted TCP. It needs 21 GB in TMPDIR."""

import contextlib
import filecmp
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

from common import TcpCluster, main, report

import grainflow as gf
from grainflow.shipping import inputs

SMALL_BYTES, SMALL_COUNT, LARGE_BYTES = 50_000, 20_000, 5 * 10**9
CACHE_MB = 256


def copy(file):
    shutil.copyfile(file, gf.output(file.name))


def write_inputs(folder, count, large_bytes):
    """The large file is in the middle of the list."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number:05}").write_bytes(os.urandom(SMALL_BYTES))
    if large_bytes:
        with (folder / f"{count // 2:05}-large").open("wb") as file:
            for _ in range(large_bytes // 10**7):
                file.write(os.urandom(10**7))
    os.sync()


def unused_megabytes(tmp):
    """Of a host's cache. A file that a grain is using has a second link."""
    sizes = []
    for path in tmp.glob("grainflow-cache-*/*.file"):
        with contextlib.suppress(FileNotFoundError):
            sizes += [status.st_size] if (status := path.stat()).st_nlink == 1 else []
    return sum(sizes) / 1e6


def peak_megabytes(pid):
    (line,) = [line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith("VmHWM")]
    return int(line.split()[1]) * 1024 / 1e6


@contextlib.contextmanager
def watching_caches(folders):
    """Gives a list of their sizes, sampled each second."""
    sizes, stop = [], threading.Event()

    def watch():
        while not stop.wait(1):
            sizes.extend(map(unused_megabytes, folders))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield sizes
    finally:
        stop.set()
        thread.join()
        sizes.extend(map(unused_megabytes, folders))


@contextlib.contextmanager
def counting_reads():
    """Gives a list of the sizes of what the client sends. The broker keeps none of it, so that is all that crosses."""
    sizes, read = [], inputs.read

    def counted(request):
        sizes.append(sum(map(len, parts := read(request))))
        return parts

    with mock.patch.object(inputs, "read", counted):
        yield sizes


def run(case, count, large_bytes, *, has_checkpoint):
    with tempfile.TemporaryDirectory() as name, TcpCluster(top := Path(name)) as cluster:
        write_inputs(top / "in", count, large_bytes)
        processes, folders = [cluster.start_broker().pid, os.getpid()], [top / "a", top / "b"]
        for tmp in folders:
            tmp.mkdir()
            host = cluster.start_worker(tmp.name, "--cache", f"{CACHE_MB}MB", TMPDIR=str(tmp), GRAINFLOW_COPY_FILES="1")
            processes.append(host.pid)
        client = cluster.client()
        processes += [worker.pid for worker in client.wait_for_workers(2)]
        options = {"checkpoint": top / "run.db", "key": str} if has_checkpoint else {}
        with watching_caches(folders) as cache_sizes, counting_reads() as sent:
            began_s = time.perf_counter()
            results = client.as_completed(copy, files := gf.files(top / "in"), outputs=top / "out", **options)
            next(results)
            first_s = time.perf_counter() - began_s
            assert sum(1 for _ in results) == len(files) - 1
            seconds = time.perf_counter() - began_s
        peak = max(map(peak_megabytes, processes))
        assert sorted(os.listdir(top / "out")) == [file.name for file in files]
        assert all(filecmp.cmp(file, top / "out" / file.name, shallow=False) for file in files)
        size = sum(map(os.path.getsize, files))

        report(f"{case}: in and out", f"{seconds:.1f} s, {len(files) / seconds:,.0f} files a second", "", True)
        report(f"{case}: the first result", f"{first_s:.2f} s", "2 s", first_s <= 2)
        report(f"{case}: the largest process", f"{peak:.0f} MB", "300 MB", peak < 300)
        report(f"{case}: a host's cache", f"{max(cache_sizes):.0f} MB", f"{CACHE_MB} MB", max(cache_sizes) <= CACHE_MB)
        # A file that was fetched ahead for a grain that then moved has crossed to two hosts, once each.
        report(
            f"{case}: bytes sent",
            f"{sum(sent) / size:.3f} times the inputs",
            "once for each host",
            sum(sent) < 1.1 * size,
        )


def with_a_large_one():
    run(f"{SMALL_COUNT:,} files of 50 kB and one of 5 GB", SMALL_COUNT, LARGE_BYTES, has_checkpoint=False)


def checkpointed():
    run(f"{SMALL_COUNT // 10:,} of 50 kB, with a checkpoint", SMALL_COUNT // 10, 0, has_checkpoint=True)


if __name__ == "__main__":
    main(__doc__, checkpointed, with_a_large_one)
