"""A host's cache of environments."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

import grainflow as gf
from grainflow_gpuworker.environments import store
from grainflow_protocol.environments.reading import read_env

pytestmark = pytest.mark.usefixtures("offline")


def test_a_host_that_has_the_clients_packages_builds_nothing():
    assert store.provide(read_env("mine")).variables == {}
    assert not store.root().exists()


def test_a_failed_build_gives_uvs_words_without_the_password_and_leaves_nothing():
    with pytest.raises(gf.BuildError, match=r"index\.example/gone") as caught:
        store.provide(read_env(["gone @ https://me:hunter2@index.example/gone-1.0-py3-none-any.whl?key=hunter2"]))
    assert "hunter2" not in str(caught.value)
    assert [each.name for each in store.root().iterdir() if each.is_dir()] == ["uv"]


@pytest.mark.slow
def test_a_python_that_the_host_lacks_is_named():
    with pytest.raises(gf.BuildError, match=r"Install Python 3\.99 on the host"):
        store.provide(replace(read_env([]), python="3.99"))


@pytest.mark.slow
def test_a_copy_goes_without_what_the_index_lacks_or_cannot_build(wheels, tmp_path):
    (source := tmp_path / "needs_gcc-1.0").mkdir()
    (source / "setup.py").write_text("raise SystemExit('no compiler')")
    shutil.make_archive(str(wheels.folder / source.name), "gztar", tmp_path, source.name)
    lines = ["sample==1.0", "pywin32==311", "private==1.0", "needs-gcc==1.0"]
    ready = store.provide(replace(read_env(lines), is_copy=True))
    assert sorted(ready.notes[0].split(", which")[0].removeprefix("goes without ").split(", ")) == [
        "needs-gcc==1.0",
        "private==1.0",
        "pywin32==311",
    ]
    assert subprocess.check_output([ready.python, "-c", "import sample, grainflow; print(sample.VERSION)"]) == b"1.0\n"


@pytest.mark.slow
def test_one_build_serves_all_who_ask_and_only_unused_ones_are_evicted(monkeypatch):
    monkeypatch.setenv("GRAINFLOW_ENV_CACHE", "1")
    first, second, third = (read_env([line]) for line in ("sample==1.0", "sample==2.0", "sample"))
    with ThreadPoolExecutor() as pool:
        held = list(pool.map(store.provide, [first] * 3))
    assert len({os.lstat(each.python).st_ctime_ns for each in held}) == 1
    store.provide(second).close()
    store.provide(third).close()
    assert [store.find(spec) is not None for spec in (first, second, third)] == [True, False, True]


@pytest.mark.slow
def test_an_environment_whose_interpreter_has_gone_is_built_again():
    os.unlink(python := store.provide(read_env([])).python)
    assert store.provide(read_env([])).python == python and os.path.exists(python)
