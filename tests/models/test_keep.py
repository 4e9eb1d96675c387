"""`gf.keep`: values that last across jobs and runs, and give way when they must."""

import functools
import math
import multiprocessing
import os
import random
import textwrap
import threading
import time
import uuid
from datetime import timedelta

import pytest
from click.testing import CliRunner

import grainflow as gf
from clusters import eventually
from cuda_clusters import standin_cluster
from grainflow.cli.main import main
from scripts import run_script
from standin_device import Card

MIB = 1 << 20


@pytest.fixture(scope="module")
def cluster():
    with gf.LocalCluster(1, device="cpu") as cluster:
        yield cluster


@pytest.fixture
def one(cluster):
    with gf.Client(cluster) as client:
        yield client


def new_model(idle="5m", load_s=0.0):
    """Each load gives a new number, and no two of these functions share a value."""
    salt = uuid.uuid4().hex

    @gf.keep(idle=idle)
    def model(name="mini", **options):
        time.sleep(load_s)
        return salt, uuid.uuid4().int

    return model


def kept(client):
    return [value.name for worker in client.workers() for value in worker.kept]


def test_a_value_is_loaded_once_for_given_arguments_across_calls_and_clients(one, cluster):
    model = new_model()
    (first,) = set(one.map(lambda _: model("a"), range(50)))
    assert one.job(lambda _: model(name="a"), [0]).run().results == [first]
    assert one.executor().submit(model, "a").result() == first
    with gf.Client(cluster) as other:
        assert other.map(model, ["a"]) == [first]
    calls = [("b",), (1,), (True,), (1.0,), ([1],), ({"x": 1},), ("mini",), ()]
    values = one.map(lambda args: model(*args), calls)
    assert len({first, *values}) == len(calls) and values[-1] == values[-2]
    assert len(set(one.map(lambda _: (model(a=1, b=2), model(b=2, a=1)), [0])[0])) == 1


def test_it_serves_as_setup_and_lanes_share_one_load(one):
    model = new_model(load_s=0.05)
    states = [one.map(lambda _: gf.device().state, range(3), setup=model) for _ in range(2)]
    assert len({*states[0], *states[1]}) == 1
    one.map(lambda _: time.sleep(0.01), range(8), lanes=4)
    assert len(set(one.map(lambda n: time.sleep(0.01) or (n > 3 and model("late")), range(16), lanes=4))) == 2


def test_loading_is_setup_time_and_is_not_held_against_the_timeout(one):
    model = new_model(load_s=0.6)
    round = one.job(lambda _: model()[0], range(4), timeout=0.3).run()
    assert round.setup_seconds >= 0.5 and round.times["local-0"].compute < round.times["local-0"].setup


def test_a_grain_draws_the_same_whether_its_worker_was_warm_or_cold(one):
    noise = gf.keep(lambda salt: gf.rng().random())
    salt = uuid.uuid4().hex
    cold, warm = (one.map(lambda _: (gf.rng().random(), noise(salt), gf.rng().random()), [0], seed=1) for _ in "ab")
    assert cold == warm


def test_the_global_generators_are_left_as_they_were(one):
    noise, salt = gf.keep(lambda salt: random.random()), uuid.uuid4().hex
    cold, warm = (one.map(lambda _: (random.seed(1), noise(salt), random.random()), [0]) for _ in "ab")
    assert cold == warm


MODEL = None


def test_a_setup_may_hand_over_by_a_global_or_by_the_device_s_state(one):
    @gf.keep
    def setup(device):
        global MODEL
        MODEL = device.state = uuid.uuid4()

    first, second = (one.map(lambda _: (MODEL, gf.device().state), [0], setup=setup)[0] for _ in "ab")
    assert first == second and None not in first


def test_a_method_loads_once_although_its_object_changes_and_partials_do_not_displace_each_other(one):
    class Embedder:
        def __init__(self, name):
            self.name, self.calls = name, 0

        @gf.keep
        def model(self):
            return uuid.uuid4()

        def __call__(self, _):
            self.calls += 1
            return self.model()

    assert len({value for name in "aab" for value in one.map(Embedder(name), range(5))}) == 2
    a, b = (gf.keep(functools.partial(lambda name: uuid.uuid4(), name)) for name in "ab")
    assert len({one.map(lambda _, load=load: load(), [0])[0] for load in (a, b, a, b)}) == 2


def test_a_forked_child_loads_at_most_once_and_inherits_what_is_there(one):
    model = new_model()

    def in_child(name):
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        context.Process(target=lambda: theirs.send({model(name) for _ in range(3)})).start()
        return ours.recv()

    warm = set(one.map(model, ["warm"]))
    inherited, own = one.map(in_child, ["warm", "cold"])
    assert inherited == warm and len(own) == 1


