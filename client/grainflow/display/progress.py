"""Progress bars, in a terminal or a notebook."""

from __future__ import annotations

import importlib
import sys
import threading
import time
from typing import Any, Protocol

from grainflow.display.figures import duration
from grainflow.display.markup import as_html
from grainflow_protocol.wire.messages import plain_text

_NOTEBOOK_REFRESH_S = 0.2


class Bar(Protocol):
    def update(self, done: int, total: int | None, report: str) -> None: ...

    def close(self) -> None: ...


def open_bar(name: str, *, is_asked_for: bool) -> Bar | None:
    """A bar that nobody asked for shows only where a person is watching, and leaves no trace."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        return _NotebookBar(name, is_asked_for)
    if is_asked_for or (sys.stderr is not None and sys.stderr.isatty()):
        return _TerminalBar(name, is_asked_for)
    return None


class _NotebookBar:
    def __init__(self, name: str, stays: bool) -> None:
        self._name, self._stays = name, stays
        self._first: tuple[int, float] | None = None  # the first count above zero, and when it was seen
        self._done, self._total = 0, 0
        self._report = ""
        self._shown_s = 0.0
        display = importlib.import_module("IPython.display").display
        self._output = display(self._bundle(), raw=True, display_id=True)

    def _bundle(self) -> dict[str, str]:
        count = f"{self._done:,}/{self._total:,}" if self._total else f"{self._done:,}"
        amount = f' value="{self._done}" max="{self._total}"' if self._total else ""
        if self._first and self._first[0] < self._done < self._total:
            pace_s = (time.monotonic() - self._first[1]) / (self._done - self._first[0])
            count += f", {duration(pace_s * (self._total - self._done))} left"
        count = f"{count}  {self._report}".rstrip()
        return {
            "text/html": f"{as_html(self._name)} <progress{amount}></progress> {as_html(count)}",
            "text/plain": f"{self._name} {count}",
        }

    def update(self, done: int, total: int | None, report: str) -> None:
        self._done, self._total, self._report = done, total or 0, plain_text(report)
        if done and self._first is None:
            self._first = done, time.monotonic()
        if time.monotonic() - self._shown_s > _NOTEBOOK_REFRESH_S:
            self._shown_s = time.monotonic()
            self._output.update(self._bundle(), raw=True)

    def close(self) -> None:
        self._output.update(self._bundle() if self._stays else {"text/plain": ""}, raw=True)


class _TerminalBar:
    """Calls that overlap share one live display."""

    _lock = threading.RLock()
    _shared: Any = None

    def __init__(self, name: str, stays: bool) -> None:
        self._stays = stays
        with self._lock:
            _TerminalBar._shared = self._progress = _TerminalBar._shared or _start_display()
            self._task = self._progress.add_task(name, total=None, report="")

    def update(self, done: int, total: int | None, report: str) -> None:
        self._progress.update(self._task, completed=done, total=total, report=plain_text(report))

    def close(self) -> None:
        with self._lock:
            progress = self._progress
            if self._stays:
                progress.console.print(progress.make_tasks_table([t for t in progress.tasks if t.id == self._task]))
            progress.remove_task(self._task)
            if not progress.tasks:
                progress.live.stop()
                _TerminalBar._shared = None


def _start_display() -> Any:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
    from rich.table import Column

    rest_of_line = Column(ratio=1, no_wrap=True)  # so a long report is cut, and not the bar or the count
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(24),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[report]}", style="dim", markup=False, table_column=rest_of_line),
        expand=True,
        console=Console(stderr=True),
        transient=True,
        # Prints go above the bar only if they were headed for the terminal anyway.
        redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
    )
    progress.start()
    return progress
