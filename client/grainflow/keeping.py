"""`gf.keep`. Checkpoints hold the name of `Kept`, so it must not move."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import os
import re
import reprlib
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, overload

import cloudpickle

from grainflow import options as checks
from grainflow.journal.contents import Contents
from grainflow.journal.fingerprint import Fingerprinter, digest_of
from grainflow_protocol import classes, current, payloads, settings
from grainflow_protocol.broadcast import Broadcast
from grainflow_protocol.files.inputs import File
from grainflow_protocol.grain import Device
from grainflow_protocol.script.keeping import Request
from grainflow_protocol.wire.messages import plain_text

P = ParamSpec("P")
R = TypeVar("R")
Idle = float | str | timedelta | None

_PLAIN = frozenset({str, int, bool, bytes, type(None)})
_REMEMBERED_CALLS = 256
_SECRET_NAME = re.compile("token(?!iz)|key|secret|passw|auth|credential", re.IGNORECASE)


@overload
def keep(fn: Callable[P, R], /, *, idle: Idle = "5m") -> Kept[P, R]: ...
@overload
def keep(*, idle: Idle = "5m") -> Callable[[Callable[P, R]], Kept[P, R]]: ...
def keep(fn: Any = None, /, *, idle: Idle = "5m") -> Any:
    """A decorator: the function runs once per worker for given arguments, and its value lasts across jobs and runs.

    The value is dropped once no job has used it for `idle`, given as seconds or as text such as `"10m"`, or sooner if
    memory is short. `None` is no limit. A change to the function, or to what it captures or imports, loads it afresh.
    In a plain loop it is an ordinary cache. `cache_clear()` drops its values in the process that calls it.
    """
    if idle is None or idle == math.inf:
        idle_s = math.inf
    else:
        idle_s = checks.seconds("idle", settings.parse_duration(idle, "idle") if isinstance(idle, str) else idle)
    if isinstance(fn, str | int | float | timedelta):
        raise TypeError(f"gf.keep takes the function itself, and the time by name: @gf.keep(idle={fn!r})")
    if fn is None:
        return functools.partial(keep, idle=idle)
    if inspect.isgeneratorfunction(fn):
        raise TypeError(f"{fn.__name__} is a generator, which only the first caller could use: return a list")
    return Kept(checks.function("the function under gf.keep", fn), idle_s)


class _Loaded(NamedTuple):
    """A value, and the other ways in which a `setup` hands things over."""

    value: Any
    assigned: dict[str, Any]  # globals
    state: tuple[Any, ...]  # the device's, if that was set


class Kept(payloads.Referenced, Generic[P, R]):
    """A function under `gf.keep`."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[P, R], idle_s: float) -> None:
        self.__setstate__((function, idle_s))

    def __setstate__(self, state: tuple[Callable[P, R], float]) -> None:
        self._function, self._idle_s = state
        named = self._function if hasattr(self._function, "__qualname__") else type(self._function)
        functools.update_wrapper(self, named, updated=())
        self.__wrapped__ = self._function
        self._code: tuple[bytes, _Fingerprinter] | None = None
        self._requests: dict[Hashable, Request] = {}
        self._values: dict[bytes, R] = {}  # outside a worker, and in a grain's child process
        self._instances: dict[int, bytes] = {}  # as a method: by id, what each instance was like at its first call
        self._lock = threading.RLock()

    def __reduce__(self) -> Any:
        """By name if workers can import it, as a function is. The state comes last, since it may refer to this."""
        found = cloudpickle.cloudpickle._lookup_module_and_qualname(self, self.__qualname__)
        if found is not None and cloudpickle.cloudpickle._should_pickle_by_reference(found[0]):
            return self.__qualname__
        return object.__new__, (Kept,), (self._function, self._idle_s)

    @property
    def name(self) -> str:
        return plain_text(f"{self.__module__}.{self.__qualname__}")

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._get(self._request(args, kwargs), args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self._call_method, instance)

    def _call_method(self, instance: object, /, *args: Any, **kwargs: Any) -> R:
        """An object that counts its calls must not load afresh for each."""
        request = self._new_request((instance, *args), kwargs, is_method=True)
        return self._get(request, (instance, *args), kwargs)

    def _get(self, request: Request, args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        load = functools.partial(self._load, args, kwargs)
        label = functools.partial(self._label, args, kwargs)
        if current.kept_values is not None and (loaded := current.kept_values.get(request, load, label)) is not None:
            self._scope.update(loaded.assigned)
            if loaded.state:
                current.device().state = loaded.state[0]
            value: R = loaded.value
            return value
        with self._lock:
            if request.arguments not in self._values:
                self._values[request.arguments] = self._function(*args, **kwargs)
            return self._values[request.arguments]

    @property
    def _scope(self) -> dict[str, Any]:
        """The function's globals, if each job brings its own copy of them. Those of a module stay with the value."""
        scope: dict[str, Any] = getattr(self._function, "__globals__", {})
        return {} if "__spec__" in scope else scope

    def _load(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Loaded:
        device, scope = current.device(), self._scope
        state, before = device.state, scope.copy()
        value = self._function(*args, **kwargs)
        assigned = {name: it for name, it in scope.items() if before.get(name, before) is not it and name[:2] != "__"}
        return _Loaded(value, assigned, () if device.state is state else (device.state,))

    def _label(self, args: tuple[Any, ...], kwargs: dict[str, Any], sent: Iterable[bytes | None]) -> str:
        """The call as `status` shows it to everyone, given the values of the job's variables."""
        try:
            names = list(inspect.signature(self._function, follow_wrapped=False).parameters)
        except (TypeError, ValueError):
            names = []
        private = (value for name, value in os.environb.items() if _SECRET_NAME.search(os.fsdecode(name)))
        secrets = [b"://", *filter(None, (*sent, *private))]  # a URL may hold a password
        show = functools.partial(_shown, secrets)
        by_position = map(show, itertools.chain(names, itertools.repeat("")), args)
        by_name = (f"{name}={show(name, value)}" for name, value in kwargs.items())
        return f"{self.__name__}({', '.join([*by_position, *by_name])})"

    def __repr__(self) -> str:
        return f"<kept function {self.__qualname__}>"

    def cache_clear(self) -> None:
        """Drop this function's values in the calling process, which may be a worker."""
        self._values = {}
        if current.kept_values is not None:
            current.kept_values.clear(self.name)

    def _request(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        given = *args, *kwargs.values()
        if not _PLAIN.issuperset(kinds := tuple(map(type, given))):
            return self._new_request(args, kwargs)
        if (request := self._requests.get(key := (given, kinds, *kwargs))) is None:
            if len(self._requests) >= _REMEMBERED_CALLS:
                self._requests = {}
            request = self._requests[key] = self._new_request(args, kwargs)
        return request

    def _new_request(self, args: tuple[Any, ...], kwargs: dict[str, Any], *, is_method: bool = False) -> Request:
        with self._lock:
            if self._code is None:  # before the first call, which may change what the function has captured
                captured = _Fingerprinter()
                self._code = captured.of(self._function) if current.is_worker() else b"", captured
        code, captured = self._code
        given = _Fingerprinter()
        compared = ((type(args[0]), self._as_first_seen(args[0])), *args[1:]) if is_method else args
        arguments = given.of(_bound(self._function, compared, kwargs))
        if given.unknown:
            raise TypeError(
                f"{self.__name__} is under gf.keep, which tells calls apart by their arguments, "
                f"and it cannot compare {min(given.unknown)}: pass names and numbers"
            )
        modules = frozenset(name.partition(".")[0] for name in captured.uses.modules | given.uses.modules)
        if "__spec__" in getattr(self._function, "__globals__", ()):  # it came with its module, and not by value
            modules |= {self.__module__.partition(".")[0]}
        return Request(
            self.name,
            code,
            arguments,
            self._idle_s,
            modules,
            frozenset([*captured.classes.values(), *given.classes.values()]),
            reads_arguments=captured.uses.reads_arguments,
            imports_by_name=captured.uses.reflects,
            is_named="<" not in self.name and hasattr(self._function, "__qualname__"),
        )

    def _as_first_seen(self, instance: object) -> object:
        if id(instance) not in self._instances:
            fingerprinter = _Fingerprinter()
            digest = fingerprinter.of(instance)
            if not hasattr(instance, "__weakref__"):
                return instance
            # One that cannot be taken apart is like no other.
            self._instances[id(instance)] = os.urandom(16) if fingerprinter.unknown else digest
            weakref.finalize(instance, self._instances.pop, id(instance), None)
        return self._instances[id(instance)]


def _bound(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    """The same however the arguments are spelled."""
    try:
        bound = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
    except (TypeError, ValueError):  # it has no signature, or the call is about to fail with a better message
        return args, sorted(kwargs.items())
    parameters = bound.signature.parameters
    return [
        (name, sorted(value.items()) if parameters[name].kind is inspect.Parameter.VAR_KEYWORD else value)
        for name, value in bound.arguments.items()
        if not _is_default(value, parameters[name].default)
    ]


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) is type(default) and type(value) in {*_PLAIN, float} and value == default)


def _shown(secrets: list[bytes], parameter: str, value: Any) -> str:
    if isinstance(value, Device):
        return "device"
    if type(value) in (str, bytes):
        data = value.encode(errors="replace") if isinstance(value, str) else value
        is_shown = not (_SECRET_NAME.search(parameter) or any(each in data for each in secrets))
    else:
        is_shown = type(value) in {*_PLAIN, float, File}
    return reprlib.repr(value) if is_shown else f"<{type(value).__name__}>"


class _Contents(Contents):
    def digest(self, file: File, stamp: bytes | None = None) -> bytes:
        version = current.worker_files().version_of(file.origin) if current.is_worker() else None
        return digest_of(ascii((file.origin, version)).encode())


class _Fingerprinter(Fingerprinter):
    """It does not read a broadcast value or a file to tell whether that is the same."""

    def __init__(self) -> None:
        super().__init__(_Contents())

    def _of_broadcast(self, handle: Broadcast[Any]) -> bytes:
        return handle.digest.encode()


_naming = threading.RLock()
_being_named: list[type] = []


def _give_lasting_id(cls: type) -> None:
    """Name a class of the script by its content, so that a worker takes it for the one that a kept value holds.

    cloudpickle would draw a new id in each run. An enum's member or an exception from a kept value would then no longer
    equal the script's own.
    """
    with _naming:
        if classes.has_id(cls) or current.is_worker():
            return
        _being_named.append(cls)
        if len(_being_named) > 1:  # it was met while another was taken apart
            return
        try:
            for each in _being_named:  # the list grows as it is read
                classes.offer_id(each, _Fingerprinter().of(each).hex())
        finally:
            _being_named.clear()


classes.before_sending = _give_lasting_id