def test_a_failed_load_is_not_kept(one, tmp_path):
    read = gf.keep(lambda: (tmp_path / "weights").read_text())
    with pytest.raises(FileNotFoundError):
        one.map(lambda _: read(), [0])
    (tmp_path / "weights").write_text("here")
    assert one.map(lambda _: read(), [0]) == ["here"]


def test_status_lists_a_value_until_it_has_been_idle_for_long_enough(one):
    model, lasting = new_model(idle=0.3), new_model(idle=None)
    with one.job(lambda _: (model("[red]brief"), lasting("lasting")), [0]) as job:
        first = job.run().results[0]
        assert "local-0 keeps: " in (shown := CliRunner().invoke(main, ["status", one.address]).output)
        assert "model('[red]brief')" in " ".join(shown.split())
    eventually(lambda: "model('[red]brief')" not in kept(one))
    second = one.map(lambda _: (model("[red]brief"), lasting("lasting")), [0])[0]
    assert first[0] != second[0] and first[1] == second[1]
    one.on_each_worker(lasting.cache_clear)
    assert "model('lasting')" not in kept(one)


def test_status_shows_no_argument_that_may_be_a_secret(cluster):
    @gf.keep
    def connect(name, other, api_key=None, **options):
        return name

    def grain(_):
        connect("a", "Bearer " + os.environ["SENT"])
        connect("b", "db://me:hunter2@host")
        connect("c", 1, "hunter2", token=b"hunter2")
        os.environ["OWN_PASSWORD"] = "swordfish"
        connect("d", "swordfish")

    with gf.Client(cluster, variables={"SENT": "hunter2" * 20}) as client:
        client.map(grain, [0])
        eventually(lambda: sum(name.startswith("connect(") for name in kept(client)) == 4)
        assert sorted(name for name in kept(client) if name.startswith("connect(")) == [
            "connect('a', <str>)",
            "connect('b', <str>)",
            "connect('c', 1, <str>, token=<bytes>)",
            "connect('d', <str>)",
        ]


def test_a_changed_file_broadcast_or_variable_loads_afresh(cluster, tmp_path):
    (path := tmp_path / "weights").write_text("one")
    read, file = gf.keep(lambda file: (file.read_text(), uuid.uuid4())), gf.File(path)
    with gf.Client(cluster) as client:
        first = client.map(read, [file])
        assert client.map(read, [file]) == first
        path.write_text("three")
        assert client.map(read, [file])[0][0] == "three"
        unpack = gf.keep(lambda shared: shared.value)
        assert client.map(unpack, [client.broadcast(1), client.broadcast(2)]) == [1, 2]
    size = gf.keep(lambda: os.environ["SIZE"])
    for value in "small", "large":
        with gf.Client(cluster, variables={"SIZE": value}) as client:
            assert client.map(lambda _: size(), [0]) == [value]


SCRIPT = """
    import dataclasses, enum, importlib, uuid
    import grainflow as gf
    import loaders, plugin, unrelated

    class Size(enum.Enum):
        MINI = 1

    @dataclasses.dataclass
    class Net:
        id: int
        size: Size = Size.MINI

    SCALE = {scale}

    @gf.keep
    def model(name):
        import weights
        return Net(uuid.uuid4().int), SCALE * weights.value() {code}

    def grain(_):
        net, other = model("mini")[0], loaders.other()
        assert isinstance(net, Net) and net.size is Size.MINI and isinstance(other, loaders.Other)
        assert plugin.N == by_name("plugin")
        return unrelated.X, model("mini"), other

    @gf.keep
    def by_name(name):
        return importlib.import_module(name).N

    with gf.Client() as client:
        _, (net, value), other = client.map(grain, [0])[0]
    assert type(net) is Net and type(other) is loaders.Other
    print(net.id, value, other.id)
"""
LOADERS = """
    import uuid
    import grainflow as gf

    class Other:
        def __init__(self):
            self.id = uuid.uuid4().int

    @gf.keep
    def other():
        return Other()
"""


def test_a_value_lasts_across_runs_until_its_code_captures_or_imports_change(tcp, tmp_path):
    tcp.start_broker()
    tcp.start_worker("box")
    (project := tmp_path / "project").mkdir()
    files = {"loaders": LOADERS, "unrelated": "X = 1", "deep": "N = 1", "plugin": "N = 1"}
    files["weights"] = "import deep\ndef value(): return deep.N"
    variables = {"GRAINFLOW_ADDRESS": tcp.address, "GRAINFLOW_TOKEN": tcp.environment["GRAINFLOW_TOKEN"]}

    def run(scale=1, code="", **edits):
        files.update(edits)
        for name, text in files.items():
            (project / f"{name}.py").write_text(textwrap.dedent(text))
        source = SCRIPT.format(scale=scale, code=code)
        return run_script(project, source, PYTHONDONTWRITEBYTECODE="1", **variables).split()

    first = run()
    assert run(unrelated="X = 22", plugin="N = 22") == first
    runs = [run(scale=2), run(scale=2, code="+ 1"), run(scale=2, code="+ 1", deep="N = 10")]
    assert [value for _, value, _ in runs] == ["2", "3", "21"] and {other for _, _, other in runs} == {first[2]}
    last = run(scale=2, code="+ 1", loaders=LOADERS + "\n    Y = 1")
    assert last[:2] == runs[-1][:2] and last[2] != first[2]
    assert sorted(kept(tcp.client())) == [
        "by_name('plugin')",
        "model('mini')",
        "other()",
    ]  # the older versions have gone


