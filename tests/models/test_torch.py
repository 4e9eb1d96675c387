"""With the real PyTorch and Optuna, which `.ci/run` installs in an environment of its own."""

import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

import grainflow as gf
from clusters import COMMAND, TOKEN, pids
from namespaces import Network

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def pair():
    with gf.LocalCluster(2, device="cpu") as cluster, gf.Client(cluster) as client:
        yield client


def add_ranks(comm, failing=None):
    torch.distributed.init_process_group()
    if comm.rank == failing:
        raise ValueError("on purpose")
    total = torch.tensor([comm.rank + 1])
    torch.distributed.all_reduce(total)
    return torch.distributed.get_rank(), int(total)


def test_a_process_group_needs_no_set_up_and_leaves_nothing_behind(pair):
    pair.wait_for_workers(2)
    before = pids(pair)
    for _ in range(2):
        assert pair.gang(add_ranks, 2) == [(0, 3), (1, 3)]
    left = pair.on_each_worker(lambda: torch.distributed.is_initialized() or "RANK" in os.environ)
    assert not any(left.values()) and pids(pair) == before


def test_it_works_again_after_a_failed_run(pair):
    with pytest.raises(ValueError, match="on purpose"):
        pair.gang(add_ranks, 2, 1)
    assert pair.gang(add_ranks, 2) == [(0, 3), (1, 3)]


def run_example(name, client):
    command = [sys.executable, Path(__file__).parents[2] / "examples" / name]
    return subprocess.check_output(command, env=os.environ | {"GRAINFLOW_ADDRESS": client.address}, text=True)


def test_the_sweep_example_prunes_trials_and_its_workers_survive(pair):
    pytest.importorskip("optuna")
    pair.wait_for_workers(2)
    before = pids(pair)
    pruned, loss = re.fullmatch(r"(\d+) of 30 .*\nThe best loss is (\S+),.*\n", run_example("sweep.py", pair)).groups()
    assert 0 < int(pruned) < 30 and float(loss) < 0.6 and pids(pair) == before


def test_the_ddp_example_learns_and_its_ranks_agree(pair):
    printed = run_example("ddp.py", pair)
    assert float(re.fullmatch(r"Loss (\S+)\. The 2 ranks have the same weights.\n", printed)[1]) < 0.05


def test_a_kept_model_with_auto_backs_off_when_the_allocator_refuses(pair):
    @gf.keep
    def model():
        torch.manual_seed(0)
        return torch.nn.Linear(4, 1).requires_grad_(False)

    def infer(rows):
        time.sleep(0.005)
        if len(rows) > 50:
            torch.empty(1 << 60, dtype=torch.uint8)
        return model()(torch.tensor(rows)).flatten().tolist()

    rows = torch.rand(3000, 4)
    round = pair.job(infer, rows.tolist(), vectorize="auto").run()
    assert round.results == pytest.approx(model()(rows).flatten().tolist(), abs=1e-5)
    assert 8 <= max(round.batch_sizes.values()) <= 50


def test_a_reported_loss_arrives_as_a_number(pair):
    reports = []
    pair.map(lambda _: gf.report(loss=torch.ones(1, requires_grad=True).sum()), [0], on_report=reports.append)
    assert [(report.values, type(report.values["loss"])) for report in reports] == [({"loss": 1}, float)]


@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_it_works_across_hosts_whichever_has_rank_0(tmp_path):
    """The first host's worker reaches the broker by loopback, which is of no use to the second."""
    source = """
        import torch, grainflow as gf

        def add_ranks(comm):
            torch.distributed.init_process_group()
            torch.distributed.all_reduce(total := torch.tensor([comm.rank + 1]))
            return gf.device().name, int(total)

        with gf.Client("tcp://127.0.0.1:7555", connect_timeout=60) as client:
            print(sorted(client.gang(add_ranks, 2)))
    """
    for near, far in ("a", "b"), ("b", "a"):
        with Network() as network:
            broker, _ = network.add_host("one"), network.add_host("two")
            environment, flags = os.environ | {"GRAINFLOW_TOKEN": TOKEN}, ["--device", "cpu", "--procs", "1"]
            processes = [
                subprocess.Popen(network.command_on(host, [*COMMAND, *arguments]), env=environment, process_group=0)
                for host, arguments in (
                    ("one", ["broker", "--bind", "tcp://0.0.0.0:7555"]),
                    ("one", ["worker", "tcp://127.0.0.1:7555", "--name", near, *flags]),
                    ("two", ["worker", f"tcp://{broker}:7555", "--name", far, *flags]),
                )
            ]
            try:
                script = network.command_on("one", [sys.executable, "-c", textwrap.dedent(source)])
                printed = subprocess.check_output(script, env=environment, text=True, timeout=140)
            finally:
                for process in processes:
                    os.killpg(process.pid, 9)
                    process.wait()
        assert printed == "[('a', 3), ('b', 3)]\n"
