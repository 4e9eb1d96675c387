"""What `gf.File` and `gf.output` call on a worker. It is loaded when a job first uses a file."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

from grainflow_gpuworker.files import deliveries
from grainflow_gpuworker.files.deliveries import Outputs
from grainflow_gpuworker.files.downloads import Downloads
from grainflow_gpuworker.files.prefetch import Prefetcher, Wish
from grainflow_gpuworker.host.cache import Cache, FolderLock
from grainflow_gpuworker.run import forks
from grainflow_gpuworker.run.fetcher import Fetcher
from grainflow_gpuworker.run.jobs import ActiveBatch, LoadedJob, Slice
from grainflow_protocol import current
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.files import transfers
from grainflow_protocol.files.outputs import MARK
from grainflow_protocol.wire.spans import Span

_REPLAYED = -1  # stands for the index of a grain whose outputs have arrived before


class Copy:
    """Where a file of the client can be read, for as long as this is kept."""

    def __init__(self, path: str) -> None:
        self.path = path


class FileService:
    def __init__(self, cache: Cache, fetcher: Fetcher, current_job: Callable[[], LoadedJob | None]) -> None:
        self._cache, self._fetcher, self._current_job = cache, fetcher, current_job
        self._prefetcher: Prefetcher | None = None
        self._scratch: FolderLock | None = None
        self._top = ""
        self._spare: defaultdict[str, list[str]] = defaultdict(list)  # empty folders, by prefix
        self._versions: weakref.WeakKeyDictionary[LoadedJob, dict[str, object]] = weakref.WeakKeyDictionary()
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    def new_folder(self, prefix: str = "") -> str:
        """An empty folder on the cache's disk. Whoever asks removes it, and otherwise it goes with the worker."""
        with self._lock:
            if self._scratch is None or not os.path.isdir(self._scratch.path):
                self._scratch, self._spare = self._cache.new_scratch(), defaultdict(list)
                self._top = os.path.realpath(self._scratch.path)
        with contextlib.suppress(IndexError):
            if not forks.is_child:
                return self._spare[prefix].pop()
        os.mkdir(path := self._new_path(prefix))
        return path

    def _new_path(self, prefix: str) -> str:
        return os.path.join(self._top, f"{prefix}{os.getpid()}-{next(self._numbers)}")

    def _recycle(self, folder: str, prefix: str = "") -> None:
        """Emptying a folder costs a fraction of making another. It is renamed, so that a late write to it fails."""
        try:
            for name in os.listdir(folder):
                os.unlink(os.path.join(folder, name))
            os.rename(folder, spare := self._new_path(prefix))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
        else:
            self._spare[prefix].append(spare)

    def _release(self, folder: str, pid: int, *, is_large: bool) -> None:
        if os.getpid() == pid:
            self._recycle(folder)
            if is_large:
                self._cache.note_added(0)  # what it linked to may now be dropped

    # Inputs

    def prefetch(self, batch: ActiveBatch) -> None:
        start, stop = batch.message.start, batch.message.stop
        for first, _, block in batch.blocks:
            for paths in block.notes.files[max(start - first, 0) : stop - first] if block.notes else ():
                batch.wishes |= {path: Wish(batch, path) for path in paths if path not in batch.wishes}
        if batch.wishes and not batch.job.spec.environment.folder:
            self._prefetcher = self._prefetcher or Prefetcher(self._cache, self._fetcher.another())
            self._prefetcher.add(list(batch.wishes.values()))

    def path_of(self, origin: str, name: str, copies: weakref.WeakKeyDictionary[LoadedJob, Copy]) -> str:
        """`copies` are those that the `File` keeps."""
        job = self._current_job()
        if job is not None and job in copies:
            return copies[job].path
        copy, is_kept = self.local_copy(origin, name)
        # Threads may fetch it at once. The first copy stays, since its path may be in use.
        return (copies.setdefault(job, copy) if is_kept and job is not None else copy).path

    def version_of(self, origin: str) -> object:
        """Something that changes when the client's file or folder does. It is read once for each job."""
        if (job := self._current_job()) is None:
            return None
        versions, path = self._versions.setdefault(job, {}), os.fsencode(origin)
        if origin not in versions:
            listing = None
            while not job.spec.environment.folder and (listing is None or listing.is_pending):
                (listing,) = Downloads(self._cache, self._fetcher, job.handle).describe([path])
            if listing is None or listing.is_shared:
                versions[origin] = [(name, it.st_size, it.st_mtime_ns) for name, it in transfers.walk(path)]
            else:
                versions[origin] = [(entry.name, entry.digest) for entry in listing.entries]
        return versions[origin]

    def local_copy(self, origin: str, name: str) -> tuple[Copy, bool]:
        """Also says whether the caller must keep it. Those of a function's items are kept until their slice ends."""
        if (job := self._current_job()) is None:
            raise GrainflowError(f"the file {origin!r} was asked for after its job had ended")
        if job.spec.environment.folder:
            return Copy(origin), True  # the client is on this machine
        path, runner = os.fsencode(origin), current.runner()
        slice: Slice | None = None if runner is None or forks.is_child else runner.slice
        wish: Wish | None = None if slice is None else slice.batch.wishes.get(path)
        if slice is not None and (path, name) in slice.copies:
            return slice.copies[path, name], False
        with contextlib.nullcontext() if slice is None else runner.pausing_timeout():
            listing = self._prefetcher.wait_for(wish) if wish and self._prefetcher else None
            copy = Copy(origin)
            if listing is None or not listing.is_shared:
                is_large = listing is None or wish is None or wish.size > transfers.PIECE_BYTES or listing.is_pending
                weakref.finalize(copy, self._release, folder := self.new_folder(), os.getpid(), is_large=is_large)
                downloads = Downloads(self._cache, self._fetcher, job.handle)
                copy.path = downloads.copy(path, os.path.join(folder, name), listing)
        if slice is None or wish is None or job.is_staged:
            return copy, True
        return slice.copies.setdefault((path, name), copy), False

    # Outputs

    def output_folder(self, name: str) -> str:
        """The running grain's own stand-in for the client's folder of outputs."""
        runner = current.runner()
        if runner is None or forks.is_child:
            raise GrainflowError("call gf.output() on the grain's own thread, and pass the path on")
        if (slice := runner.slice) is None:
            raise GrainflowError("gf.output() is for grains: setup runs on every worker, and each would claim the name")
        index = _REPLAYED if slice.is_building and slice.batch.round.number else slice.index
        outputs: Outputs = slice.outputs.get(index) or slice.outputs.setdefault(index, Outputs(self.new_folder(MARK)))
        outputs.names.add(os.fsencode(name))
        return outputs.folder

    def deliver(self, slice: Slice, finished: dict[Span, Outputs]) -> dict[Span, OSError]:
        """Returns the errors of those that have not arrived."""
        job = slice.batch.job
        is_local = bool(job.spec.environment.folder)
        return deliveries.deliver(self._fetcher, job.handle, slice.batch.round.number, finished, is_local=is_local)

    def discard(self, outputs: Outputs) -> None:
        self._recycle(outputs.folder, MARK)
