"""Peers that hold the token and break the protocol, around a scheduler with no sockets.

Mostly they do what is expected, so that the wild messages reach jobs and batches that are under way.
"""

import functools

import msgspec
from msgspec import inspect

from grainflow_broker.core.scheduler import Scheduler
from grainflow_protocol.wire import limits
from grainflow_protocol.wire import messages as m
from grainflow_protocol.wire.link import Link

_FROM_CLIENT = [m.Open, m.Blob, m.Submit, m.Pulled, m.Credit, m.Stop, m.Close, m.StatusRequest, m.Cancel]
_FROM_WORKER = [m.Report, m.Folded, m.Raised, m.Exported, m.Adopted, m.Close, m.Drain, m.Card, m.Relayed, m.RelayRead]
_FROM_WORKER += [m.Introduce, m.Reach, m.Unfetched]
_USUAL = {"client": _FROM_CLIENT, "worker": _FROM_WORKER, "supervisor": [m.Died, m.Readings]}
_type_info = functools.cache(inspect.type_info)


def wild_message(draw, kind):
    """Well formed, with values that are small or at the ends of their ranges."""
    return _wild(draw, _type_info(kind))


def _wild(draw, kind):
    match kind:
        case inspect.IntType():
            return draw.choice([kind.le or 0, max((kind.le or 0) - 1, kind.ge or 0), *range(kind.ge or 0, 8)])
        case inspect.FloatType():
            return min(max(draw.choice([0.0, 5e-324, 1e-9, 0.01, 1.0, 1e9]), kind.ge or 0.0), kind.le or 1e9)
        case inspect.BoolType():
            return draw.random() < 0.5
        case inspect.StrType():
            return draw.choice(["", "3", "\x1b[2J\n", "é" * 200])
        case inspect.BytesType():
            return bytes(kind.min_length or 0)
        case inspect.EnumType():
            return draw.choice(list(kind.cls))
        case inspect.LiteralType():
            return draw.choice(kind.values)
        case inspect.UnionType():
            return _wild(draw, draw.choice(kind.types))
        case inspect.ListType() | inspect.VarTupleType():
            return [_wild(draw, kind.item_type) for _ in range(draw.randrange(3))]
        case inspect.TupleType():
            return tuple(_wild(draw, item) for item in kind.item_types)
        case inspect.DictType():
            return {_wild(draw, kind.key_type): _wild(draw, kind.value_type)}
        case inspect.StructType():
            return kind.cls(**{field.name: _wild(draw, field.type) for field in kind.fields})
        case inspect.NoneType():
            return None
    raise NotImplementedError(kind)


def damaged(draw, frame):
    frame = bytearray(frame)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(frame) + 1)
        frame[at : at + draw.choice([0, 1, 1, 8])] = draw.randbytes(draw.choice([0, 1, 1, 4]))
    return bytes(frame)


class Peer:
    """Answers as a correct peer would, and leaves its answers in `due` for the arena to send, or to spoil."""

    def __init__(self, role, id):
        self.role, self.id = role, id
        self.link = Link()
        self.is_dropped = False
        self.specs = {}
        self.batches = {}
        self.delivered = []
        self.due = [m.Hello(role, id, "3", name=f"w{id}", hardware=m.Hardware("cpu", "", "", id, 1 + id % 2))]

    def start_job(self, job, spec, total):
        self.specs[job] = spec
        self.due += [m.Open(job, spec), m.Submit(job, m.RoundSpec(1, 0, True), [(0, total)], total)]

    def hear(self, message):
        match message:
            case m.Goodbye() | m.Dismiss():
                self.is_dropped = True
            case m.Open():
                self.specs[message.job] = message.spec
            case m.Pull():
                self.due.append(m.Blob(message.job, message.kind, message.start, message.stop))
                self.due.append(m.Pulled(message.job, message.kind, message.start))
            case m.Results():
                self.delivered += message.spans
            case m.RoundEnd():
                self.due.append(m.Submit(message.job, m.RoundSpec(message.serial + 1, message.serial), [(0, 6)], 6))
            case m.Batch() if self.specs[message.job].gang:
                self.batches[message.job] = message
                self.due.append(m.Card(message.job, b"card"))
            case m.Roster():
                self.due.append(m.Relayed(message.job, len(message.cards) - 1))
                self._run(self.batches[message.job])
            case m.Relayed():
                self.due.append(m.RelayRead(message.job, message.rank, 100))
            case m.Batch():
                self._run(message)
            case m.Export():
                self.due.append(m.Exported(message.job, message.start, message.stop))
            case m.Adopt():
                self.due.append(m.Adopted(message.job, message.start, message.stop, True))
            case m.Close() if self.role == "worker":
                self.due.append(message)

    def _run(self, batch):
        span, reduces = (batch.start, batch.stop), self.specs[batch.job].reduces
        ran = [(*span, 0.001 * self.id * (batch.stop - batch.start))]
        self.due.append(m.Report(batch.job, batch.batch, ran, [], [] if reduces else [span], m.Times()))
        if reduces:
            self.due.append(m.Folded(batch.job, batch.round.serial, [span], False))


