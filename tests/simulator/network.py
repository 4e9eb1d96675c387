"""The broker's shell and each peer's dialer, over wires with latency and bandwidth."""

import gc
import time
import zlib
from collections import deque

from grainflow_broker.core.scheduler import Scheduler
from grainflow_protocol.wire import features
from grainflow_protocol.wire.link import NO_PAYLOAD, Link
from grainflow_protocol.wire.messages import Goodbye, Welcome

SILENCE_S = 1.0
_REDIAL_S = 0.1
_FRAMES_PER_PASS = 64  # as in the server


class Broker:
    """It takes no time, unless the world charges it its real CPU time. Then frames wait, and are served in passes."""

    def __init__(self, world, cache_bytes):
        self.scheduler = Scheduler(SILENCE_S, first_handle=world.new_id() << 20, cache_bytes=cache_bytes)
        self.cpu_s = 0.0
        self._clock = time.thread_time if world.charges_broker else float
        self._world = world
        self._tick_due_s = None
        self._waiting = deque()
        self._is_busy = False

    def call(self, method, *arguments):
        self._waiting.append((method, arguments))
        if not self._is_busy:
            self._serve()

    def _serve(self):
        world, scheduler = self._world, self.scheduler
        self._is_busy = False
        if world.broker is not self or not self._waiting:
            return
        if world.charges_broker:
            gc.disable()  # or the broker would be charged for collecting the objects of all the workers
        began_s = self._clock()
        for _ in range(min(len(self._waiting), _FRAMES_PER_PASS)):
            method, arguments = self._waiting.popleft()
            method(*arguments, world.now_s)
        output = scheduler.take_output(world.now_s)
        tick_s = scheduler.tick_s(world.now_s)
        self.cpu_s += (spent_s := self._clock() - began_s)
        if world.charges_broker:
            gc.enable()
            self._is_busy = True
            world.after(spent_s, self._send, output)
            world.after(spent_s, self._serve)
        else:
            self._send(output)
        if tick_s is not None and (self._tick_due_s is None or world.now_s + 2 * tick_s < self._tick_due_s):
            self._tick_due_s = world.now_s + tick_s
            world.after(tick_s + spent_s, self._tick, self._tick_due_s)
        world.check()

    def _send(self, output):
        for wire, frames in output:
            for frame in frames:
                self._world.sent_crc = zlib.crc32(frame, self._world.sent_crc)
            wire.carry(frames, to_broker=False)

    def _tick(self, due_s):
        if due_s == self._tick_due_s:
            self._tick_due_s = None
            self.call(self.scheduler.tick)


class Wire:
    """One connection. Frames keep their order, and those under way are lost when it breaks."""

    def __init__(self, world, dialer):
        self.is_open = True
        self.link = Link()
        self.broker = world.broker
        self.dialer = dialer
        self.free_s = [0.0, 0.0]
        self._world = world

    def carry(self, frames, to_broker):
        world, dialer = self._world, self.dialer
        for frame in frames if self.is_open else ():
            self.free_s[to_broker] = max(self.free_s[to_broker], world.now_s) + len(frame) / dialer.bytes_per_s
            world.at(self.free_s[to_broker] + dialer.latency_s, self._arrive, bytes(frame), to_broker)

    def _arrive(self, frame, to_broker):
        if self.is_open and to_broker:
            self.broker.call(self.broker.scheduler.receive, self, frame)
        elif self.is_open:
            self.dialer.receive(frame)


class Dialer:
    def __init__(self, world, hello, listener, latency_s, bytes_per_s=1e9):
        self.latency_s = latency_s
        self.bytes_per_s = bytes_per_s
        self.is_up = self.is_closed = False
        self.wire = None
        hello.features = features.ALL
        self._world, self._hello, self._listener = world, hello, listener
        world.dialers.append(self)
        self._dial()

    def _dial(self):
        if self.is_closed:
            return
        if self._world.broker is None:
            self._world.after(_REDIAL_S, self._dial)
            return
        self.wire = Wire(self._world, self)
        self.wire.link.send(self._hello)
        self.flush()

    def send(self, message, payload=NO_PAYLOAD):
        if self.is_up:
            self.wire.link.send(message, payload)

    def flush(self):
        if self.wire is not None:
            self.wire.carry(self.wire.link.take_frames(), to_broker=True)

    def receive(self, frame):
        for message, payload in self.wire.link.receive(frame):
            if self.is_closed:
                return
            if isinstance(message, Welcome):
                self.is_up = True
                self._listener.on_welcome(message)
            else:
                assert not isinstance(message, Goodbye), message
                self._listener.on_message(message, payload)
        self._listener.on_served()
        self.flush()

    def stall(self, seconds):
        """Nothing gets through for a while, too short for either end to give up."""
        if self.wire is not None:
            self.wire.free_s = [max(free_s, self._world.now_s + seconds) for free_s in self.wire.free_s]

    def cut(self, broker_notices_s=0.0, peer_notices_s=0.0):
        wire = self.wire
        if wire is not None and wire.is_open:
            wire.is_open = False
            self._world.after(broker_notices_s, wire.broker.call, wire.broker.scheduler.disconnected, wire)
            self._world.after(peer_notices_s, self._start_afresh)

    def _start_afresh(self):
        was_up, self.is_up, self.wire = self.is_up, False, None
        if was_up and not self.is_closed:
            self._listener.on_lost()
        self._dial()

    def close(self, broker_notices_s=0.0):
        self.cut(broker_notices_s)
        self.is_closed, self.is_up = True, False
