"""A client: the real ledgers and calls, driven by a script.

A script is a generator. It yields a call to wait for it, or a number of seconds to sleep.
"""

from types import SimpleNamespace

from msgspec.structs import replace

from grainflow.calls.base import ListCall
from grainflow.calls.gangs import GangCall
from grainflow.calls.prepare import freeze_arguments
from grainflow.calls.reducing import ReduceCall
from grainflow.calls.streaming import StreamCall
from grainflow.engine.loader import Loader, Submission
from grainflow.ledger.round import RoundLedger
from grainflow.shipping import items as sources
from grainflow_protocol import payloads
from grainflow_protocol.errors import Cancelled
from grainflow_protocol.program import Program
from grainflow_protocol.transfer.client_end import ClientEnd
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import Reference
from simulator.direct import Links
from simulator.network import Dialer
from simulator.work import join, mix


class Client:
    """It also stands in for the `Connection` that calls are given."""

    def __init__(self, world, script, latency_s=1e-4, is_direct=False):
        self.world = world
        self.is_done = False
        self.pump = self.asset_store = self
        self.ledgers = {}
        self.warnings = []
        self.id, self._is_direct = world.new_id(), is_direct
        self.dialer = Dialer(world, m.Hello("client", self.id, "3"), self, latency_s)
        self.links = Links(self, self.id)
        self.transfers = ClientEnd(self.links, self.dialer.send, self.on_message, self._open_ledger, world.new_id)
        self.links.listener = self.transfers
        self._script = script(self)
        self._awaited = None
        self._is_started = False

    def prepare(self, work, *, source=range, stream=False, rounds=False, reduces=False, tolerated=0, **spec):
        self.world.works[key := self.world.new_id()] = work
        items = range(work.count) if source is range else source(map(work.item, range(work.count)))
        items = sources.for_rounds(items) if rounds else sources.for_one_pass(items, outlives_call=False)
        spec = m.JobSpec(
            work.name,
            work.name,
            in_order=stream or items.total is None,
            paced=stream or (reduces and not rounds),
            rounds=rounds,
            reduces=reduces,
            indexed=source is range,
            has_setup=bool(work.setup_s or work.setup_on),
            **spec,
        )
        reduce = (join if spec.reproducible else mix) if reduces else None
        program = payloads.dump(Program(key, None, reduce, items.indices))
        loader = Loader(
            self, Submission(spec, program, items, tolerated, {"progress": False, "errors": "return"}, reduce)
        )
        loader.ledger.id = key  # a random one would give each run other frames
        if rounds:
            loader.open()
        return loader

    def start(self, loader, argument=None, *, collect=False):
        round = None
        if loader.ledger.spec.rounds:
            round = RoundLedger(None if argument is None else freeze_arguments((argument,), {}), collect=collect)
        return (ReduceCall if loader.reduce and not collect else ListCall)(loader, round)

    def gang(self, work, requirements=None, oversubscribe=False, **spec):
        gang = m.GangSpec(work.count, oversubscribe=oversubscribe)
        loader = self.prepare(work, gang=gang, requirements=requirements or m.Requirements(), lanes=1, **spec)
        return GangCall(loader, RoundLedger(freeze_arguments((bytes(work.padding),), {})), is_embedded=False)

    def stream(self, loader, *, ordered):
        return StreamCall(loader, ordered=ordered)

    def abandon(self, ledger):
        ledger.close(Cancelled("closed"), self.world.now_s)

    def die(self):
        self.is_done = True
        self.dialer.close()
        self.links.close(0.0)

    def _open_ledger(self, id):
        return None if (ledger := self.ledgers.get(id)) is None or ledger.is_closed else ledger

    def on_served(self):
        if not self.transfers.is_empty:
            self.transfers.sweep()
        while self._awaited is not None and not self.is_done and self._is_due(self._awaited):
            self._resume()

    def _is_due(self, call):
        while not call.advance():
            if not call.is_ready():
                return False
        return True

    def _resume(self):
        self._awaited = None
        step = next(self._script, None)
        if step is None:
            self.is_done = True
        elif isinstance(step, float):
            self.world.after(step, self._wake)
        else:
            self._awaited = step

    def _wake(self):
        if not self.is_done:
            self._resume()
            self.on_served()
            self.dialer.flush()

    def on_welcome(self, welcome):
        for ledger in self.ledgers.values():
            ledger.resume(self.world.now_s)
        if not self._is_started:
            self._is_started = True
            self.world.after(0.2, self._wake)  # by then the first workers have joined

    def on_message(self, message, payload):
        if isinstance(message, m.Warn):
            self.warnings.append(message.text)
        elif isinstance(message, m.Introduce):
            self.links.introduced(message)
        elif (ledger := self.ledgers.get(getattr(message, "job", None))) is not None:
            if isinstance(message, m.Pull):
                self.transfers.note_pull(message)
            elif payload and isinstance(payload[0], Reference):
                payload = self.transfers.resolve(message, payload[0])
            ledger.receive(message, payload, self.world.now_s)

    def on_lost(self):
        self.links.drop()
        for ledger in self.ledgers.values():
            ledger.lose_link(self.world.now_s)

    def for_job(self):
        return SimpleNamespace(environment=m.JobEnvironment(self.id if self._is_direct else 0))

    def running_user_code(self):
        return self

    def start_thread(self, serve, name):
        """Reading items takes a while, in which the round or the link may end."""
        self.world.after(self.world.reading_s, self._serve_requests, serve)

    def _serve_requests(self, serve):
        if not self.is_done:
            serve()
            self.on_served()
            self.dialer.flush()

    def close_job(self, ledger, error):
        raise error

    def open(self, ledger, wait_s, journal):
        ledger.send = self.transfers.send
        if self._is_direct:
            ledger.spec = replace(ledger.spec, id=ledger.id)
        self.ledgers[ledger.id] = ledger

    def check_open(self):
        pass

    def announce(self):
        pass

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass
