"""Finds the cluster that a client's arguments mean, starting one if need be, and owns the connection to it."""

from __future__ import annotations

import contextlib
import threading
import time
import warnings
import weakref
from typing import TYPE_CHECKING

from grainflow import options
from grainflow.calls.status import StatusCall
from grainflow.cluster import LocalCluster
from grainflow.engine.connection import Connection
from grainflow.engine.warnings import log
from grainflow.shipping.environment import Env, chosen_env
from grainflow.shipping.variables import Variables
from grainflow_protocol import settings
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire import keys

if TYPE_CHECKING:
    from grainflow.ssh.cluster import Route, SSHCluster
    from grainflow.ssh.names import Hosts


class Session:
    def __init__(
        self,
        address: str | LocalCluster | SSHCluster | None,
        token: str | None,
        timeout: float,
        insecure: bool | None,
        reconnect_timeout: float = 0,
        *,
        variables: Variables | None = None,
        env: Env = "workers",
        is_async: bool = False,
        hosts: Hosts | None = None,
    ) -> None:
        """Blocks until the broker has answered."""
        timeout_s = options.seconds("connect_timeout", timeout)
        reconnect_s = options.seconds("reconnect_timeout", reconnect_timeout)
        if insecure is None:
            insecure = settings.switch_from_environment("GRAINFLOW_INSECURE")
        insecure = options.switch("insecure", insecure)
        if isinstance(address, LocalCluster):
            address._check_open()
        elif isinstance(address, int | list | tuple):
            meant = f"gf.LocalCluster({address})" if isinstance(address, int) else f"hosts={address!r}"
            raise TypeError(f"the address must be text, not {type(address).__name__}: did you mean to pass {meant}?")
        setting = "the address"
        if address is None and hosts is None and (address := settings.variable("GRAINFLOW_ADDRESS") or None):
            setting = "GRAINFLOW_ADDRESS"
        is_ssh = _is_over_ssh(address, hosts, setting)
        spec = chosen_env(env, "mine" if is_ssh else "workers")
        route, is_own = _route_for(address, hosts) if is_ssh else (None, False)
        embedded: LocalCluster | Route | None = LocalCluster() if address is None and not route else None
        self.cluster = next((each for each in (address, embedded) if isinstance(each, LocalCluster)), None)
        if route is not None:
            endpoint, token, insecure = route.address, route.token, False
            embedded = route if is_own else None
        else:
            endpoint = self.cluster.address if self.cluster else settings.parse_address(address, setting)  # type: ignore[arg-type]
        if insecure and endpoint.startswith("tcp://"):
            warnings.warn(keys.INSECURE_WARNING, RuntimeWarning, stacklevel=3)
        self.connection = Connection(
            endpoint,
            keys.keys_for(endpoint, token, insecure=insecure),
            timeout_s,
            reconnect_s,
            variables or Variables(),
            route=route,
            env=spec,
        )
        if route is not None:
            self.connection.why_no_workers, self.connection.expects_hosts = route.failure, route.is_starting
        if self.cluster is not None:
            self.connection.why_no_workers = self.cluster._why_no_workers
        self._embedded = embedded
        self._may_end_cluster = embedded is not None or not isinstance(address, str | None)
        self._finalizer = weakref.finalize(self, _close_dropped, self.connection, embedded)
        self._finalizer.atexit = False  # the embedded cluster stops by itself, and the broker sees the link drop
        try:
            StatusCall(self.connection).drive()
            if spec is not None:
                self.connection.check_environments("env=")
        except BaseException:
            self.close()
            raise
        self.connection.has_blocking_callers = not is_async

    def close(self) -> None:
        self._finalizer.detach()
        try:
            if self._may_end_cluster:
                self._let_grains_stop()
        finally:
            _close(self.connection, self._embedded)

    def _let_grains_stop(self) -> None:
        """The cluster may end with this client, so cancelled grains must first have their `cancel_grace`."""
        until_s = self.connection.cancel_jobs()
        with contextlib.suppress(GrainflowError):
            while (left_s := until_s - time.monotonic()) > 0:
                call = StatusCall(self.connection)
                if not call.drive(left_s) or all(worker.state != "busy" for worker in call.workers):
                    return
                time.sleep(call.tick_s)


def _is_over_ssh(address: object, hosts: Hosts | None, setting: str) -> bool:
    if address is not None and hosts is not None:
        raise ValueError("give an address or hosts, and not both")
    are_named = any(map(settings.variable, ("GRAINFLOW_HOSTS", "GRAINFLOW_HOSTS_FILE")))
    if are_named and setting == "GRAINFLOW_ADDRESS":
        log.warning("grainflow: GRAINFLOW_ADDRESS is set, so GRAINFLOW_HOSTS is not used")
    if address is None:
        return hosts is not None or are_named
    if isinstance(address, str):
        return settings.parse_address(address, setting).startswith("ssh://")
    return not isinstance(address, LocalCluster)


def _route_for(address: object, hosts: Hosts | None) -> tuple[Route | None, bool]:
    from grainflow.ssh.cluster import route_for

    return route_for(address, hosts)


def _close(connection: Connection, embedded: LocalCluster | Route | None) -> None:
    try:
        connection.close()
    finally:
        if embedded is not None:
            embedded.close()


def _close_dropped(connection: Connection, embedded: LocalCluster | Route | None) -> None:
    # The garbage collector may call this from a thread that holds the connection's lock.
    threading.Thread(target=_close, args=(connection, embedded), daemon=True).start()
