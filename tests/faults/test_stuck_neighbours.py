"""A grain that will not stop, or a client that will not answer, holds up nobody else."""

import signal

import pytest

from clusters import eventually, in_background
from logbook import Logbook, Tally

pytestmark = pytest.mark.slow


@pytest.fixture
def book(tmp_path):
    return Logbook(tmp_path)


@pytest.mark.parametrize("how", ["hold", "seize"])
def test_state_is_rebuilt_where_another_clients_cancelled_grain_hangs(tcp, book, caplog, how):
    tcp.start_broker()
    tcp.start_worker("w")
    with tcp.client().job(Tally, range(4)) as job:
        job.run("a")
        with tcp.client() as other:
            stuck = other.job(getattr(book, how), [0]).start()  # it would be cancelled if nothing referred to it
            eventually(book.holders)
        assert stuck.done()
        assert job.start("b").result(60).results == [[item, "a", "b"] for item in range(4)]
    assert "worker w is stuck in a grain that was cancelled" in caplog.text


FETCHER = """
import pathlib, sys, time, grainflow as gf
folder = pathlib.Path(sys.argv[1])
sys.path.insert(0, str(folder))
def grain(item):
    (folder / "began").touch()
    while not (folder / "frozen").exists():
        time.sleep(0.005)
    import helper
    return helper.VALUE
print(gf.Client().map(grain, range(2)))
"""


def test_others_go_on_while_a_frozen_clients_module_is_awaited(tcp, tmp_path):
    tcp.start_broker("--silence", 300)
    tcp.start_worker("w")
    (folder := tmp_path / "project").mkdir()
    (folder / "helper.py").write_text("VALUE = 7")
    script = tcp.run_script(FETCHER, folder)
    eventually((folder / "began").exists)
    script.send_signal(signal.SIGSTOP)
    (folder / "frozen").touch()
    assert in_background(tcp.client().map, abs, [-1, -2]).result(60) == [1, 2]
    script.send_signal(signal.SIGCONT)
    assert (script.wait(60), script.log.read_text()) == (0, "[7, 7]\n")
