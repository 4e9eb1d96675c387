"""Warnings that arise under the client's lock. They are logged after it, since a log handler may be slow."""

from __future__ import annotations

import logging
import threading
from collections import deque

log = logging.getLogger("grainflow")


class PendingWarnings:
    def __init__(self) -> None:
        self.pending: deque[tuple[int, str]] = deque()
        self._logging = threading.RLock()
        self._is_logging = False

    def add(self, text: str, level: int = logging.WARNING) -> None:
        self.pending.append((level, text))

    def log_all(self) -> None:
        """Each stays pending until it is logged, so that a call returns only after the warnings that came before."""
        with self._logging:
            if self._is_logging:  # a handler is using the client
                return
            self._is_logging = True
            try:
                while self.pending:
                    try:
                        log.log(self.pending[0][0], "grainflow: %s", self.pending[0][1])
                    finally:
                        self.pending.popleft()
            finally:
                self._is_logging = False
