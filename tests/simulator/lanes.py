"""Runs a slice in virtual time, leaving in it what a real lane would."""

import itertools

from grainflow_gpuworker.run.folding import SliceFold
from grainflow_gpuworker.run.lanes import SLICE_S
from grainflow_gpuworker.run.stages import take_from_snapshot
from grainflow_protocol import payloads
from grainflow_protocol.wire.messages import Cause, Suspect
from simulator.work import HostFault, Run, Tally

_CRASH_S = 1e-4
_MOST_RUNS = 80  # with 20 retries, exceptions, deaths in a group and deaths alone each allow 21


class Lane:
    def __init__(self, worker, slice):
        self.slice = slice
        self._worker = worker
        self._job = job = slice.batch.job
        self._round = slice.batch.round
        self._work = worker.world.works[job.program.function]
        self._argument = slice.batch.arguments.get(payloads.load)[0][0] if slice.batch.arguments else 0
        if job.program.items is not None or slice.block is None or self._round.base:
            items = range(slice.start, slice.stop)
        else:
            first, _, block = slice.block
            items = block.get(payloads.load)[slice.start - first : slice.stop - first]
        self._has_items = job.program.items is not None or slice.block is not None
        slice.source, slice.lane = iter(items), self
        if job.spec.reduces and not self._round.collect:
            slice.partial = SliceFold(job.program.reduce, job.spec.reproducible)
        self._start_step()

    def is_idle(self):
        return True

    def suspect(self):
        called = self._called()
        return Suspect(self._job.handle, called.start, called.stop)

    def _called(self):
        """The grains of the running call. A vectorized function gets the whole group, whichever of them are wanted."""
        message, index = self.slice.batch.message, self.slice.index
        size = 1 if message.isolated and not message.keeps_groups else self._job.spec.group or 1
        return range(index - index % size, min(index - index % size + size, self._work.count))

    def _start_step(self):
        worker, work, job, slice = self._worker, self._work, self._job, self.slice
        host, index = worker.host, slice.index
        if not (items := list(itertools.islice(slice.source, work.stride))):
            self._end()
            return
        if work.stride == 1:
            work.runs[self._round.number, index] += not self._round.collect
            if index not in job.grains and index not in job.unbuilt:
                is_bare = job.spec.indexed or self._round.base
                assert self._has_items and items[0] == (index if is_bare else work.item(index))
            assert work.runs[self._round.number, index] <= _MOST_RUNS, f"grain {index} runs without bound"
        called = self._called()
        if not work.kills_host.isdisjoint(called):
            worker.after(_CRASH_S, host.crash_machine)
        elif not work.crashes.isdisjoint(called) or work.fails_on.get(host.name) == "crashes":
            worker.after(_CRASH_S, host.kill_worker, "was killed by SIGSEGV")
        elif (
            work.fails_on and not self._round.collect and worker.world.random.random() < work.fails_on.get(host.name, 0)
        ):
            if job.is_staged and index not in job.grains:
                job.unbuilt.add(index)  # a real lane keeps the item of a grain whose `init` has failed
            worker.after(_CRASH_S, self._raise, HostFault(host.name))
        elif not work.hangs.isdisjoint(called):
            worker.after(job.spec.timeout_s, host.kill_worker, "was stopped", None, True)
        else:
            seconds = 0.0 if self._round.collect else work.cost(index) * len(items) * host.grain_s
            if work.name not in worker.compiled:
                worker.compiled.add(work.name)
                seconds += work.first_grain_s
            if host.cold_waves and host.warm_at_s < worker.world.now_s and not slice.results:
                host.warm_at_s = worker.world.now_s + host.cold_waves.pop(0)
            seconds += max(host.warm_at_s - worker.world.now_s, 0.0)
            if job.is_staged and index not in job.grains:
                slice.is_building = True
                worker.after(work.init_s, self._build, index, seconds)
            else:
                worker.after(seconds * worker.world.noise(), self._end_step, len(items))

    def _build(self, index, seconds):
        self._work.inits += 1
        self._job.unbuilt.discard(index)
        self.slice.init_s += self._work.init_s
        self.slice.is_building = False
        grain = self._job.grains[index] = Tally(None, index)
        grain.start(self._work.padding)
        if self._round.base:
            grain = self._job.grains[index] = take_from_snapshot(self.slice, index, self._worker.backend)
        if self._round.number and self._job.spec.state.name == "CARRIED":
            for repeats, (args, _) in self.slice.batch.history.get(payloads.load):
                for _ in range(repeats):
                    grain.step(*args)
        self._worker.after(seconds * self._worker.world.noise(), self._end_step, 1)

    def _end_step(self, count):
        work, slice, index = self._work, self.slice, self.slice.index
        if count > 1:
            slice.results += range(index, index + count)
        elif (cause := self._failure(index)) is not None:
            self._raise(ValueError(index), cause)
            return
        elif slice.partial is not None:
            slice.partial.add(index, Run(index, index + 1, self._value(index), work.value_bytes))
            slice.results.append(None)
        elif self._round.collect:
            slice.results.append(self._job.grains[index])
        else:
            slice.results.append((self._value(index), bytes(work.padding)) if work.padding else self._value(index))
        if self._worker.world.now_s - slice.began_s > 1.5 * SLICE_S:
            self._end()
        else:
            self._start_step()

    def _raise(self, error, cause=Cause.RAISED):
        self.slice.failures.append(self._worker.packer.pack_error(error, self.slice.index)._replace(cause=cause))
        self._end()

    def _failure(self, index):
        work = self._work
        if index in work.too_large and self._worker.host.memory == 1:
            return Cause.OUT_OF_MEMORY
        if index in work.raises or index in work.raises_once:
            work.raises_once.discard(index)
            return Cause.RAISED
        return None

    def _value(self, index):
        if self._job.spec.state.name != "CARRIED":
            return index + self._argument
        grain = self._job.grains[index]
        grain.step(self._argument)
        return index + grain.total

    def _end(self):
        slice = self.slice
        slice.source = None
        if slice.partial is None:
            self._worker.packer.pack_results(slice, len(slice.results))
        self._worker.finish(self)
