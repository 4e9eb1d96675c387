"""`client.upload` on hosts that share no disk with the client."""

import hashlib
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import grainflow as gf
from file_clusters import ODD_NAMES, start_far_host, tree_of, write
from grainflow.shipping import spool, uploads

MIB = 1 << 20


@pytest.fixture
def sent(monkeypatch):
    """The names of the pieces that the client has given out."""
    names, read = [], uploads.Snapshot.read

    def noting(snapshot, request):
        names.extend(os.fsdecode(name) for _, name, _, _ in request.pieces)
        return read(snapshot, request)

    monkeypatch.setattr(uploads.Snapshot, "read", noting)
    return names


@pytest.fixture
def held_open(monkeypatch):
    """Files of over 100 bytes count as large."""
    monkeypatch.setattr(spool, "_LARGE_BYTES", 100)


def seen_by(client):
    first, *others = client.on_each_worker(lambda: tree_of(".")).values()
    assert all(other == first for other in others)
    return first


def spools(process=None):
    """The sizes of the nameless files that it has open."""
    links = Path(f"/proc/{process or os.getpid()}/fd").iterdir()
    targets = {link: str(link.resolve()) for link in links if link.exists()}
    return sorted(
        link.stat().st_size
        for link, target in targets.items()
        if target.endswith("(deleted)") and "memfd:" not in target
    )


def test_after_an_edit_only_that_file_crosses(far, sent):
    tree = {f"data/{name}": os.urandom(8).hex() for name in ODD_NAMES} | {"data/big": os.urandom(MIB).hex()}
    write(tree)
    far.upload("data")
    assert seen_by(far) == tree and sorted(sent) == sorted([*tree] * 2)
    sent.clear()
    write(edit := {"data/-rf.txt": os.urandom(8).hex()})
    os.rename("data/big", "data/moved")
    tree["data/moved"] = tree.pop("data/big")
    assert seen_by(far) == tree | edit and sent == ["data/-rf.txt"] * 2


def test_the_current_folder_opens_by_relative_names_without_its_clutter(far, tmp_path_factory):
    kept = {"a.txt": "a", ".env": "hidden", "sub/b.txt": "b", "pyvenv.cfg": "the folder itself is never left out"}
    clutter = [".git/HEAD", "sub/__pycache__/b.pyc", "env/pyvenv.cfg", "env/lib/x.py", "conda/conda-meta/history"]
    write(kept | dict.fromkeys([*clutter, "out/.grainflow-1-2/0"], ""))
    assert far.upload(".") == "."
    for item in 0, 1:
        assert far.map(lambda _: tree_of("."), range(item + 1), checkpoint="run.db", key=str)[item] == kept
    write({"sub/c.txt": "c"}, other := tmp_path_factory.mktemp("other"))
    assert far.upload(other / "sub") == "sub" and far.upload("env/lib/x.py") == "env/lib/x.py"
    del kept["sub/b.txt"]
    assert seen_by(far) == kept | {"sub/c.txt": "c", "env/lib/x.py": ""}
    with pytest.raises(ValueError, match="relative name"):
        far.upload("a.txt", name=".")


def test_the_current_folder_by_its_full_path_keeps_its_last_part(far, tmp_path):
    write({"a.txt": "a"})
    assert far.upload(tmp_path) == tmp_path.name
    assert seen_by(far) == {f"{tmp_path.name}/a.txt": "a"}


