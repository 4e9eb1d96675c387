"""A process that builds one environment, so that its supervisor never waits for it."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys

import msgspec

from grainflow_gpuworker.environments import store
from grainflow_gpuworker.environments.cards import Target
from grainflow_gpuworker.host import children
from grainflow_protocol.environments.spec import EnvSpec
from grainflow_protocol.errors import BuildError
from grainflow_protocol.wire.dialer import new_id


class Builder:
    def __init__(self, spec: EnvSpec, target: Target, supervisor: int) -> None:
        self.id = new_id()
        with open(os.memfd_create("grainflow-spec"), "w+b") as order:  # a pipe could fill up, and a spec is secret
            order.write(msgspec.msgpack.encode((spec, target)))
            order.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "grainflow_gpuworker.environments.builder"],
                stdin=order,
                stdout=subprocess.PIPE,
                env=os.environ | children.mark(supervisor, self.id),
            )
        self.pid = self._process.pid

    def outcome(self) -> str | None:
        """`None` while it runs, and then its error, which is empty if it succeeded."""
        if (status := self._process.poll()) is None:
            return None
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            return pipe.read().decode(errors="replace") or (f"the build ended with status {status}" if status else "")

    def kill(self) -> None:
        children.kill_tree_of(self.pid)
        with self._process:
            self._process.kill()


if __name__ == "__main__":
    os.nice(5)  # running grains come first
    try:
        with contextlib.suppress(KeyboardInterrupt):
            store.provide(*msgspec.msgpack.decode(sys.stdin.buffer.read(), type=tuple[EnvSpec, Target]))
    except BuildError as error:
        sys.stdout.buffer.write(str(error).encode(errors="replace")[:4000])
