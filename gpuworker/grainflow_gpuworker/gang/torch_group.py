"""Sets the variables that `torch.distributed.init_process_group()` reads, as torchrun does. It imports no PyTorch."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence

from grainflow_protocol.settings import host_and_port, is_loopback_host
from grainflow_protocol.transfer import addresses
from grainflow_protocol.transfer.gate import Card

_LOOPBACK = "127.0.0.1"


class RankCard(Card):
    namespace: str = ""  # the rank's network namespace
    store_port: int = 0


def reserve_port() -> socket.socket:
    """Rank 0's store can listen on this socket's port, and Linux gives it to nobody else meanwhile."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder


@contextlib.contextmanager
def variables_for(rank: int, cards: Sequence[RankCard], broker_address: str) -> Iterator[None]:
    """Have them set meanwhile. An interface that the user has named stays."""
    ours = cards[rank].namespace
    hosts = [_LOOPBACK if card.namespace == ours else _host_of(card, broker_address) for card in cards]
    # Each worker sees only its own GPU, so every rank is the first on a machine of its own.
    wanted: dict[str, object] = {"RANK": rank, "WORLD_SIZE": len(cards), "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    wanted |= {"MASTER_ADDR": hosts[0], "MASTER_PORT": cards[0].store_port}
    # Left alone, Gloo offers the others what the host's name resolves to, which is often a loopback address.
    if interface := _interface_to(next((host for host in hosts if host != _LOOPBACK), _LOOPBACK)):
        names = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
        wanted |= {name: value for name, value in names.items() if name not in os.environ}
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update({name: str(value) for name, value in wanted.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def destroy() -> None:
    """End any process group, so that the next gang can make its own."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


def _host_of(card: Card, broker_address: str) -> str:
    """A rank that offers no address that others can use has most likely reached the broker on its own machine."""
    address = card.address if card.address.startswith("tcp://") and not card.network else broker_address
    return host_and_port(address)[0] if address.startswith("tcp://") else _LOOPBACK


def _interface_to(host: str) -> str | None:
    if is_loopback_host(host):
        return "lo"
    import psutil

    with contextlib.suppress(OSError):
        own = addresses.facing(addresses.tcp(host, 1))
        return next(
            (name for name, found in psutil.net_if_addrs().items() if own in (it.address for it in found)), None
        )
    return None
