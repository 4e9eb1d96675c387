"""Whatever is killed, and whenever, outputs are whole, and the rerun ends with the files of an unbroken run."""

import contextlib
import hashlib
import os
import random
import signal
from pathlib import Path

import psutil
import pytest

import grainflow as gf
from clusters import eventually, in_background, worker_processes
from file_clusters import start_far_host, write

pytestmark = pytest.mark.slow

COUNT = 60
SCRIPT = """
import os, sys, time, grainflow as gf

def convert(note):
    number = int(note.read_text())
    time.sleep(0.1)  # its work, without which the job would be over before the first kill
    size = 9_000_000 if number % 10 == 0 else 20_000  # the larger take several messages
    gf.output(f"{note.stem}.bin").write_bytes(gf.rng().bytes(size))
    if number % 3 == 0:
        (folder := gf.output(f"parts/{note.stem}")).mkdir()
        for part in "abc":
            (folder / part).write_bytes(gf.rng().bytes(50_000))
    return number

os.chdir(sys.argv[1])
name = sys.argv[2]
with gf.Client() as client:
    notes = gf.files("in")
    numbers = client.map(convert, notes, outputs=name, checkpoint=f"{name}.db", key=str, seed=1)
assert numbers == [int(note.read_text()) for note in notes]
"""


def visible(top):
    """The digest of each file that is not a draft."""
    found = {}
    for folder, inner, names in os.walk(top):
        inner[:] = [name for name in inner if not name.startswith(".")]
        for path in (Path(folder, name) for name in names):
            found[str(path.relative_to(top))] = hashlib.sha256(path.read_bytes()).digest()
    return found


def everything(top):
    return sorted(path.relative_to(top) for path in top.rglob("*"))


@pytest.mark.parametrize("seed", [0])
@pytest.mark.parametrize("victim", ["client", "worker", "host", "broker"])
def test_a_kill_shows_no_partial_output_and_loses_none(tcp, tmp_path, victim, seed):
    draw, out = random.Random(f"{victim} {seed}"), tmp_path / "out"
    write({f"{number}.txt": str(number) for number in range(COUNT)}, tmp_path / "in")
    tcp.start_broker()
    starts = [lambda: start_far_host(tcp, "far"), lambda: tcp.start_worker("near")]
    hosts = [start() for start in starts]

    def finish(script):
        assert script.wait(100) == 0, script.log.read_text()

    finish(tcp.run_script(SCRIPT, tmp_path, "unbroken"))
    expected, is_over = visible(tmp_path / "unbroken"), False

    def watch():
        while not is_over:
            assert visible(out).items() <= expected.items()

    watching = in_background(watch)
    try:
        script = tcp.run_script(SCRIPT, tmp_path, "out")
        for _ in range(4):
            moment = min(len(list(out.glob("*.bin"))) + draw.randint(1, COUNT // 6), COUNT)
            eventually(lambda moment=moment: len(list(out.glob("*.bin"))) >= moment, 60)
            at = draw.randrange(len(hosts))
            if victim == "client":
                script.kill()
                script.wait()
                # The journal may lag behind the files, but is never ahead of them.
                assert {f"{number}.bin" for number in gf.read_checkpoint(f"{out}.db").values()} <= set(os.listdir(out))
                script = tcp.run_script(SCRIPT, tmp_path, "out")
            elif victim == "worker":
                with contextlib.suppress(psutil.NoSuchProcess):  # it is the one that was killed last time
                    eventually(lambda at=at: worker_processes(hosts[at]))[0].kill()
            elif victim == "host":
                tcp.signal_host(hosts[at], signal.SIGKILL)
                hosts[at] = starts[at]()
            else:
                tcp.signal_host(tcp.broker, signal.SIGKILL)
                tcp.start_broker()
        finish(script)
    finally:
        is_over = True
    watching.result(30)
    assert (visible(out), everything(out)) == (expected, everything(tmp_path / "unbroken"))
    written = {path: path.stat().st_ino for path in out.rglob("*")}
    finish(tcp.run_script(SCRIPT, tmp_path, "out"))
    assert {path: path.stat().st_ino for path in out.rglob("*")} == written
