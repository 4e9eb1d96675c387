"""Which environment a client's `env` means, and the warnings for a client that names none."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from grainflow_protocol import settings
from grainflow_protocol.wire.link import Payload
from grainflow_protocol.wire.messages import plain_text

if TYPE_CHECKING:
    from grainflow_protocol.environments.spec import EnvSpec

Env = str | os.PathLike[str] | Sequence[str] | None


def chosen_env(env: Env, default: str = "workers") -> EnvSpec | None:
    """`None` stands for the workers' own."""
    if env is None:
        env = settings.unquoted(settings.variable("GRAINFLOW_ENV")) or default
    if env == "workers":
        return None
    from grainflow_protocol.environments.reading import read_env

    return read_env(env)


class VersionCheck:
    """Compares the packages that workers have loaded with this process's, and warns once for each."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self.unsaid: dict[str, str] = {}  # by module. A worker may have loaded these only for another client
        self._warn = warn
        self._said: set[str] = set()

    def compare(self, worker: str, theirs: dict[str, str]) -> None:
        from grainflow_protocol.environments.versions import installed_version

        for name in theirs.keys() - self._said:
            ours, other = installed_version(name), plain_text(theirs[name])
            is_brokers = name == "numpy" and ours.split(".")[0] != other.split(".")[0]  # the broker warns of that
            if ours and ours != other and not is_brokers:
                text = f"worker {plain_text(worker)} has {name} {other} and this client {ours}: results may differ"
                self.unsaid[name] = f'{text}. With env="mine", workers get this client\'s versions'

    def warn_if_used(self, program: Payload) -> None:
        """A job uses what its script has imported, or what its pickled code names."""
        for name in list(self.unsaid):
            text = re.escape(name.encode())  # in a pickle, a name follows its length
            if name in sys.modules or re.search(rb"\x%02x%b|\W%b\." % (len(name), text, text), program[0]):
                self._said.add(name)
                self._warn(self.unsaid.pop(name))
