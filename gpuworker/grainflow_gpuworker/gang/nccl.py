"""`route="nccl"`: large device arrays go from GPU to GPU. Envelopes, and all else, still take the ranks' own links.

NCCL has no tags, and each of its calls blocks the lane until the other rank makes the matching one. So a message is
offered first, and once a receive has taken it the two ranks agree when to enqueue it. A rank makes one such agreement
at a time. All lanes then have their transfers in one order, so they cannot wait for one another in a cycle.
"""

from __future__ import annotations

import time
from collections import deque
from typing import TYPE_CHECKING, Any

from grainflow_gpuworker.backends.base import Backend, order_of
from grainflow_gpuworker.gang import frames
from grainflow_gpuworker.gang.collectives import Collectives
from grainflow_gpuworker.gang.encoding import Packer
from grainflow_gpuworker.gang.exchange import LAST_PROBE_S, Exchange, Incoming, Outgoing, Receive
from grainflow_gpuworker.gang.links import Links
from grainflow_protocol import values
from grainflow_protocol.errors import DeviceError
from grainflow_protocol.transfer import addresses

if TYPE_CHECKING:
    from grainflow_gpuworker.backends.cuda.nccl import Nccl

# A send waits this long for its receive. Then it goes through the host if there is room, as on any other route.
WAIT_FOR_RECEIVE_S = 0.005


class NcclExchange(Exchange):
    nccl: Nccl

    def __init__(self, links: Links, size: int, packer: Packer, near: set[int]) -> None:
        super().__init__(links, size, packer, near)
        self.reductions = 0
        self.is_agreeing = False  # true while ranks agree on a reduction, which must not split a send from its receive
        self._may_stage: set[Outgoing] = set()
        self._ready: deque[Outgoing] = deque()
        self._proposed: Outgoing | None = None
        self._proposals: list[tuple[int, int, int]] = []  # source, number, reductions before it

    def _is_reserved(self, outgoing: Outgoing) -> bool:
        return outgoing.encoded.array is not None and outgoing.dest != self.rank and outgoing not in self._may_stage

    def _keep(self, outgoing: Outgoing) -> None:
        if self._is_reserved(outgoing):
            outgoing.encoded.array = outgoing.encoded.array.copy(order_of(outgoing.encoded.array))
        else:
            super()._keep(outgoing)

    def wait(self, request: Receive | Outgoing) -> None:
        if isinstance(request, Outgoing) and request.tag >= 0 and self._is_reserved(request):
            end_s = time.monotonic() + WAIT_FOR_RECEIVE_S
            while not request.is_done and (left_s := end_s - time.monotonic()) > 0:
                if self.links.has_input(left_s):
                    self.poll()
            self._allow_staging(request)
        super().wait(request)

    def test(self, request: Receive | Outgoing) -> bool:
        self.poll()
        if isinstance(request, Outgoing):
            self._allow_staging(request)
        return super().test(request)

    def _allow_staging(self, outgoing: Outgoing) -> None:
        peer = self.peers[outgoing.dest]
        if outgoing.number in peer.offers:
            self._may_stage = {each for each in peer.offers.values() if each.number <= outgoing.number}
            self._release_what_fits(peer)

    def _ask_for(self, message: Incoming, receive: Receive) -> None:
        is_for_device = receive.sink is not None and receive.sink.is_on_device
        self.post(message.source, frames.head(frames.GO, message.number, is_for_device))

    def _read_control(self, source: int, kind: int, first: int, second: int) -> None:
        offer = self.peers[source].offers.get(first)
        if kind == frames.GO and second and offer and offer.encoded.array is not None and source != self.rank:
            self._release(offer)
            if not self.is_agreeing:
                self._ready.append(self._due.pop())
        elif kind == frames.PROPOSE:
            self._proposals.append((source, first, second))
            self.answer_proposals()
        elif kind in (frames.ACCEPT, frames.BUSY) and (outgoing := self._proposed) is not None:
            self._proposed = None
            if kind == frames.ACCEPT:
                self.nccl.send(outgoing.encoded.array, source)
                outgoing.finish()
            else:
                self._ready.append(outgoing)
            self.answer_proposals()
        super()._read_control(source, kind, first, second)

    def answer_proposals(self) -> None:
        proposals, self._proposals = self._proposals, []
        for source, number, reductions in proposals:
            if reductions > self.reductions or (self._proposed is not None and source < self.rank):
                self._proposals.append((source, number, reductions))
            elif self._proposed is not None:  # a rank defers only to higher ones, so no cycle can form
                self.post(source, frames.head(frames.BUSY))
            else:
                message = self.peers[source].arriving.pop(number)
                assert message.receive is not None and message.receive.sink is not None
                self.post(source, frames.head(frames.ACCEPT))  # first, as NCCL's first call blocks for the peer
                self.nccl.receive(message.receive.sink.target, source, message.receive.stream)
                self._arrived(message, message.receive)

    def _has_work(self) -> bool:
        return bool(self._due or self._ready)

    def _flush(self) -> None:
        try:
            while self._has_work():
                super()._flush()
                if self._ready:
                    self._propose(self._ready.popleft())
        except BaseException as error:
            self.links.fail(error)  # the other rank's lane may be waiting for this one

    def _propose(self, outgoing: Outgoing) -> None:
        self._proposed, ping_s = outgoing, time.monotonic() + LAST_PROBE_S
        self.post(outgoing.dest, frames.head(frames.PROPOSE, outgoing.number, self.reductions))
        while self._proposed is not None:
            if (frame := self.links.take()) is not None:
                self._read(frame)
            if time.monotonic() > ping_s:
                self.links.ping([outgoing.dest])
                ping_s += LAST_PROBE_S


class NcclCollectives(Collectives):
    exchange: NcclExchange

    def open(self, backend: Backend) -> None:
        """Start NCCL. Unless each rank has NCCL and a GPU of its own, all raise the same `DeviceError`."""
        try:
            nccl = self.exchange.nccl = backend.nccl()
            own = "", f"{addresses.machine()} {nccl.bus_id}"
        except DeviceError as error:
            own = str(error), ""
        problems, places = zip(*self.allgather(own), strict=True)
        for rank, problem in enumerate(problems):
            if problem:
                raise DeviceError(f'rank {rank} cannot take route="nccl": {problem}')
            if (first := places.index(places[rank])) != rank:
                raise DeviceError(f'ranks {first} and {rank} share a GPU, and route="nccl" needs one for each')
        links = self.exchange.links
        nccl.start(self.size, self.rank, self.bcast(self.rank or nccl.new_id(), 0), links)

    def finish(self) -> None:
        super().finish()
        self.exchange.nccl.drain()
        self.exchange.links.check()  # an aborted transfer also ends, but leaves rubbish in its array

    def reduce_in_parts(self, array: Any, op: str, tag: int) -> Any:
        exchange = self.exchange
        is_able = values.is_device_array(array) and exchange.nccl.can_reduce(array.dtype, op)
        exchange.is_agreeing = True  # the ranks must agree first, or NCCL would wait for ever
        are_able = all(self.share(is_able, is_able, tag))
        total = exchange.nccl.allreduce(array, op) if are_able else None
        exchange.is_agreeing = False
        exchange.reductions += 1
        exchange.answer_proposals()
        return total if are_able else super().reduce_in_parts(array, op, tag)
