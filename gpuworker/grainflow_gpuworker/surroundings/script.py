"""Joins up the pieces of a script that reach a worker in separate pickles."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from grainflow_gpuworker.surroundings import children
from grainflow_gpuworker.surroundings.script_names import MAIN, ScriptModule, watch_loads
from grainflow_gpuworker.surroundings.setup_globals import SetupGlobals
from grainflow_protocol import broadcast

T = TypeVar("T")


class JobScript:
    """The part of its script that one job has brought."""

    def __init__(self, module: ScriptModule) -> None:
        self.module = module
        self.names: dict[str, Any] = {}  # the classes and functions that came with its function
        self._functions: list[FunctionType] = []  # these too, whatever their names
        self._is_loading = False
        self._setup_globals: SetupGlobals | None = None

    def load_program(self, load: Callable[[], T]) -> T:
        self._is_loading = True
        try:
            return load()
        finally:
            self._is_loading = False

    def run_setup(self, setup: Callable[[Any], Any], device: Any) -> Any:
        setup_globals = SetupGlobals(setup)
        state = setup(device)
        setup_globals.find_changes(self._functions)
        self._setup_globals = setup_globals
        return state

    def note(self, code: Any) -> None:
        """Call it with each function and class that is loaded by value."""
        if isinstance(code, FunctionType | type) and code.__module__ == MAIN and "<" not in code.__qualname__:
            self.module.__note__(code)
            if self._is_loading:
                self.names[code.__qualname__] = code
        if self._is_loading and type(code) is FunctionType:
            self._functions.append(code)
        # A broadcast value serves later jobs too, so it must hold nothing of this one.
        if self._setup_globals is not None and type(code) is FunctionType and not broadcast.is_loading.get():
            self._setup_globals.give_to(code)


class Scripts:
    def __init__(self, current: Callable[[], JobScript | None]) -> None:
        """`current` gives the script of the job that the calling thread is working for."""
        self._current = current
        self._own_main = sys.modules[MAIN]
        self._modules: dict[int, ScriptModule] = {}  # by client
        watch_loads(self._note)
        children.install()

    def for_job(self, client: int) -> JobScript:
        if client not in self._modules:
            self._modules[client] = ScriptModule(self._program_names)
        return JobScript(self._modules[client])

    def install(self, script: JobScript | None) -> None:
        sys.modules[MAIN] = self._own_main if script is None else script.module

    def forget(self, client: int | None) -> None:
        """Forget a client that has gone, or with `None` every client."""
        for each in list(self._modules) if client is None else [client]:
            self._modules.pop(each, None)

    def _note(self, code: Any) -> None:
        if (script := self._current()) is not None:
            script.note(code)

    def _program_names(self) -> dict[str, Any]:
        return {} if (script := self._current()) is None else script.names
