"""Each system behind one interface, used as its own manual would use it.

`map(function, items, chunk)` gives the list of results, and a `chunk` of None means the system's default.
`job(function, items, chunk)` gives a function that runs one round. Nothing is shut down: the seal ends it all.
"""

import contextlib
import functools
import itertools
import os
import pickle
import signal
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import ClassVar

from . import grains


class System:
    chunks_by_itself = starts_a_process_per_task = False
    environment: ClassVar = {}

    @staticmethod
    def python(workers):
        """How to start the client's interpreter."""
        return [sys.executable]

    def job(self, function, items, chunk):
        return functools.partial(self.map, function, items, chunk)

    def map_large(self, function, items, chunk):
        return self.map(function, items, chunk)


class Grainflow(System):
    """Over encrypted TCP, as between hosts."""

    chunks_by_itself = is_encrypted = True

    def __init__(self, workers):
        from common import tcp_cluster

        self.stack = contextlib.ExitStack()
        self.client, self.processes = self.stack.enter_context(tcp_cluster(workers, self.is_encrypted))

    def map(self, function, items, chunk):
        return self.client.map(function, items)

    def job(self, function, items, chunk):
        job = self.client.job(function, items)
        return lambda: job.run().results

    def echo(self, words):
        import grainflow as gf

        return [done.stdout for done in self.client.map(gf.command(["echo", "{}"]), words)]


class GrainflowUnencrypted(Grainflow):
    is_encrypted = False


class GrainflowEmbedded(Grainflow):
    def __init__(self, workers):
        import grainflow as gf

        self.client = gf.Client(gf.LocalCluster(workers, device="cpu"))


class Tasks(System):
    """A system that runs a task per call, so that its user makes the chunks."""

    def map(self, function, items, chunk):
        return self._in_chunks(self.run_tasks, function, items, chunk)

    @staticmethod
    def _in_chunks(run_tasks, function, items, chunk):
        if chunk in (None, 1):
            return run_tasks(function, items)
        chunks = [grains.Chunk(items[start : start + chunk]) for start in range(0, len(items), chunk)]
        return list(itertools.chain.from_iterable(done.items for done in run_tasks(grains.each, chunks, function)))


class Ray(Tasks):
    def __init__(self, workers):
        import ray

        ray.init(address="local", num_cpus=workers, include_dashboard=False, _node_ip_address="127.0.0.1")
        self._ray, self._remote = ray, functools.cache(ray.remote)

    def run_tasks(self, function, items, *leading):
        remote = self._remote(function)
        return self._ray.get([remote.remote(*leading, item) for item in items])

    @contextlib.contextmanager
    def actors(self, count):
        actors = [self._remote(grains.Actor).remote() for _ in range(count)]
        yield lambda: self._ray.get([actor.no_op.remote(index) for index, actor in enumerate(actors)])
        for actor in actors:
            self._ray.kill(actor)


class Dask(Tasks):
    def __init__(self, workers):
        from distributed import Client

        warnings.filterwarnings("ignore", "Sending large graph")
        self._client = Client(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)

    def run_tasks(self, function, items, *leading):
        function = functools.partial(function, *leading) if leading else function
        return self._client.gather(self._client.map(function, items, pure=False), direct=True)

    def map_large(self, function, items, chunk):
        def scattered(function, items, *leading):
            return self.run_tasks(function, self._client.scatter(items, hash=False, direct=True), *leading)

        return self._in_chunks(scattered, function, items, chunk)

    @contextlib.contextmanager
    def actors(self, count):
        submit, addresses = self._client.submit, list(self._client.nthreads())[:count]
        actors = [submit(grains.Actor, actor=True, pure=False, workers=[address]).result() for address in addresses]
        yield lambda: [call.result() for call in [actor.no_op(index) for index, actor in enumerate(actors)]]


class Parsl(Tasks):
    def __init__(self, workers):
        import parsl

        executor = parsl.HighThroughputExecutor(
            address="127.0.0.1",
            max_workers_per_node=workers,
            cores_per_worker=os.cpu_count() / (workers + 1),  # or it starts no more workers than there are cores
            encrypted=False,
        )
        # It starts its workers at the first tick of the strategy, which is 5 s by default.
        parsl.load(parsl.Config([executor], usage_tracking=0, initialize_logging=False, strategy_period=0.25))
        self._app = functools.cache(parsl.python_app)

    def run_tasks(self, function, items, *leading):
        app = self._app(function)
        return [future.result() for future in [app(*leading, item) for item in items]]


