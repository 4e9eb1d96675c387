"""All that a worker holds for one gang. Nothing in it outlives the gang, so nothing stale reaches the next."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import asdict

from grainflow_gpuworker.backends.base import Backend
from grainflow_gpuworker.gang.collectives import Collectives
from grainflow_gpuworker.gang.comm import GangComm
from grainflow_gpuworker.gang.encoding import Packer
from grainflow_gpuworker.gang.exchange import Exchange
from grainflow_gpuworker.gang.links import Links
from grainflow_gpuworker.gang.nccl import NcclCollectives, NcclExchange
from grainflow_gpuworker.gang.rendezvous import Rendezvous
from grainflow_gpuworker.gang.torch_group import RankCard
from grainflow_protocol.comm import Comm, CommError
from grainflow_protocol.transfer import addresses
from grainflow_protocol.wire import sockets
from grainflow_protocol.wire.keys import Keys


class Endpoint:
    """One rank's end of a gang. Create it, exchange `card`s through the broker, `connect`, run the rank, and `finish`.

    `relay(dest, frame)` must send a frame to a rank through the broker, in order. It may wait for the network.
    """

    def __init__(
        self,
        broker_address: str,
        keys: Keys | None,
        relay: Callable[[int, bytes], None],
        listen: str = addresses.AUTO,
        advertise: str | None = None,
        silence_s: float = sockets.SILENCE_S,
        store_port: int = 0,
    ) -> None:
        self._links = Links(relay, silence_s)
        self._is_encrypted = keys is not None
        self._in_use = threading.Lock()
        self._collectives: Collectives | None = None
        try:
            self._rendezvous = Rendezvous(self._links, broker_address, keys, listen, advertise)
        except BaseException:
            self.close()
            raise
        self.cards: list[RankCard] = []  # of all the ranks, once it is connected
        extra: dict[str, Any] = {"namespace": addresses.network(), "store_port": store_port}
        self.card = msgspec.msgpack.encode(RankCard(**asdict(self._rendezvous.card), **extra))

    def connect(
        self, rank: int, cards: Sequence[bytes], weights: Sequence[float], backend: Backend, route: str = "staged"
    ) -> Comm:
        """Connect to the other ranks, and return the `Comm`. Every rank calls this on its own thread at once."""
        links = self._links
        with self._in_use:
            links.check()
            links.rank = rank
            known = self.cards = [msgspec.msgpack.decode(card, type=RankCard) for card in cards]
            self._rendezvous.connect(known, relay_all=route == "relay")
            near = {peer for peer in links.identities if known[peer].machine == known[rank].machine}
            arguments = links, len(cards), Packer(backend), set() if self._is_encrypted else near
            is_uniform = len({card.architecture for card in known}) == 1
            if route == "nccl":
                self._collectives = collectives = NcclCollectives(NcclExchange(*arguments), is_uniform)
                collectives.open(backend)
            else:
                self._collectives = Collectives(Exchange(*arguments), is_uniform)
            if route == "staged" and len(links.identities) < len(cards) - 1:
                route = "relay"
        return GangComm(self._collectives, weights, route, self._in_use)

    def finish(self) -> None:
        """Wait until every rank has returned. Call it on the rank's thread, after its function."""
        assert self._collectives is not None
        if not self._in_use.acquire(False):
            self._links.fail(CommError("a rank returned while another of its threads was using its Comm"))
        try:
            self._links.check()
            self._collectives.finish()
        finally:
            self._in_use.release()

    def deliver(self, source: int, frame: bytes) -> None:
        """Take a frame that the broker has relayed. Any thread may call this."""
        self._links.deliver(source, frame)

    def abort(self, error: BaseException) -> None:
        """Make the call under way, and every later one, raise `error`. Any thread may call this."""
        self._links.abort(error)

    def close(self) -> None:
        """Close the links. Call it once the whole gang has ended, or this rank's last frames could be lost."""
        self.abort(CommError("this gang has ended"))
        with self._in_use:
            self._links.close()
            self._collectives = None
