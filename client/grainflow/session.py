"""Finds the cluster that a client's arguments mean, starting one if need be, and owns the connection to it."""

from __future__ import annotations

import threading
import warnings
import weakref

from grainflow import options
from grainflow.calls.status import StatusCall
from grainflow.cluster import LocalCluster
from grainflow.engine.connection import Connection
from grainflow.shipping.variables import Variables
from grainflow_protocol import settings
from grainflow_protocol.wire import keys


class Session:
    def __init__(
        self,
        address: str | LocalCluster | None,
        token: str | None,
        timeout: float,
        insecure: bool | None,
        reconnect_timeout: float = 0,
        *,
        variables: Variables | None = None,
        is_async: bool = False,
    ) -> None:
        """Blocks until the broker has answered."""
        timeout_s = options.seconds("connect_timeout", timeout)
        reconnect_s = options.seconds("reconnect_timeout", reconnect_timeout)
        if insecure is None:
            insecure = settings.switch_from_environment("GRAINFLOW_INSECURE")
        insecure = options.switch("insecure", insecure)
        if isinstance(address, LocalCluster):
            address._check_open()
        setting = "the address"
        if address is None and (address := settings.variable("GRAINFLOW_ADDRESS") or None):
            setting = "GRAINFLOW_ADDRESS"
        embedded = LocalCluster() if address is None else None
        self.cluster = address if isinstance(address, LocalCluster) else embedded
        endpoint = self.cluster.address if self.cluster else settings.parse_address(address, setting)  # type: ignore[arg-type]
        if insecure and endpoint.startswith("tcp://"):
            warnings.warn(keys.INSECURE_WARNING, RuntimeWarning, stacklevel=3)
        self.connection = Connection(
            endpoint,
            keys.keys_for(endpoint, token, insecure=insecure),
            timeout_s,
            reconnect_s,
            variables or Variables(),
        )
        if self.cluster is not None:
            self.connection.why_no_workers = self.cluster._why_no_workers
        self._embedded = embedded
        self._finalizer = weakref.finalize(self, _close_dropped, self.connection, embedded)
        self._finalizer.atexit = False  # the embedded cluster stops by itself, and the broker sees the link drop
        try:
            StatusCall(self.connection).drive()
        except BaseException:
            self.close()
            raise
        self.connection.has_blocking_callers = not is_async

    def close(self) -> None:
        self._finalizer.detach()
        _close(self.connection, self._embedded)


def _close(connection: Connection, embedded: LocalCluster | None) -> None:
    try:
        connection.close()
    finally:
        if embedded is not None:
            embedded.close()


def _close_dropped(connection: Connection, embedded: LocalCluster | None) -> None:
    # The garbage collector may call this from a thread that holds the connection's lock.
    threading.Thread(target=_close, args=(connection, embedded), daemon=True).start()
