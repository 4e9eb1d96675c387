"""What a grain raises, and what cannot travel."""

import asyncio
import dataclasses
import errno
import json
import re
import subprocess
import sys
import threading
import traceback
import types
import urllib.error

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually


def same(x):
    return x


def printed(error):
    return "".join(traceback.format_exception(error))


def raised(client, fn):
    with pytest.raises(BaseException) as caught:
        client.map(fn, [0])
    return caught.value


def test_an_error_has_its_type_the_remote_traceback_and_a_note(client):
    def inner(x):
        return {}[x] if x == 37 else x

    def outer(x):
        return inner(x)

    with pytest.raises(KeyError) as caught:
        client.map(outer, range(100))
    assert caught.value.args == (37,)
    assert re.fullmatch(r"grainflow: in grain 37 of outer, on worker local-\d", caught.value.__notes__[-1])
    frames = traceback.extract_tb(caught.value.__traceback__)[-2:]
    assert [(frame.name, frame.filename) for frame in frames] == [("outer", __file__), ("inner", __file__)]
    assert frames[-1].line == "return {}[x] if x == 37 else x"
    eventually(lambda: not client.jobs())


class NeedsTwo(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"{code}: {reason}")
        self.code = code


class NeedsTwoToBeMade(Exception):
    def __new__(cls, code, reason):
        return super().__new__(cls)

    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


class HoldsALock(Exception):
    def __init__(self):
        super().__init__("busy")
        self.code, self.lock = 7, threading.Lock()


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


class Falsy(Exception):
    def __len__(self):
        return 0


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, code):
        super().__init__()
        self.code = code

    def __str__(self):
        return f"code {self.code}"


@dataclasses.dataclass
class Record(Exception):
    code: int


@dataclasses.dataclass(frozen=True)
class FrozenRecord(Exception):
    code: int


def throw(error):
    raise error


def bottomless(depth=0):
    return bottomless(depth + 1)


ODD = {
    "keyword arguments": lambda: throw(NeedsTwo(7, reason="why")),
    "own __new__": lambda: throw(NeedsTwoToBeMade(7, "why")),
    "unpicklable attribute": lambda: throw(HoldsALock()),
    "falsy": lambda: throw(Falsy("empty")),
    "slots": lambda: throw(Slotted(7)),
    "dataclass": lambda: throw(Record(7)),
    "frozen dataclass": lambda: throw(FrozenRecord(7)),
    "exit": lambda: sys.exit(3),
    "interrupt": lambda: throw(KeyboardInterrupt()),
    "cancelled": lambda: throw(asyncio.CancelledError()),
    "generator exit": lambda: throw(GeneratorExit()),
    "stop iteration": lambda: next(iter(())),
    "memory": lambda: np.empty(1 << 60, "u1"),
    "recursion": bottomless,
    "syntax": lambda: compile("1 +", "formula", "eval"),
    "file": lambda: throw(OSError(errno.ENOENT, "gone", "a\udc80", None, "b")),
    "unicode": lambda: b"\xff".decode(),
    "json": lambda: json.loads("{"),
    "import": lambda: __import__("no_such_module"),
    "attribute of a lock": lambda: threading.Lock().colour,
    "process": lambda: throw(subprocess.CalledProcessError(2, ["ls"], output=b"x")),
    "http": lambda: throw(urllib.error.HTTPError("url", 404, "Not Found", {}, None)),
    "axis": lambda: np.ones(2).sum(axis=3),
    "ufunc": lambda: np.ones(2) + np.array(["a"]),
    "group": lambda: throw(ExceptionGroup("several", [ValueError(1), NeedsTwo(7, reason="why")])),
}


@pytest.mark.parametrize("fail", ODD.values(), ids=ODD)
def test_odd_exceptions_arrive_as_they_would_here(client, fail):
    with pytest.raises(BaseException) as here:
        fail()
    error = raised(client, lambda _: fail())
    assert type(error) is here.type and str(error) == str(here.value)
    for name in ("code", "errno", "filename", "lineno", "returncode", "name"):
        assert getattr(error, name, None) == getattr(here.value, name, None)
    assert "in grain 0 of <lambda>" in error.__notes__[-1]
    assert "<lambda>" in [frame.name for frame in traceback.extract_tb(error.__traceback__)]


def test_an_exception_without_text_or_with_an_unpicklable_argument_keeps_its_type(client):
    assert type(raised(client, lambda _: throw(Unprintable()))) is Unprintable
    error = raised(client, lambda _: throw(ValueError("held", threading.Lock())))
    assert type(error) is ValueError and error.args[0] == "held" and "lock" in str(error.args[1])


def test_causes_and_notes_come_too(client):
    def fail(_):
        try:
            try:
                raise HoldsALock
            except HoldsALock:
                return 1 / 0
        except ZeroDivisionError as cause:
            error = ValueError("outer")
            error.add_note("my note")
            raise error from cause

    error = raised(client, fail)
    assert type(error) is ValueError and error.__notes__[0] == "my note"
    assert type(error.__cause__) is ZeroDivisionError and type(error.__cause__.__context__) is HoldsALock
    assert "return 1 / 0" in printed(error) and "raise HoldsALock" in printed(error)


def test_an_exception_that_is_its_own_cause(client):
    def fail(_):
        error = ValueError("again")
        raise error from error

    assert type(raised(client, fail)) is ValueError


