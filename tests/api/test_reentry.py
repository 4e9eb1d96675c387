"""A client that is used from a signal handler, or by its own items, does not wait for itself."""

import pytest

import grainflow as gf
from scripts import run_script


def test_a_signal_handler_may_use_and_close_the_client_that_is_waiting(tmp_path):
    source = """
        import os, signal, time
        import grainflow as gf

        def on_signal(*_):
            print([job.name for job in client.jobs()])
            client.close()

        def signalling(pid):
            os.kill(pid, signal.SIGTERM)
            time.sleep(60)

        signal.signal(signal.SIGTERM, on_signal)
        with gf.LocalCluster(1) as cluster, gf.Client(cluster) as client:
            try:
                client.map(signalling, [os.getpid()])
            except gf.Cancelled as error:
                print(error)
    """
    assert run_script(tmp_path, source) == "['signalling']\nthe client was closed\n"


@pytest.mark.parametrize("first_asking", [0, 5000], ids=["with the request", "when pulled"])
def test_items_that_use_their_own_client_get_an_error(client, first_asking):
    class Asking:
        def __len__(self):
            return 10_000

        def __getitem__(self, part):
            if part.stop > first_asking:
                client.workers()
            return list(range(10_000)[part])

    with pytest.raises(gf.GrainflowError, match="cannot be used by code that it is running"):
        client.map(abs, Asking())
    assert client.map(abs, [-1]) == [1]
