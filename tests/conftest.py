import contextlib
import os
import sys

import cloudpickle
import pytest

import grainflow as gf
import scheduling
from clusters import TcpCluster, settle

# The tests start hundreds of interpreters. With bytecode turned off, each would spend most of its start compiling.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

with contextlib.suppress(ImportError):  # the tests for a real GPU need no Hypothesis
    import hypothesis

    hypothesis.settings.load_profile("ci")  # the same examples in every run, and no limits on their time


def pytest_addoption(parser):
    parser.addoption(
        "--no-standin-repeats",
        action="store_true",
        help="leave out each `gpu` test that has a `standin` case, which does the same on the stand-in",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--no-standin-repeats"):
        covered = {(item.path, item.originalname) for item in items if is_standin_case(item)}
        repeats = [
            item for item in items if item.get_closest_marker("gpu") and (item.path, item.originalname) in covered
        ]
        config.hook.pytest_deselected(items=repeats)
        items[:] = [item for item in items if item not in repeats]
    items.sort(key=scheduling.rank)


def is_standin_case(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(each, str) and each == "standin" for each in parameters)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return scheduling.by_file(config, log) if config.getvalue("dist") == "load" else None


@pytest.fixture(scope="session", autouse=True)
def no_settings_of_the_user(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("GRAINFLOW_", "CUPY_ACCELERATORS"))]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="module", autouse=True)
def test_code_travels_by_value(request):
    """As a script's does. Workers then need not import the tests, or pytest."""
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])


@pytest.fixture(scope="session")
def shared_client():
    with gf.LocalCluster(2, device="cpu") as cluster, gf.Client(cluster) as client:
        yield client


@pytest.fixture(scope="session")
def client(shared_client):
    """Two CPU workers, `local-0` and `local-1`, shared by every test that does them no harm."""
    return shared_client


@pytest.fixture(autouse=True)
def nothing_is_left_of_the_last_test(request):
    if "shared_client" in request.fixturenames:
        settle(request.getfixturevalue("shared_client"), workers=2)


@pytest.fixture
def tcp(tmp_path):
    """An empty cluster of the test's own: start its broker, and then its workers."""
    with TcpCluster(tmp_path) as cluster:
        yield cluster
