"""Direct links between workers and clients, beneath the real ends of their transfers."""

from grainflow_protocol.wire import limits
from grainflow_protocol.wire.link import NO_PAYLOAD, Link
from grainflow_protocol.wire.messages import Introduce


class End:
    """One end of a connection. Frames keep their order, and those under way are lost when it breaks."""

    def __init__(self, links, peer, host):
        self.links, self.peer, self.host = links, peer, host
        self.number, self.link, self.other = host.world.new_id(), Link(), None
        self.is_up, self.is_whole = False, True
        self._free_s = 0.0

    @property
    def is_open(self):
        return self.links.ends.get(self.peer) is self

    def come_up(self):
        if self.is_open and self.is_whole:
            self.is_up = True
            self.links.listener.on_linked(self.peer)
            self.links.serve()

    def flush(self):
        world = self.host.world
        for frame in self.link.take_frames():
            self._free_s = max(self._free_s, world.now_s) + len(frame) / self.host.bytes_per_s
            world.at(self._free_s + self.host.latency_s, self.other.arrive, bytes(frame))

    def arrive(self, frame):
        if self.is_open and self.is_whole:
            for message, payload in self.link.receive(frame):
                self.links.listener.on_direct(self.peer, message, payload)
            self.links.serve()

    def cut(self, noticed_s, other_notices_s):
        for end, seconds in ((self, noticed_s), (self.other, other_notices_s)):
            if end is not None:
                end.is_whole = False
                self.host.world.after(seconds, end.give_up)

    def give_up(self):
        if self.is_open:
            self.links.drop(self.peer)
            self.links.serve()

    def give_up_unless_up(self):
        if not self.is_up:
            self.give_up()


class Links:
    """Those of one process. A worker's have a `host`."""

    def __init__(self, owner, id, host=None):
        self.ends = {}
        self.listener = None
        self._owner, self._id, self._host = owner, id, host
        self._is_closed = False

    def connect(self, client):
        if client not in self.ends:
            self.ends[client] = end = End(self, client, self._host)
            self._owner.dialer.send(Introduce(client, b"%d" % end.number))
            self._owner.world.after(limits.DIRECT_SILENCE_S, end.give_up_unless_up)
        return True

    def introduced(self, message):
        workers = {host.worker.id: host.worker for host in self._owner.world.hosts if host.worker}
        theirs = workers[message.peer].links.ends.get(self._id) if message.peer in workers else None
        if theirs and theirs.number == int(message.offer) and theirs.is_whole and not theirs.host.is_walled:
            self.drop(message.peer)
            self.ends[message.peer] = theirs.other = ours = End(self, message.peer, theirs.host)
            ours.other, ours.is_up = theirs, True
            self._owner.world.after(theirs.host.dial_s, theirs.come_up)

    def is_up(self, peer):
        return peer in self.ends and self.ends[peer].is_up

    def send(self, peer, message, payload=NO_PAYLOAD):
        assert self.is_up(peer)
        self.ends[peer].link.send(message, payload)
        self.ends[peer].flush()

    def serve(self):
        if not self._is_closed:
            self._owner.on_served()
            self._owner.dialer.flush()
            for end in [end for end in self.ends.values() if end.is_up and end.is_whole]:
                end.flush()

    def drop(self, peer=None):
        for each in [each for each in self.ends if peer in (None, each)]:
            end = self.ends.pop(each)
            end.cut(0.0, end.host.latency_s)
            self.listener.on_unlinked(each)

    def close(self, noticed_s):
        """The process has gone."""
        self._is_closed = True
        while self.ends:
            self.ends.popitem()[1].cut(0.0, noticed_s)
