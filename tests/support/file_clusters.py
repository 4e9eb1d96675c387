"""Clusters for the tests of files: an embedded one, and one whose hosts act as if they shared no disk."""

import os
from pathlib import Path

import pytest

from clusters import TcpCluster

FAR = {"GRAINFLOW_COPY_FILES": "1"}


def start_far_host(cluster, name, *flags, procs=1, **options):
    """Its cache is in the folder that this returns as the process's `tmp`."""
    (tmp := cluster.folder / f"tmp-{name}").mkdir(exist_ok=True)
    host = cluster.start_worker(name, *flags, procs=procs, TMPDIR=str(tmp), **FAR, **options)
    host.tmp = tmp
    return host


@pytest.fixture(scope="module")
def far_cluster(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("far")) as cluster:
        cluster.start_broker()
        cluster.hosts = [start_far_host(cluster, name) for name in ("a", "b")]
        yield cluster


@pytest.fixture
def far(far_cluster, tmp_path, monkeypatch):
    """A client of two hosts, in an empty current folder."""
    monkeypatch.chdir(tmp_path)
    with far_cluster.client() as client:
        client.wait_for_workers(2)
        yield client


@pytest.fixture(params=["embedded", "far"])
def either(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.getfixturevalue("client" if request.param == "embedded" else "far")


def write(tree, top="."):
    """`tree` maps names to text or bytes."""
    for name, content in tree.items():
        (path := Path(top, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def tree_of(top):
    """The text of every file below it, hidden ones too, by relative name."""
    paths = [Path(folder, name) for folder, _, names in os.walk(top) for name in names]
    return {str(path.relative_to(top)): path.read_text() for path in paths}


ODD_NAMES = [
    "two words.txt",
    'it\'s "quoted".txt',
    "$(touch hacked).txt",
    "`touch hacked`;*.txt",
    "new\nline.txt",
    "café ñ 漢.txt",
    "-rf.txt",
    "..dots..txt",
    "{}{1}.txt",
    os.fsdecode(b"not utf-8 \xff.txt"),
]
