"""The direct links of one process, by the id of the other end. They cost nothing until the first is wanted."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Container
from typing import TYPE_CHECKING

import zmq

from grainflow_protocol.transfer.interfaces import LinkListener
from grainflow_protocol.wire.dialer import Dialer
from grainflow_protocol.wire.link import NO_PAYLOAD, Payload
from grainflow_protocol.wire.messages import Introduce, Message

if TYPE_CHECKING:
    from grainflow_protocol.transfer.switchboard import Switchboard

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 120.0
_SPARE_DESCRIPTORS = 64  # a switchboard takes up to about 40, and each of its links 3


class DirectLinks:
    """Use it under the same lock as its dialer, and call `tick` a few times a second while `is_active`.

    `mode` is as `settings.direct_mode` gives it, and `listen` is "auto", "off" or a host.
    """

    listener: LinkListener

    def __init__(self, dialer: Dialer, mode: str, listen: str = "auto", *, is_client: bool) -> None:
        self._dialer, self._mode, self._listen, self._is_client = dialer, mode, listen, is_client
        self._board: Switchboard | None = None
        self._pauses: dict[int, tuple[float, float]] = {}  # by client: the latest pause, and what is left of it

    @property
    def is_active(self) -> bool:
        return self._board is not None or bool(self._pauses)

    def _opened(self) -> Switchboard | None:
        """The switchboard, if it may make another link."""
        if self._mode == "off" or not _has_spare_descriptors():
            return None
        if self._board is None:
            from grainflow_protocol.transfer.switchboard import Switchboard

            shares = self._mode == "auto"
            try:
                board = Switchboard(self._dialer, self.listener, self._listen, is_client=self._is_client, shares=shares)
            except (OSError, zmq.ZMQError):  # the relay still works
                return None
            self._board = board
            self._dialer.serve_too(board)
        self._ask_for_serve()
        return self._board

    def _ask_for_serve(self) -> None:
        """Any use of the socket may swallow the edge on its descriptor, so a `serve` must follow."""
        self._dialer.is_flushed = False
        if self._board is not None:
            self._board.is_due = True

    def connect(self, client: int) -> bool:
        """Have a worker link to a client, unless that failed a moment ago. Returns whether it is up or on its way."""
        if self._pauses.get(client, (0, 0))[1] > 0 or (board := self._opened()) is None:
            return False
        if not board.has(client):
            board.connect(client)
        return True

    def introduced(self, message: Introduce) -> None:
        if (self._is_client or self._board is not None) and (board := self._opened()) is not None:
            board.introduced(message)

    def is_up(self, peer: int) -> bool:
        return self._board is not None and self._board.is_up(peer)

    def send(self, peer: int, message: Message, payload: Payload = NO_PAYLOAD) -> None:
        """Queue a message on a link that is up."""
        assert self._board is not None
        self._ask_for_serve()
        self._board.send(peer, message, payload)

    def drop(self, peer: int | None = None) -> None:
        """Drop one link, or all, and forget any failure."""
        self._pauses = {} if peer is None else {id: pause for id, pause in self._pauses.items() if id != peer}
        if self._board is not None:
            self._ask_for_serve()
            if peer is None:
                self._board.drop_all()
            else:
                self._board.drop(peer)

    def close(self) -> None:
        if (board := self._board) is not None:
            board.drop_all()
            self._board = None
            self._dialer.serve_too(None)
            board.close()

    def tick(self, elapsed_s: float, awaited: Container[int] = ()) -> None:
        """`awaited` are the clients that owe this worker an answer."""
        self._pauses = {
            client: (pause_s, left_s - elapsed_s)
            for client, (pause_s, left_s) in self._pauses.items()
            if left_s > -_LONGEST_PAUSE_S  # an old failure does not lengthen the next pause
        }
        if self._board is not None and self._board.is_empty:
            self.close()
        elif self._board is not None:
            self._ask_for_serve()
            self._board.tick(elapsed_s, awaited, self.give_up)

    def give_up(self, client: int) -> None:
        """Drop a link that does not work, and make no other for a while, which is longer each time."""
        pause_s = min(2 * self._pauses[client][0], _LONGEST_PAUSE_S) if client in self._pauses else _FIRST_PAUSE_S
        self._pauses[client] = pause_s, pause_s
        if self._board is not None:
            self._ask_for_serve()
            self._board.drop(client)


def _has_spare_descriptors() -> bool:
    """libzmq aborts the process if it finds none for its threads, and the user's code needs some too."""
    if sys.platform == "win32":
        return True
    try:
        return not 0 < os.sysconf("SC_OPEN_MAX") < len(os.listdir("/dev/fd")) + _SPARE_DESCRIPTORS
    except OSError as error:
        return error.errno != errno.EMFILE