def test_a_value_outlasts_the_broker(tcp):
    tcp.start_broker()
    tcp.start_worker("box")
    client, model = tcp.client(), new_model()
    first = client.map(model, ["a"])
    tcp.signal_host(tcp.broker, 9)
    tcp.start_broker()
    eventually(lambda: kept(client) == ["model('a')"])
    assert client.map(model, ["a"]) == first


def test_a_short_job_stays_on_the_warm_worker_and_a_long_one_warms_the_other():
    model = new_model(load_s=0.8)

    def grain(seconds):
        return model() and (time.sleep(seconds) or gf.device().name)

    with gf.LocalCluster(2, device="cpu") as cluster, gf.Client(cluster) as client:
        client.wait_for_workers(2)
        (warm,) = client.map(grain, [0])
        assert set(client.map(lambda _: model() and gf.device().name, range(20))) == {warm}
        assert len(set(client.map(grain, [0.02] * 100))) == 2


@pytest.fixture(scope="module")
def small_card(tmp_path_factory):
    folder = tmp_path_factory.mktemp("standin")
    with standin_cluster(folder, cards=[Card(memory=256 * MIB)]) as cluster, gf.Client(cluster) as client:
        yield client


@gf.keep
def weights(name, size=100 * MIB):
    return gf.device().xp.empty(size, "uint8")


def test_idle_values_give_way_before_anything_fails(small_card):
    client = small_card
    assert client.map(lambda name: weights(name).size, "abcde") == [100 * MIB] * 5
    assert len(kept(client)) == 2
    assert client.map(lambda _: gf.device().xp.empty(220 * MIB, "uint8").size, [0]) == [220 * MIB]
    client.map(lambda name: weights(name).size, "ab")
    state = client.map(lambda _: gf.device().state.size, [0], setup=lambda device: device.xp.empty(220 * MIB, "uint8"))
    assert state == [220 * MIB] and not kept(client)
    client.map(lambda name: weights(name).size, "ab")
    whole = client.map(
        lambda xs: [gf.device().xp.empty(len(xs) * 50 * MIB, "uint8").size] * len(xs), range(4), vectorize=4
    )
    assert whole == [200 * MIB] * 4
    with pytest.raises(MemoryError):  # one grain needs all three, so nothing can give way
        client.map(lambda _: len([weights(name) for name in "abc"]), [0])


def test_the_values_of_another_process_on_the_card_give_way_too(tmp_path):
    with standin_cluster(tmp_path, cards=[Card(memory=256 * MIB)]) as cluster, gf.Client(cluster) as client:
        client.map(lambda name: weights(name).size, "ab")
        assert client.map(lambda _: gf.device().xp.empty(200 * MIB, "uint8").size, [0], isolate=True) == [200 * MIB]


def test_in_a_plain_loop_it_is_a_cache():
    calls = []

    @gf.keep
    def fibonacci(n):
        """Its own words."""
        calls.append(n)
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(20) == fibonacci(n=20) == 6765 and len(calls) == 21
    fibonacci.cache_clear()
    assert fibonacci(1) == 1 and len(calls) == 22
    assert (fibonacci.__name__, fibonacci.__doc__) == ("fibonacci", "Its own words.")


def test_a_checkpoint_resumes_with_it(one, tmp_path):
    double = gf.keep(lambda n: 2 * n)
    rounds = []
    for _ in "ab":
        with one.job(lambda n: double(n), range(3), checkpoint=tmp_path / "run.db") as job:
            rounds.append(job.run())
        double(7)
    assert [(round.results, round.restored) for round in rounds] == [([0, 2, 4], 0), ([0, 2, 4], 3)]


@pytest.mark.parametrize("idle", [0, 1.5, "10m", "1h30m", timedelta(minutes=1), None, math.inf])
def test_idle_times(idle):
    assert gf.keep(idle=idle)(abs)(-1) == 1


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: gf.keep("10m"), TypeError, r"idle='10m'"),
        (lambda: gf.keep(idle="soon"), ValueError, "not a duration"),
        (lambda: gf.keep(idle=-1), ValueError, "0 seconds or more"),
        (lambda: gf.keep(lambda: (yield)), TypeError, "generator"),
        (lambda: gf.keep([]), TypeError, "must be callable"),
        (lambda: gf.keep(id)(threading.Lock()), TypeError, "cannot compare a lock"),
    ],
)
def test_mistakes_are_named(call, kind, text):
    with pytest.raises(kind, match=text):
        call()