class Mpi(System):
    """MPICH over TCP, which under this executor is faster than its shared memory: 100 times, for large values."""

    environment: ClassVar = {"MPIR_CVAR_NOLOCAL": "1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}

    @staticmethod
    def python(workers):
        return ["mpiexec", "-n", str(workers + 1), sys.executable, "-m", "mpi4py.futures"]

    def __init__(self, workers):
        from mpi4py.futures import MPIPoolExecutor

        self._executor = MPIPoolExecutor()

    def map(self, function, items, chunk):
        return list(self._executor.map(function, items, chunksize=chunk or 1))


class MpiForArrays(Mpi):
    # It spares copies of large values, and slows small ones.
    environment: ClassVar = Mpi.environment | {"MPI4PY_FUTURES_USE_PKL5": "1"}


class HyperQueue(Tasks):
    """The server and the worker that its Python package embeds. One worker has all the cores, as on a real node.

    A task is a process and returns no value, so items and results go through files, which the seal keeps in memory.
    """

    starts_a_process_per_task = True
    POLL_S, PATIENCE_S = 0.002, 10

    def __init__(self, workers):
        import multiprocessing

        from hyperqueue import Client, Job

        # The worker forks for every task, which would be slow in this process once it holds a case's data.
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        context.Process(target=self._serve, args=(workers, theirs), daemon=True).start()
        theirs.close()
        self._job, self._client = Job, Client(ours.recv())

    @staticmethod
    def _serve(workers, pipe):
        from hyperqueue.cluster import LocalCluster, WorkerConfig

        cluster = LocalCluster(worker_config=WorkerConfig(cores=workers))
        pipe.send(cluster.cluster.server_dir)
        signal.pause()

    def run_tasks(self, function, items, *leading):
        # `job.function` would also start a Python for each task, and import all of hyperqueue in it.
        with tempfile.TemporaryDirectory() as folder:
            job, paths = self._job(), [Path(folder, str(index)) for index in range(len(items))]
            for item, path in zip(items, paths, strict=True):
                path.write_bytes(pickle.dumps((function, *leading, item), pickle.HIGHEST_PROTOCOL))
                job.program([sys.executable, "-m", f"{__package__}.task", str(path)], stdout=None, stderr=None)
            return list(map(pickle.loads, self._outputs(job, [path.with_suffix(".result") for path in paths])))

    def echo(self, words):
        with tempfile.TemporaryDirectory() as folder:
            job, paths = self._job(), [Path(folder, str(index)) for index in range(len(words))]
            for word, path in zip(words, paths, strict=True):
                job.program(["echo", word], stdout=str(path), stderr=None)
            return [output.decode() for output in self._outputs(job, paths)]

    def _outputs(self, job, paths):
        """Watches the files, because `wait_for_jobs` looks only once a second. That call still reports a failure."""
        submitted = self._client.submit(job)
        for path in paths:
            until_s = time.monotonic() + self.PATIENCE_S
            while not (path.exists() and path.stat().st_size) and time.monotonic() < until_s:
                time.sleep(self.POLL_S)
            if time.monotonic() >= until_s:
                self._client.wait_for_jobs([submitted])
            yield path.read_bytes()


class Pool(System):
    chunks_by_itself = True

    def __init__(self, workers):
        import multiprocessing

        self._pool = multiprocessing.Pool(workers)

    def map(self, function, items, chunk):
        return self._pool.map(function, items, chunk)


# The part before a slash is the column of the table.
SYSTEMS = {
    "grainflow": Grainflow,
    "grainflow/unencrypted": GrainflowUnencrypted,
    "grainflow/embedded": GrainflowEmbedded,
    "ray": Ray,
    "dask": Dask,
    "parsl": Parsl,
    "mpi": Mpi,
    "mpi/arrays": MpiForArrays,
    "pool": Pool,
    "hyperqueue": HyperQueue,
}


def family(name):
    return name.partition("/")[0]