class Arena:
    def __init__(self):
        self.scheduler = Scheduler(10.0, first_handle=0)
        self.now_s = 1.0
        self.peers = []
        self._joined = 0

    def join(self, role):
        self._joined += 1
        self.peers.append(Peer(role, self._joined))
        return self.peers[-1]

    def leave(self, peer):
        self.peers.remove(peer)
        self.scheduler.disconnected(peer, self.now_s)

    def send(self, peer, message, spoil=lambda frame: frame):
        peer.link.send(message, [b"payload"] if isinstance(message, m.JobMessage) else ())
        *earlier, last = peer.link.take_frames()
        for frame in (*earlier, spoil(last)):
            self.scheduler.receive(peer, frame, self.now_s)

    def pass_time(self, seconds):
        self.now_s += seconds
        self.scheduler.tick_s(self.now_s)
        self.scheduler.tick(self.now_s)
        for peer, frames in self.scheduler.take_output(self.now_s):
            for frame in frames:
                for message, _ in peer.link.receive(frame):  # which also checks all that the broker says
                    peer.hear(message)

    def misbehave(self, draw, steps):
        for _ in range(steps):
            for role, count in (("client", 1), ("worker", 2), ("supervisor", 1)):
                if sum(peer.role == role for peer in self.peers) < count:
                    self.join(role)
            peer = draw.choice([peer for peer in self.peers if peer.due] * 4 + self.peers)
            self._act(draw, peer)
            self.pass_time(draw.choice([0.0, 0.001, 0.001, 0.05, 2.0]))
            if peer.is_dropped or draw.random() < 0.005:
                self.leave(peer)

    def _act(self, draw, peer):
        chance = draw.random()
        if not peer.due and peer.role == "client" and chance < 0.1:
            gang = m.GangSpec(draw.choice([1, 2, 2, 3]), oversubscribe=draw.random() < 0.5)
            spec = m.JobSpec(indexed=True, requirements=m.Requirements(memory=draw.randrange(2)), gang=gang)
            peer.start_job(len(peer.specs), spec, gang.size)
        elif not peer.due and peer.role == "client" and chance < 0.35:
            spec = msgspec.structs.replace(wild_message(draw, m.JobSpec), retries=draw.randrange(2), gang=None)
            if spec.in_order or not spec.rounds:
                spec = msgspec.structs.replace(spec, rounds=False, state=m.State.NONE)
            peer.start_job(len(peer.specs), spec, 6)
        elif not peer.due or chance < 0.05:
            self.send(peer, wild_message(draw, draw.choice(_USUAL[peer.role] * 30 + list(m.ANY_MESSAGE.__args__))))
        elif chance < 0.06:
            self.send(peer, peer.due.pop(0), lambda frame: damaged(draw, frame))
        elif chance < 0.2:
            self.send(peer, _with_a_wild_field(draw, peer.due.pop(0)))
        elif chance < 0.25 and isinstance(report := peer.due[0], m.Report):
            self.send(peer, m.Raised(report.job, report.batch, 1, report.ran[0][0], draw.choice(list(m.Cause))))
        elif chance < 0.28:
            self.send(peer, draw.choice(peer.due))
        else:
            self.send(peer, peer.due.pop(0))

    def assert_recovers(self):
        """Once the wild peers have gone nothing of theirs is left, and correct ones get a job done."""
        for peer in self.peers.copy():
            self.leave(peer)
        self.pass_time(limits.GRACE_S)
        scheduler = self.scheduler
        assert not (
            scheduler.connections
            or scheduler.cluster.workers
            or scheduler.cluster.jobs
            or scheduler.inputs.cached_bytes
        )
        self.join("worker")
        client = self.join("client")
        client.start_job(1, m.JobSpec(), 100)
        other = self.join("client")
        other.start_job(1, m.JobSpec(indexed=True, requirements=m.Requirements(), gang=m.GangSpec(1)), 1)
        while due := [peer for peer in self.peers if peer.due]:
            self.send(due[0], due[0].due.pop(0))
            self.pass_time(0.001)
        assert sorted(index for span in client.delivered for index in range(*span)) == list(range(100))
        assert other.delivered == [(0, 1)]


def _with_a_wild_field(draw, message):
    if isinstance(message, m.Report) and draw.random() < 0.5:
        seconds = _wild(draw, inspect.FloatType())
        return msgspec.structs.replace(message, ran=[(start, stop, seconds) for start, stop, _ in message.ran])
    field = draw.choice(_type_info(type(message)).fields)
    return msgspec.structs.replace(message, **{field.name: _wild(draw, field.type)})
