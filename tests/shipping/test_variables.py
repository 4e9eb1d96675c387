"""`variables=` sends environment variables to one client's grains, and no message shows their values."""

import asyncio
import importlib
import os
import subprocess
import time

import pytest

import grainflow as gf
from clusters import COMMAND, TOKEN

SECRET = "a-secret-value"


def read(name):
    return os.environ.get(name)


def test_named_variables_follow_the_script_and_no_others_travel(lone_cluster, monkeypatch):
    monkeypatch.setenv("NAMED", "first")
    monkeypatch.setenv("UNNAMED", SECRET)
    client = lone_cluster.client(variables=["NAMED", "ONLY_THERE"])
    assert client.map(read, ["NAMED", "UNNAMED", "ONLY_THERE"]) == ["first", None, None]
    with client.job(read, ["NAMED"]) as earlier, client.executor() as pool:
        assert pool.submit(read, "NAMED").result() == "first"
        monkeypatch.setenv("NAMED", "é\udcff")
        assert client.map(read, ["NAMED"]) == [pool.submit(read, "NAMED").result()] == ["é\udcff"]
        assert earlier.run().results == ["first"]
    assert lone_cluster.client().map(read, ["NAMED", "ONLY_THERE"]) == [None, "the worker's secret"]


def test_a_dict_reaches_imports_setup_children_and_the_clock(lone_cluster, write, tmp_path):
    write("options.py", "import os\nGAIN = os.environ.get('GAIN')")
    client = lone_cluster.client(variables={"GAIN": "5", "WHERE": tmp_path, "EVERYWHERE": None, "TZ": "XYZ-3"})

    def look(_):
        child = subprocess.check_output("echo $WHERE", shell=True, text=True).strip()
        return importlib.import_module("options").GAIN, gf.device().state, child, read("EVERYWHERE"), time.tzname[0]

    assert client.map(look, [0], setup=lambda _: read("GAIN")) == [("5", "5", str(tmp_path), None, "XYZ")]
    assert client.gang(lambda _: read("GAIN"), 1) == ["5"]
    assert lone_cluster.client().map(lambda _: time.tzname[0], [0]) != ["XYZ"]


def test_a_captured_environ_is_the_worker_s_own_and_can_be_returned(alone, monkeypatch):
    monkeypatch.setenv("UNNAMED", SECRET)
    environ, get = os.environ, os.environ.get
    [(found, theirs)] = alone.map(lambda name: ((environ.get(name), get(name)), environ), ["UNNAMED"])
    assert found == (None, None) and "ONLY_THERE" in theirs and "ONLY_THERE" not in os.environ


def test_a_call_says_where_variables_belong(alone):
    with pytest.raises(TypeError, match=r"gf\.Client\(variables="):
        alone.map(abs, [0], variables=["NAME"])


def test_the_async_client_sends_them_too(lone_cluster):
    async def main():
        async with gf.AsyncClient(lone_cluster.address, token=TOKEN, variables={"GAIN": "5"}) as client:
            return await client.map(read, ["GAIN"])

    assert asyncio.run(main()) == ["5"]


def test_reading_one_that_differs_warns_once_by_name(alone, write, monkeypatch, caplog):
    write("options.py", "import os\nGAIN = os.getenv('ONLY_HERE')\ndef gain(_): return GAIN")
    monkeypatch.setenv("ONLY_HERE", SECRET)
    monkeypatch.setenv("EVERYWHERE", SECRET)
    assert alone.map(importlib.import_module("options").gain, [0]) == [None]
    for _ in range(2):
        alone.map(lambda _: ("EVERYWHERE" in os.environ, os.path.expandvars("$ONLY_THERE")), range(3))
    assert [message.split("variable ")[1] for message in caplog.messages] == [
        "ONLY_HERE, which is not set on worker w. To send this script's, pass variables=['ONLY_HERE'] to the client",
        "EVERYWHERE, which has another value on worker w. To send this script's, pass variables=['EVERYWHERE'] to the "
        "client",
        "ONLY_THERE, which is set on worker w and not here",
    ]


def test_other_reads_do_not_warn(lone_cluster, monkeypatch, caplog):
    monkeypatch.setenv("COLUMNS", "33")
    monkeypatch.setenv("HOME", "/elsewhere")

    def grain(_):
        import shutil

        shutil.get_terminal_size()  # a library's own read
        os.environ["SET_BY_THE_GRAIN"] = "1"
        copies = dict(os.environ), {**os.environ}, os.environ.copy(), dict(os.environ.items())
        os.path.expanduser("~")
        return [read(name) for name in ("PATH", "NOWHERE", "SENT", "SET_BY_THE_GRAIN", "OMP_NUM_THREADS")], copies

    [(values, copies)] = lone_cluster.client(variables={"SENT": "2"}).map(grain, [0])
    assert values[:4] == [os.environ["PATH"], None, "2", "1"] and all("ONLY_THERE" in each for each in copies)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("given", "kind", "words"),
    [
        ("NAME", TypeError, "a list of names or a dict"),
        (5, TypeError, "a list of names or a dict"),
        ([5], TypeError, "must be text"),
        ([""], ValueError, "not the name"),
        ([f"KEY={SECRET}"], ValueError, "pass a dict"),
        ({"KEY": SECRET.encode()}, TypeError, "KEY must be text"),
        ({"KEY": f"{SECRET}\0"}, ValueError, "KEY has a character"),
        ({"KEY": f"{SECRET}\ud800"}, ValueError, "KEY has a character"),
        (["CUDA_VISIBLE_DEVICES"], ValueError, "its own device"),
        (["GRAINFLOW_TOKEN"], ValueError, "the worker's own"),
    ],
)
@pytest.mark.parametrize("make", [gf.Client, gf.AsyncClient])
def test_bad_variables_are_refused_without_their_values(make, given, kind, words):
    with pytest.raises(kind, match=words) as caught:
        make(variables=given)
    assert SECRET not in repr(caught.value) and caught.value.__context__ is None


@pytest.mark.slow
def test_values_reach_a_restarted_worker_and_no_log_status_or_file(tcp, tmp_path):
    def die_once(path):
        if not os.path.exists(path):
            open(path, "w").close()
            os._exit(1)
        return read("KEY") == SECRET.lower()

    tcp.environment |= {"GRAINFLOW_LOG_LEVEL": "debug", "TMPDIR": str(tmp_path)}
    tcp.start_broker()
    tcp.start_worker("w")
    client = tcp.client(variables={"KEY": SECRET, "OTHER": "another-secret"})
    with client.job(die_once, [tmp_path / "died"], checkpoint=tmp_path / "journal") as job:
        assert job.run().results == [True]
        status = subprocess.check_output([*COMMAND, "status", tcp.address, "--json"], env=tcp.environment)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert len(written) >= 4 and not any(b"another-secret" in each for each in (status, *written))
