"""Keeps track of the classes that are pickled by value.

cloudpickle keeps one class object per process, and overwrites its attributes at every load. Without this module,
loading a result would change the user's own class, and one job would change the class of another that is still open.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle

from grainflow_protocol import current

State = tuple[Any, Any]  # cloudpickle's setter, and the attributes to give it

# Each class that is complete in this process, with the token of the job whose version it holds, if any.
_owners: weakref.WeakKeyDictionary[type, object] = weakref.WeakKeyDictionary()
_running = object()
with_earlier_ids: weakref.WeakSet[type] = weakref.WeakSet()  # those whose ids are from a journal
before_sending: Callable[[type], None] | None = None  # `gf.keep` sets this, to give classes ids that last across runs


class Definitions:
    """The classes of one job's code, as they were when the job was made."""

    def __init__(self) -> None:
        self.states: list[tuple[type, State]] = []
        self._token = object()

    def reinstate(self) -> None:
        """Give the classes this job's attributes again. Call it before running any of the job's code."""
        global _running
        if _running is not self._token:
            for cls, (set_state, attributes) in self.states:
                if _owners.get(cls) is not self._token:
                    set_state(cls, attributes)
                    _owners[cls] = self._token
            _running = self._token


def keep_id(cls: type, earlier: str | None) -> str:
    """Return the id under which `cls` is pickled. Pickles made under the id `earlier` will load as `cls` too."""
    if earlier is not None:
        cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID[earlier] = cls
        cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = earlier
        with_earlier_ids.add(cls)
    note_sent(cls)
    return str(cloudpickle._get_or_create_tracker_id(cls))


def has_id(cls: type) -> bool:
    return cls in cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS


def offer_id(cls: type, id: str) -> None:
    """Have `cls` pickled under this id, unless another class has it."""
    if cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.setdefault(id, cls) is cls:
        cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = id


def note_sent(cls: type) -> None:
    _owners.setdefault(cls, None)


def complete(cls: type, arrival: tuple[State, bool]) -> None:
    """Set a loaded class's attributes, unless that would overwrite the user's own class or the running job's."""
    (set_state, attributes), is_from_client = arrival
    if cls not in _owners or (is_from_client and current.is_worker() and _owners[cls] is not _running):
        set_state(cls, attributes)
        _owners[cls] = None
