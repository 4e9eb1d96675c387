"""Runs a gang's rank in virtual time. At each step it relays a frame to the next rank, and waits for the last one's."""

from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m


class Rank:
    def __init__(self, worker, slice):
        self.slice = slice
        self._worker = worker
        self._job = job = slice.batch.job
        self._work = worker.world.works[job.program.function]
        self._rank, self._size = slice.start, job.spec.gang.size
        self._roster = None
        self._sent = self._received = 0
        self._is_waiting = True
        slice.lane = self
        self._work.runs[0, self._rank] += 1
        worker.dialer.send(m.Card(job.handle, worker.host.name.encode()))

    def is_idle(self):
        return True

    def suspect(self):
        return m.Suspect(self._job.handle, self._rank, self._rank + 1)

    def receive(self, message, payload):
        if message.job != self._job.handle:
            return
        if isinstance(message, m.Roster):
            self._roster = message
        elif isinstance(message, m.Relayed):
            assert message.rank == (self._rank - 1) % self._size
            assert bytes(payload[0]) == self._frame(message.rank, self._received)
            self._received += 1
            size = len(payload[0]) + limits.RELAY_FRAME_BYTES
            self._worker.dialer.send(m.RelayRead(message.job, message.rank, size))
        self.go_on()

    def _frame(self, rank, step):
        return b"%d %d" % (rank, step) + bytes(self._work.padding)

    def go_on(self):
        if self._is_waiting and (self._job.is_closed or (self._roster and self._received >= self._sent)):
            self._is_waiting = False
            seconds = 0.0 if self._job.is_closed else self._work.cost(self._rank) * self._worker.host.grain_s
            self._worker.after(seconds * self._worker.world.noise(), self._step)

    def _step(self):
        worker, work, slice, rank = self._worker, self._work, self.slice, self._rank
        if rank in work.crashes:
            worker.host.kill_worker("was killed by SIGSEGV")
        elif rank in work.hangs:
            if self._job.spec.timeout_s:
                worker.after(self._job.spec.timeout_s, worker.host.kill_worker, "was stopped", None, True)
        elif rank in work.raises or self._job.is_closed:
            error = ValueError(rank) if rank in work.raises else AssertionError("this is not the first cause")
            slice.failures.append(worker.packer.pack_error(error, rank))
            worker.finish(self)
        elif self._sent < work.steps:
            worker.dialer.send(m.Relayed(self._job.handle, (rank + 1) % self._size), [self._frame(rank, self._sent)])
            worker.dialer.flush()
            self._sent, self._is_waiting = self._sent + 1, True
            self.go_on()
        else:
            slice.results.append((rank, [card.decode() for card in self._roster.cards], self._roster.weights))
            worker.packer.pack_results(slice, 1)
            worker.finish(self)
