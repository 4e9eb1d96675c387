"""compose/slurm.sbatch on a real Slurm of one node."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import one_node_slurm
from clusters import TOKEN, eventually
from cuda_clusters import standin_environment
from standin_device import Card

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "compose/slurm.sbatch"
PI = [sys.executable, ROOT / "examples/pi.py", "--grains", "50"]
ON_THE_CPU = {"SBATCH_GRES": "none", "GRAINFLOW_DEVICE": "cpu", "GRAINFLOW_PROCS": "1"}

CANCEL_DURING_A_GRAIN = """
import subprocess, sys, time, grainflow as gf

def cancel(job):
    subprocess.run(["scancel", job])
    time.sleep(2)
    return "finished"

print(gf.Client().map(cancel, [sys.argv[1]], wait=5))
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    if reason := one_node_slurm.unavailable_reason():
        pytest.skip(reason)
    with one_node_slurm.Slurm(tmp_path_factory.mktemp("slurm")).running() as slurm:
        yield slurm


@pytest.fixture(scope="module")
def answer():
    return subprocess.check_output(["env", "CUDA_VISIBLE_DEVICES=", *PI], text=True).strip()


def test_a_program_gets_a_cluster_that_ends_with_it(slurm, answer):
    job = slurm.submit(SCRIPT, *PI, **ON_THE_CPU)
    assert slurm.ending(job) == "COMPLETED 0", slurm.output(job)
    assert answer in slurm.output(job)
    assert "Killed" not in slurm.output(job)
    processes = "sh", "-c", "cat /proc/[0-9]*/cmdline; true"
    eventually(lambda: not re.search(r"grainflow(.broker|.worker|_gpuworker)", slurm.run(*processes)))


def test_workers_take_only_the_allocated_gpu_and_the_program_s_status_is_the_job_s(slurm, tmp_path):
    program = "import grainflow as gf; print([(w.kind, w.device) for w in gf.Client().wait_for_workers(1)]); exit(7)"
    environment = standin_environment(tmp_path, cards=[Card(name="Twin"), Card(name="Twin")])
    job = slurm.submit(SCRIPT, "python", "-c", program, **environment)
    assert slurm.ending(job) == "FAILED 7", slurm.output(job)
    assert "[('cuda', 'Twin')]" in slurm.output(job)
    assert slurm.output(job).count(" is ready") == 1
    assert "--cpus-per-task" not in slurm.output(job)


@pytest.mark.parametrize(("flags", "cores", "is_told"), [([], 4, True), (["--cpus-per-task=8"], 8, False)])
def test_a_job_with_too_few_cores_for_its_gpus_is_told_the_flag(slurm, flags, cores, is_told):
    program = "import os, grainflow as gf; print(gf.Client().map(lambda _: os.environ['SLURM_CPUS_ON_NODE'], [0]))"
    job = slurm.submit("--gres=gpu:2", *flags, SCRIPT, "python", "-c", program, **ON_THE_CPU)
    assert slurm.ending(job) == "COMPLETED 0", slurm.output(job)
    assert f"['{cores}']" in slurm.output(job)
    assert ("pass --cpus-per-task=8" in slurm.output(job)) == is_told


def test_a_job_that_cannot_work_ends_at_once_and_says_why(slurm):
    bare = slurm.submit(SCRIPT, **ON_THE_CPU)
    hopeless = slurm.submit(SCRIPT, *PI, **ON_THE_CPU | {"GRAINFLOW_DEVICE": "abacus"})
    assert slurm.ending(bare) == slurm.ending(hopeless) == "FAILED 2"
    assert "set GRAINFLOW_ADDRESS" in slurm.output(bare)
    assert "unknown device 'abacus'" in slurm.output(hopeless)


def test_jobs_lend_workers_to_a_broker_outside_and_drain_when_cancelled(slurm, answer):
    cluster = {"GRAINFLOW_ADDRESS": "127.0.0.1:7000", "GRAINFLOW_TOKEN": TOKEN}
    # It ends with the namespace.
    slurm.run("sh", "-c", "grainflow broker --bind 7000 >broker.log 2>&1 &", **cluster)
    once = slurm.submit(SCRIPT, *PI, **ON_THE_CPU | cluster)
    assert (slurm.ending(once), answer in slurm.output(once)) == ("COMPLETED 0", True), slurm.output(once)

    job = slurm.submit("--array=1-2", "--time=1-02:00:00", SCRIPT, **ON_THE_CPU | cluster)
    lifetimes = """
import os, grainflow as gf
client = gf.Client()
for worker in client.wait_for_workers(2, 60):
    print(open(f"/proc/{worker.pid}/environ").read().split("GRAINFLOW_LIFETIME=")[1].split("s")[0])
"""
    first, second = map(int, slurm.run("python", "-c", lifetimes, **cluster).split())
    assert 26 * 3600 - 120 < min(first, second) <= max(first, second) <= 26 * 3600 - 60
    assert slurm.run(*PI, **cluster) == answer

    assert slurm.run("python", "-c", CANCEL_DURING_A_GRAIN, job, **cluster) == "['finished']"
    eventually(lambda: not slurm.run("squeue", "--noheader"))
    assert json.loads(slurm.run("grainflow", "status", "--json", **cluster))["workers"] == []
