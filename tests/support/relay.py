"""A loopback TCP relay that can cut, slow and record the links through it."""

import contextlib
import select
import socket
import threading
import time

from grainflow_protocol.settings import host_and_port


class Relay:
    """Peers dial `address` in place of `target`. `bytes_per_s` applies to each link, each way."""

    def __init__(self, target, bytes_per_s=None):
        self.bytes_per_s = bytes_per_s
        self.recorded = bytearray()
        self.link_count = 0
        self._target = host_and_port(target)
        self._is_whole = threading.Event()
        self._is_whole.set()
        self._is_accepting = threading.Event()
        self._is_accepting.set()
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def cut(self):
        """Pass nothing, not even a hang-up, as a pulled cable does."""
        self._is_whole.clear()

    def heal(self):
        self._is_whole.set()

    def hang_up(self):
        """Close every link, as a proxy that restarts does."""
        for end in self._sockets.copy():
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def stop_accepting(self):
        self._listener.listen(0)
        self._is_accepting.clear()

    def accept_again(self):
        self._listener.listen()
        self._is_accepting.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while select.select([self._listener], [], []) and self._is_accepting.wait():
                near, _ = self._listener.accept()
                self._sockets.append(near)
                threading.Thread(target=self._join, args=(near,), daemon=True).start()

    def _join(self, near):
        self._is_whole.wait()
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._sockets.append(far)
            self.link_count += 1
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self._pass, args=(far, near), daemon=True)
            back.start()
            self._pass(near, far)
            back.join()

    def _pass(self, source, sink):
        due_s = 0.0
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self._is_whole.wait()
                self.recorded += data
                sink.sendall(data)
                if rate := self.bytes_per_s:
                    # Sleeps stretch on a busy machine, so the next ones make up for that.
                    due_s = max(due_s, time.monotonic() - 0.02) + len(data) / rate
                    time.sleep(max(due_s - time.monotonic(), 0.0))
        self._is_whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._is_accepting.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        self._listener.close()
        self.hang_up()
        self.heal()
