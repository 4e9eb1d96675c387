"""Where no key stands for it, a `gf.File` is compared like any other value: by its name and its content."""

import os
import shutil
import socket
import subprocess
import zlib

import pytest

import grainflow as gf
from file_clusters import write


def as_argument(client, file, **options):
    with client.job(lambda _, given: given.read_text(), [0], **options) as job:
        return job.run(file).results


def in_a_broadcast(client, file, **options):
    shared = client.broadcast({"file": file})
    return client.map(lambda _: shared.value["file"].read_text(), [0], **options)


def in_an_item_s_class(client, given, **options):
    class Item:
        file = given

    return client.map(lambda item: item.file.read_text(), [Item()], key=lambda _: "only", **options)


ROUTES = {
    "item": lambda client, file, **options: client.map(gf.File.read_text, [file], **options),
    "iterator": lambda client, file, **options: client.map(gf.File.read_text, iter([file]), **options),
    "captured": lambda client, file, **options: client.map(lambda _: file.read_text(), [0], key=str, **options),
    "command": lambda client, file, **options: [
        each.stdout for each in client.map(gf.command("cat {}", inputs=["{}"]), [file.source], **options)
    ],
    "argument": as_argument,
    "broadcast": in_a_broadcast,
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    write({"a": "one"}, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")


@pytest.mark.parametrize("route", ROUTES)
def test_a_copied_project_resumes_and_a_changed_file_is_refused(client, route, monkeypatch):
    def run(name):
        return ROUTES[route](client, gf.File(name), checkpoint="run.db")

    assert run("a") == ["one"]
    monkeypatch.chdir(shutil.copytree(".", "../copy"))
    assert run("a") == ["one"]
    write({"a": "two", "b": "one"})
    for name in "ab":
        with pytest.raises(gf.CheckpointError, match=r"other items|other function|other arguments"):
            run(name)


def test_a_file_in_a_keyed_item_s_class_counts(client):
    for text in "one", "two":
        write({"a": text})
        assert in_an_item_s_class(client, gf.File("a"), checkpoint="run.db") == [text]


@pytest.mark.parametrize("key", [None, str])
def test_a_rerun_with_nothing_to_do_removes_a_killed_client_s_drafts(client, key):
    client.map(abs, [1], checkpoint="run.db", key=key, outputs="out")
    (ended := subprocess.Popen(["true"])).wait()
    write({f".grainflow-{zlib.crc32(socket.gethostname().encode()):08x}-{ended.pid}-0/1": "half"}, "out")
    client.map(abs, [1], checkpoint="run.db", key=key, outputs="out")
    assert os.listdir("out") == []


def test_a_command_s_inputs_count_by_key(client, caplog):
    def run():
        command = gf.command("cat common {}; echo $$", inputs=["common", "{}"])
        return [each.stdout for each in client.map(command, ["a", "b"], checkpoint="run.db", key=str)]

    write({"b": "two", "common": "old "})
    first = run()
    write({"b": "three"})
    second = run()
    assert second[0] == first[0] and second[1].startswith("old three")
    write({"common": "new "})
    assert all(text.startswith("new") for text in run())
    assert not caplog.text


def test_inputs_that_cannot_be_known_are_warned_of(client, caplog):
    plain, reading = gf.command("echo {}"), gf.command("cat {}", inputs=["{}"])
    client.map(lambda name: plain(name), ["a"], checkpoint="plain.db", key=str)
    assert not caplog.text
    client.flow(["a"], checkpoint="flow.db", key=str).map(reading).to_list()
    assert "will not notice a change to the inputs of a command that is not itself" in caplog.text
    with client.job(gf.command("cat {1} {2}", inputs=["{1}"]), ["a"], checkpoint="job.db", key=str) as job:
        assert job.run("a").results[0].stdout == "oneone"
    assert "the inputs of a command that needs a round's arguments" in caplog.text


def test_a_long_wait_for_hashing_is_said(client, caplog, monkeypatch):
    monkeypatch.setattr("grainflow.journal.contents._SAY_WAITING_S", 1e-9)
    client.map(gf.File.read_text, [gf.File("a")], checkpoint="run.db")
    assert "waits while its checkpoint hashes files, such as 'a'" in caplog.text
