"""Each job finds just its uploads, and is told what becomes of the files that it writes beside them."""

import os
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import grainflow as gf
from clusters import eventually


def contents(top="."):
    return {str(path.relative_to(top)): path.read_text() for path in Path(top).rglob("*") if path.is_file()}


def overwrite(name):
    os.chmod(name, 0o644)
    Path(name).write_text("other")


def kept_folder(caplog):
    [message] = caplog.messages
    return re.search(r"They stay in (\S+) on", message)[1]


UPLOADED = {"data/a.txt": "input", "data/deep/b.txt": "input"}


@pytest.fixture
def uploader(alone, write):
    for name, text in UPLOADED.items():
        write(name, text)
    alone.upload("data")
    return alone


@pytest.mark.parametrize(
    ("change", "outputs"),
    [
        (lambda: Path("result.txt").write_text("new"), {"result.txt": "new"}),
        (lambda: os.system("mkdir out && printf new > out/x"), {"out/x": "new"}),
        (lambda: Path("data/deep/cache").write_text("new"), {"data/deep/cache": "new"}),
        (lambda: os.rename("data/a.txt", "data/a.done"), {"data/a.done": "input"}),
        (lambda: overwrite("data/a.txt"), {"data/a.txt": "other"}),
        (lambda: os.remove("data/a.txt"), {}),
        (lambda: subprocess.run("touch scratch && rm scratch && mkdir empty", shell=True).returncode, {}),
    ],
)
def test_a_change_stays_out_of_other_jobs_and_outputs_are_kept(uploader, caplog, change, outputs):
    uploader.on_each_worker(change)
    assert uploader.map(contents, ["."]) == [UPLOADED]
    if outputs:
        assert f"({next(iter(outputs))})" in caplog.text
        assert eventually(lambda: contents(kept_folder(caplog)) == outputs)
    else:
        assert caplog.messages == []


def test_an_open_job_keeps_its_own_files_and_sees_no_other_s(uploader):
    def append(name):
        with open(os.path.join(gf.device().state, name), "a") as file:
            file.write("+")
        return contents()

    with uploader.job(append, ["log"], setup=lambda _: os.getcwd()) as job:
        for rounds in 1, 2:
            assert job.run().results == [UPLOADED | {"log": "+" * rounds}]
            assert uploader.map(contents, ["."]) == [UPLOADED]


def test_an_unchanged_folder_serves_the_next_job(uploader):
    assert uploader.on_each_worker(os.getcwd) == uploader.on_each_worker(os.getcwd)


def test_an_output_deep_in_a_large_upload_is_noticed(alone, write, caplog):
    for number in range(40):
        write(f"data/{number}/deep/input")
    alone.upload("data")
    alone.map(lambda path: Path(path).touch(), ["data/39/deep/output"])
    assert "(data/39/deep/output)" in caplog.text


def test_the_worker_s_log_names_what_a_cancelled_job_wrote(lone_cluster, uploader, tmp_path):
    def grain(_):
        Path("partial.txt").touch()
        (tmp_path / "begun").touch()
        while not (tmp_path / "cancelled").exists():
            time.sleep(0.005)

    with uploader.job(grain, [0]) as job:
        job.start()
        eventually((tmp_path / "begun").exists)
    (tmp_path / "cancelled").touch()
    assert eventually(lambda: "beside its uploads (partial.txt)" in lone_cluster.worker.log.read_text())


@pytest.mark.slow
def test_outputs_outlast_a_worker_that_is_killed(tcp, write, tmp_path, caplog):
    write("input.txt")
    tcp.start_broker()
    host, client = tcp.start_worker("w", TMPDIR=str(tmp_path)), tcp.client()
    client.upload("input.txt")
    with client.job(lambda name: Path(name).write_text("hours"), ["model.txt"]) as job:
        job.run()
        folder = kept_folder(caplog)
        os.kill(client.workers()[0].pid, 9)
        host.terminate()
        host.wait(30)
    assert contents(folder)["model.txt"] == "hours"


def wrapped(name):
    try:
        open(name).close()
    except OSError as error:
        raise RuntimeError("no data") from error


@pytest.mark.parametrize("read", [open, np.loadtxt, wrapped, lambda name: Path(name).stat()])
def test_a_missing_file_that_the_client_has_gets_a_hint(alone, write, read):
    write("data/table.txt", "1")
    here, nowhere = alone.map(read, ["data/table.txt", "data/absent.txt"], errors="return")
    assert "exists on the client, but not on the worker. Call client.upload('data/table.txt')" in here.__notes__[-1]
    assert "upload" not in str(nowhere.__notes__)
    with pytest.raises((FileNotFoundError, RuntimeError), match=r"client\.upload"):
        alone.map(abs, [0], setup=lambda _: read("data/table.txt"))
