"""Two equal workers, of which `w1` compiles kernels in its first waves of grains."""

from grainflow.calls.streaming import StreamCall
from grainflow.futures.window import Window
from grainflow_protocol import payloads
from grainflow_protocol.wire.messages import State
from simulator.work import Work
from simulator.world import World

KINDS = "rounds", "staged", "map", "imap", "executor"


def shares_once_warm(kind, lanes, waves, grain_s, grains, seed=0, calls=6):
    """The cold worker's share of each call after the one in which its last wave ended."""
    world, work, shares = World(seed, jitter=0.02, is_checked=False), Work(grains), []
    world.add_host(grain_s, lanes=lanes)
    cold = world.add_host(grain_s, lanes=lanes)
    cold.cold_waves = list(waves)

    def script(client):
        call_once = _caller(client, kind, work, 2 * lanes, grain_s)
        for _ in range(len(waves) + calls):
            is_warm, before = not cold.cold_waves, world.grains_run(cold)
            yield from call_once()
            if is_warm:
                shares.append((world.grains_run(cold) - before) / grains)

    world.add_client(script)
    world.run(1e6)
    return shares


def _caller(client, kind, work, lanes, grain_s):
    if kind == "executor":
        return Executor(client, work, lanes, grain_s).map
    state = State.CARRIED if kind == "staged" else State.NONE
    job = client.prepare(work, rounds=True, state=state) if kind in ("rounds", "staged") else None

    def call_once():
        source = iter if kind == "imap" else range
        yield (call := client.start(job, 0) if job else client.start(client.prepare(work, source=source)))
        call.check()

    return call_once


class Executor(StreamCall):
    """One endless stream, fed in bursts through the executor's own window."""

    def __init__(self, client, work, lanes, grain_s, **options):
        self.results = []
        self._work, self._grain_s, self._waiting, self._out = work, grain_s, 0, 0
        self._window = Window(None)
        self._window.lanes = lanes
        loader = client.prepare(work, source=iter, stream=True, **options)
        loader.items.read = self._take_calls
        super().__init__(loader, ordered=False)

    def map(self):
        self._waiting = self._work.count
        while self._waiting or self._out:
            yield self
            for result in self.next_chunk()[1]:
                self.results.append(result)
                self._out -= 1
                self._window.note("call", self._grain_s)
        self._window.forget()

    def _room(self):
        return max(min(self._waiting, self._window.size("call") - self._out), 0)

    def _take_calls(self, most):
        start, count = self.loader.items.count, min(most, self._room())
        self.loader.items.count += count
        self._waiting, self._out = self._waiting - count, self._out + count
        return [(start, start + count, payloads.dump(list(range(start, start + count))))] * bool(count), False

    def is_ready(self):
        return bool(self.round.arrivals or (self.ledger.wanted_items and self._room()))

    def _read(self, most):
        if self._room():
            super()._read(most)
