"""`device.state` belongs to one job on one worker, however it was set."""

import grainflow as gf


def count(_):
    device = gf.device()
    device.state = (device.state or 0) + 1
    return device.name, device.state


def test_state_that_grains_set_lasts_for_their_job_alone(client):
    for _ in range(2):
        seen = {}
        for worker, number in client.map(count, range(50)):
            seen.setdefault(worker, []).append(number)
        assert all(sorted(numbers) == list(range(1, len(numbers) + 1)) for numbers in seen.values())


def test_setup_may_set_the_state_instead_of_returning_it(client):
    def setup(device):
        device.state = "set"

    assert client.map(lambda _: gf.device().state, range(4), setup=setup) == ["set"] * 4