def only_on_the_worker(name):
    """A class of a module that the client does not have."""
    module = sys.modules.setdefault("workers_own", types.ModuleType("workers_own"))
    setattr(module, name, type(name, (Exception,), {"__module__": "workers_own"}))
    return getattr(module, name)


def test_a_type_that_the_client_lacks_arrives_as_remote_error(client):
    def fail(_):
        raise only_on_the_worker("Strange")("first line\nsecond line")

    error = raised(client, fail)
    assert type(error) is gf.RemoteError and str(error) == "workers_own.Strange: first line\nsecond line"
    assert "raise only_on_the_worker" in printed(error) and "in grain 0 of fail" in printed(error)


def test_a_cause_that_the_client_lacks_does_not_hide_the_error(client):
    def fail(_):
        raise ValueError("outer") from only_on_the_worker("Strange")("inner")

    error = raised(client, fail)
    assert type(error) is ValueError and "Strange: inner" in str(error.__cause__)


def test_stop_iteration_does_not_end_a_stream_in_silence(client):
    with pytest.raises(RuntimeError) as caught:
        list(client.imap(lambda _: next(iter(())), range(3)))
    assert type(caught.value.__cause__) is StopIteration


@pytest.mark.parametrize("method", ["map", "imap", "as_completed"])
def test_errors_can_be_returned_in_their_grains_place(client, method):
    results = list(getattr(client, method)(lambda x: 1 // (x % 10), range(500), errors="return"))
    if method == "as_completed":
        results = [result for _, result in sorted(results, key=lambda pair: pair[0])]
    assert len(results) == 500
    for index, result in enumerate(results):
        if index % 10:
            assert result == 1 // (index % 10)
        else:
            assert type(result) is ZeroDivisionError and f"grain {index} " in result.__notes__[-1]


def test_one_exception_raised_by_many_grains_names_each(client):
    shared = ValueError("this is read-only")
    errors = client.map(lambda _: throw(shared), range(50), errors="return")
    assert len({len(error.__notes__) for error in errors}) == 1
    assert all(f"grain {index} " in error.__notes__[-1] for index, error in enumerate(errors))


def test_a_returned_exception_is_a_result(client):
    assert [type(result) for result in client.imap(lambda x: ValueError(x), range(3))] == [ValueError] * 3


def test_an_unpicklable_function_is_named_with_the_culprit(client):
    lock = threading.Lock()

    def guarded(x):
        with lock:
            return x

    def indirect(x):
        return guarded(x)

    with pytest.raises(gf.PickleError, match=r"the function guarded uses 'lock' \(a lock\)"):
        client.map(guarded, [1])
    with pytest.raises(gf.PickleError, match=r"the function indirect uses 'guarded', which uses 'lock' \(a lock\)"):
        client.map(indirect, [1])
    with pytest.raises(gf.PickleError, match="setup guarded uses 'lock'"):
        client.map(same, [1], setup=guarded)
    with pytest.raises(gf.PickleError, match=r"uses 'client'.*a grain cannot use it"):
        client.map(lambda x: client.map(same, [x]), [1])


@pytest.mark.parametrize("index", [0, 4321])
@pytest.mark.parametrize("container", [list, iter])
def test_an_unpicklable_item_is_named(client, container, index):
    items = [*range(index), threading.Lock(), 0]
    for call in (client.map, client.job, lambda *arguments: client.map_reduce(*arguments, gf.add)):
        with pytest.raises(gf.PickleError, match=rf"item {index} \(a lock\)"):
            call(same, container(items))
    with pytest.raises(gf.PickleError, match=rf"item {index} \(a lock\)"):
        list(client.imap(same, container(items)))


def test_an_unpicklable_result_is_named_and_fails_alone(client):
    def sometimes(x):
        return threading.Lock() if x == 321 else x

    with pytest.raises(gf.PickleError, match=r"result of grain 321 \(a lock\)"):
        client.map(sometimes, range(1000))
    results = client.map(sometimes, range(1000), errors="return")
    assert type(results.pop(321)) is gf.PickleError and results == [*range(321), *range(322, 1000)]
    with pytest.raises(gf.PickleError, match="lock"):
        client.map_reduce(lambda _: threading.Lock(), range(10), lambda left, right: left)


class LoadsBadly:
    def __reduce__(self):
        return int, ("not a number",)


def test_what_cannot_be_loaded_says_where(client):
    bad = LoadsBadly()
    with pytest.raises(gf.PickleError, match=r"result of grain 0, from worker local-\d, cannot be loaded here"):
        client.map(lambda _: LoadsBadly(), [0])
    with pytest.raises(ValueError, match="loading the grain's item"):
        client.map(same, [bad])
    with pytest.raises(ValueError, match="loading the job's function"):
        client.map(lambda _: bad, [0])


def test_a_closed_client_says_so(client):
    with gf.Client(client.cluster) as other:
        results = other.imap(same, range(10**9))
        job = other.job(same, [1])
    other.close()
    for call in (lambda: other.map(same, [1]), other.workers, job.run):
        with pytest.raises(gf.GrainflowError, match="this client is closed"):
            call()
    with pytest.raises(gf.Cancelled, match="the client was closed"):
        list(results)
    job.close()
    assert client.map(same, [1]) == [1]
