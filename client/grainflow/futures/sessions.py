"""This process's clients, for joblib, whose users need not name one."""

from __future__ import annotations

import itertools
import os
import weakref

from grainflow.session import Session

_numbers = itertools.count()
_sessions: weakref.WeakValueDictionary[tuple[int, int], Session] = weakref.WeakValueDictionary()  # by pid and number


def remembered(session: Session) -> Session:
    _sessions[os.getpid(), next(_numbers)] = session
    return session


def newest_session() -> Session | None:
    for (pid, _), session in reversed(list(_sessions.items())):
        if pid == os.getpid() and not session.connection.is_closed:
            return session
    return None
