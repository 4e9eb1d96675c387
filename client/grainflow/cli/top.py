"""`grainflow top`: `status`, live."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from grainflow.calls.status import StatusCall
from grainflow.cli.status import TIMEOUT_S
from grainflow.display.figures import duration, rate
from grainflow.display.status import overview
from grainflow.session import Session
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.wire.messages import Status, plain_text

_STEP_S = 0.1
_LATE_S = 1.0


class _Watch:
    """Keeps the latest status. It outlasts a broker that goes away, and never waits for one."""

    def __init__(self, session: Session, interval_s: float) -> None:
        self.status = Status(0, [], [])
        self._session, self._interval_s = session, interval_s
        self._call: StatusCall | None = None
        self._asked_s = self._heard_s = time.monotonic() - interval_s
        self._refusal = ""

    def step(self) -> bool:
        """Returns whether there is a new status."""
        if self._call is None:
            if time.monotonic() < self._asked_s + self._interval_s:
                return False
            self._call, self._asked_s = StatusCall(self._session.connection), time.monotonic()
        try:
            if not self._call.drive(_STEP_S):
                return False
        except GrainflowError as error:
            self._call, self._refusal = None, plain_text(str(error), 2000)
            return False
        self.status, self._call, self._heard_s, self._refusal = self._call.status, None, time.monotonic(), ""
        return True

    def trouble(self) -> str:
        silent_s = time.monotonic() - self._heard_s
        if silent_s < self._interval_s + _LATE_S:
            return ""
        return f"No answer for {duration(int(silent_s))}; still trying. {self._refusal}"

    def screen(self, width: int, height: int | None) -> RenderableType:
        status, address = self.status, self._session.connection.address
        speed = rate(sum(worker.grains_per_second for worker in status.workers))
        figures = f"workers: {len(status.workers)}  jobs: {len(status.jobs)}  grains/s: {speed}"
        title = Text.assemble((address, "bold"), f"  {time.strftime('%X')}  {figures}", no_wrap=True)
        if height is not None:
            title.append("  q quits", "dim")
        body = overview(status, address, width, None if height is None else height - 2)
        return Group(title, Text(self.trouble(), "bold red", no_wrap=height is not None), body)


def run(address: str, insecure: bool, interval_s: float) -> None:
    session = Session(address, None, TIMEOUT_S, insecure)
    logging.getLogger("grainflow").setLevel(logging.ERROR)  # the screen shows the error
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    console = Console(markup=False, highlight=False, emoji=False)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            show = _fill_screen if console.is_terminal and not console.is_dumb_terminal else _print_in_turn
            show(_Watch(session, interval_s), console)
    finally:
        session.close()


def _fill_screen(watch: _Watch, console: Console) -> None:
    shown: object = None
    with _keys() as read_key, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            if watch.step() or shown != (console.size, watch.trouble()):
                shown = console.size, watch.trouble()
                live.update(watch.screen(*console.size), refresh=True)
            if "q" in read_key().lower():
                return


def _print_in_turn(watch: _Watch, console: Console) -> None:
    console.width = 2000
    was_well = True
    while True:
        if watch.step():
            console.print(watch.screen(console.width, None), "")
        if (trouble := watch.trouble()) and was_well:
            console.print(trouble)
        was_well = not trouble
        time.sleep(_STEP_S)


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[], str]]:
    """Gives a function that waits a step for keys. Where they cannot be read, Ctrl-C still quits."""

    def sleep() -> str:
        time.sleep(_STEP_S)
        return ""

    def read() -> str:
        if not select.select([0], [], [], _STEP_S)[0]:
            return ""
        return os.read(0, 64).decode(errors="replace") or "q"

    if sys.platform == "win32" or not os.isatty(0):
        yield sleep
        return
    import termios
    import tty

    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield read
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)
