"""What a `gf.keep` function asks of the worker that it is called on."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import msgspec

from grainflow_protocol.script import settings
from grainflow_protocol.wire.messages import JobSpec


class Request(NamedTuple):
    name: str  # of the function, with its module
    code: bytes  # a digest of the function and of what it captures
    arguments: bytes
    idle_s: float
    modules: frozenset[str]  # top-level names that it, or an argument, may import
    classes: frozenset[type]  # those that travel by value
    reads_arguments: bool  # of the command line
    imports_by_name: bool  # so it may use any module
    is_named: bool  # as a lambda or a `partial` is not
    label: str = ""  # for `status`; the worker fills it in when a job first uses the value

    @property
    def key(self) -> Hashable:
        return self.code, self.arguments, self.classes

    def replaces(self, earlier: Request) -> bool:
        """Whether this is the same call of a function that may since have been edited."""
        return self.is_named and (self.name, self.arguments) == (earlier.name, earlier.arguments)


def surroundings_of(spec: JobSpec, *, with_arguments: bool) -> Hashable:
    """What a job's code finds around it that could change a value, less what differs in every run of a script."""
    environment = spec.environment
    ignored = settings.UNCOUNTED - {settings.ARGV.name} if with_arguments else settings.UNCOUNTED
    packed = msgspec.msgpack.decode(spec.settings) if spec.settings else {}
    counted = {name: value for name, value in packed.items() if name not in ignored and name not in settings.MINOR}
    parts = environment.uploads, environment.folder, environment.variables, counted
    return msgspec.msgpack.encode(parts, order="sorted")