def test_an_embedded_cluster_needs_no_copy_of_the_current_folder(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write({"a.txt": "a"})
    with gf.Client(client.cluster) as own:
        before = spools()
        own.upload(".")
        assert own.map(os.path.abspath, ["a.txt"]) == [str(tmp_path / "a.txt")] and len(spools()) == len(before)


def test_a_deleted_temporary_folder_still_serves(far, held_open):
    tree = {f"{number}": os.urandom(100).hex() for number in range(100)} | {"small": "s"}
    with tempfile.TemporaryDirectory() as folder:
        write(tree, folder)
        os.chmod(Path(folder, "small"), 0o755)
        far.upload(folder, name=".")
    assert seen_by(far) == tree
    assert far.map(lambda name: os.access(name, os.X_OK), ["small", "0"]) == [True, False]


def test_a_write_to_one_of_two_equal_files_stays_in_it(far):
    def append(_):
        os.chmod("log", 0o644)
        Path("log").write_text("line")
        return tree_of(".")

    write({"log": "", "__init__.py": ""})
    far.upload(".")
    assert far.map(append, [0]) == [{"log": "line", "__init__.py": ""}]


def test_a_host_that_comes_late_gets_the_job_s_version_or_an_error(far, held_open):
    tree = {name: os.urandom(100).hex() for name in ("replaced", "appended", "deleted")} | {"small": "old"}
    write(tree)
    far.upload(".")
    with far.job(lambda _: tree_of("."), [0]) as job:  # no host has asked for the files yet
        write({"small": "new", "next": "new" * 100})
        os.replace("next", "replaced")
        os.remove("deleted")
        with open("appended", "a") as file:
            file.write("more")
        assert job.run().results == [tree]
    write({"replaced": os.urandom(100).hex()})
    with far.job(lambda _: tree_of("."), [0]) as job:
        write({"replaced": os.urandom(100).hex()})
        with pytest.raises(OSError, match=r"edited in place on the client.*'replaced'"):
            job.run()
    assert seen_by(far) == tree_of(".")


def test_outdated_copies_are_dropped_and_the_rest_go_with_the_client(far, monkeypatch):
    monkeypatch.setattr(spool, "_SPARE_BYTES", 0)
    before = len(spools())
    write({"temporary": "kept"})
    far.upload("temporary")
    os.remove("temporary")
    write({"edited": ""})
    far.upload("edited")
    with far.job(lambda _: tree_of("."), [0]) as first:
        for digit in "0123456":
            write({"edited": digit * 1000})
            assert seen_by(far) == {"temporary": "kept", "edited": digit * 1000}
        assert first.run().results == [{"temporary": "kept", "edited": ""}]
    assert far._connection.asset_store.uploads().files["edited"].version.handle.size < 3000
    far.close()
    assert len(spools()) == before
    with pytest.raises(gf.GrainflowError, match="closed"):
        far.map(abs, [1])


def test_a_full_disk_on_the_client_is_explained_and_its_space_comes_back(far):
    write({"small": "s", "data/a": bytes(40 * MIB // 2), "data/b": bytes(40 * MIB // 2)})
    far.upload("small")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (30 * MIB, limits[1]))
    try:
        with pytest.raises(OSError, match=r"set TMPDIR.*data/b"):
            far.upload("data")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert max(spools()) < 20 * MIB and seen_by(far) == {"small": "s"}


def test_a_worker_that_does_not_hear_of_listings_gets_an_archive(far, sent, monkeypatch):
    """A broker of 0.1.0 drops the field, and a worker of 0.1.0 does not know it."""
    from grainflow.shipping import assets

    environment = assets.JobEnvironment
    monkeypatch.setattr(assets, "JobEnvironment", lambda *fields, lists_uploads: environment(*fields))
    write(tree := {"a.txt": os.urandom(8).hex(), "sub/b.txt": "b"})
    far.upload(".")
    assert seen_by(far) == tree and not sent


LARGE = """
import hashlib, grainflow as gf
from grainflow.shipping.uploads import Snapshot

sent, read = [], Snapshot.read
Snapshot.read = lambda self, request: sent.extend(piece[1] for piece in request.pieces) or read(self, request)

def digest(name):
    with open(name, "rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()

with gf.Client() as client:
    client.upload(".")
    for text in "first", "later":
        sent.clear()
        open("note", "w").write(text)
        print(*client.map(digest, ["large", "note"]))
    print("sent", sent, open("/proc/self/status").read())
"""


@pytest.mark.slow
def test_an_upload_larger_than_the_cache_takes_little_memory_and_crosses_once(tcp, tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    write({f"small/{number}": os.urandom(500_000) for number in range(100)})
    with open("large", "wb") as file:
        file.truncate(1024 * MIB)
    broker = tcp.start_broker()
    host = start_far_host(tcp, "w", "--cache", "10MiB")
    environment = tcp.environment | {"GRAINFLOW_ADDRESS": tcp.address}
    printed = subprocess.run([sys.executable, "-c", LARGE], env=environment, capture_output=True, text=True, check=True)
    with open("large", "rb") as file:
        large = hashlib.file_digest(file, "sha1").hexdigest()
    assert printed.stdout.split()[:4] == [
        large,
        hashlib.sha1(b"first").hexdigest(),
        large,
        hashlib.sha1(b"later").hexdigest(),
    ]
    assert "sent [b'note']" in printed.stdout
    others = [broker.pid, host.pid, *(child.pid for child in psutil.Process(host.pid).children())]
    statuses = [printed.stdout, *(Path(f"/proc/{pid}/status").read_text() for pid in others)]
    assert max(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) < 300_000
