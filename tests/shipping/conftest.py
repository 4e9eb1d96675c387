import importlib
import sys
import textwrap

import pytest

from clusters import TcpCluster


@pytest.fixture(scope="session")
def lone_cluster(tmp_path_factory):
    """One worker, which every client's grains must share, and which has none of the client's surroundings."""
    folder = tmp_path_factory.mktemp("lone")
    with TcpCluster(folder, TMPDIR=str(folder)) as cluster:
        cluster.start_broker()
        cluster.worker = cluster.start_worker("w", ONLY_THERE="the worker's secret", EVERYWHERE="the worker's")
        cluster.client().wait_for_workers(1)
        yield cluster


@pytest.fixture
def alone(lone_cluster):
    with lone_cluster.client() as client:
        yield client


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file of a project that only the client has on its path."""
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.syspath_prepend(project)
    monkeypatch.chdir(project)
    before = set(sys.modules)

    def write(name, text=""):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(textwrap.dedent(text))
        importlib.invalidate_caches()

    yield write
    for name in set(sys.modules) - before:
        if str(project) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]
