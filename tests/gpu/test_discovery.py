"""Finding devices. The GPUs are the stand-in's, so those checks run in a subprocess."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import grainflow as gf
import standin_device
from cuda_clusters import standin_cluster
from grainflow_gpuworker.host import cpus, nvml, visibility
from grainflow_gpuworker.host.discovery import find_slots
from grainflow_protocol.errors import DeviceError
from standin_device import Card, MigSlice

GIB = 1 << 30
SMALL = Card(name="Small", uuid="GPU-aaaa1111-1111-1111-1111-111111111111", memory=2 * GIB)
BIG = Card(name="Big", uuid="GPU-aaaa2222-2222-2222-2222-222222222222", memory=8 * GIB)
TWIN = replace(BIG, uuid="GPU-bbbb3333-3333-3333-3333-333333333333")
SLICES = [MigSlice(uuid="MIG-cccc", memory=GIB), MigSlice(uuid="MIG-dddd", memory=3 * GIB, profile="3g.40gb")]
SLICED = Card(name="Sliced", uuid="GPU-eeee", memory=8 * GIB, mig_slices=SLICES)

DISCOVER = """
import json, sys, warnings
import msgspec
from grainflow_gpuworker.host import nvml
from grainflow_gpuworker.host.discovery import find_slots
from grainflow_protocol.errors import DeviceError
exec(sys.argv[2])
found = {"slots": [], "error": "", "children": []}
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and found["children"].append(args[0]))
with warnings.catch_warnings(record=True) as caught:
    try:
        found["slots"] = msgspec.to_builtins(find_slots(*json.loads(sys.argv[1])))
    except DeviceError as error:
        found["error"] = str(error)
found["warnings"] = [str(warning.message) for warning in caught]
found["loaded"] = sorted({"cupy", "numpy", "pynvml"} & set(sys.modules))
print(json.dumps(found))
"""


def discover_in_child(environment, device="auto", procs=None, prepare=""):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
    command = [sys.executable, "-c", DISCOVER, json.dumps([device, procs]), prepare]
    return json.loads(subprocess.check_output(command, env=inherited | environment))


@pytest.fixture
def discover(tmp_path):
    if reason := standin_device.unavailable_reason():
        pytest.skip(reason)

    def run(cards, device="auto", procs=None, *, visible=None, variables=(), table=(), prepare="", **machine):
        environment = standin_device.environment(tmp_path, cards, **machine) | dict(variables)
        if visible is not None:
            environment["CUDA_VISIBLE_DEVICES"] = visible
        answers = Path(environment["STANDIN_DEVICE_FOLDER"], "nvml.txt")
        answers.write_text("".join(f"{line}\n" for line in table) + answers.read_text())  # the first one wins
        return discover_in_child(environment, device, procs, prepare)

    return run


def uuids(found):
    assert not found["error"]
    return [slot["uuid"] for slot in found["slots"]]


def descriptions(found):
    return [(slot["uuid"], slot["model"], slot["memory"]) for slot in found["slots"]]


# GPUs


def test_each_gpu_gets_a_slot_without_starting_cuda(discover):
    found = discover([SMALL, BIG], cuda_order=[1, 0])
    assert found["slots"] == [
        {
            "kind": "cuda",
            "memory": card.memory,
            "model": card.name,
            "uuid": card.uuid,
            "environment": {"CUDA_VISIBLE_DEVICES": card.uuid, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
            "compute_capability": [9, 0],
            "form": "card",
            "gang_listen": "auto",
            "gang_advertise": None,
            "index": index,
            "env_name": "",
            "python": "",
        }
        for index, card in enumerate([SMALL, BIG])
    ]
    assert found["loaded"] == ["pynvml"] and not found["children"]


def test_processes_on_one_gpu_share_its_memory(discover):
    found = discover([SMALL, BIG], "cuda", 2)
    assert descriptions(found) == [(SMALL.uuid, "Small", GIB)] * 2 + [(BIG.uuid, "Big", 4 * GIB)] * 2


@pytest.mark.parametrize(("own_limit", "limit"), [("", "25.0%"), ("10%", None)])
def test_a_card_of_unknown_size_is_shared_by_cupy_s_limit_unless_the_user_has_one(discover, own_limit, limit):
    found = discover([replace(BIG, refuses=["memory"])], procs=4, variables={"CUPY_GPU_MEMORY_LIMIT": own_limit})
    assert [slot["environment"].get("CUPY_GPU_MEMORY_LIMIT") for slot in found["slots"]] == [limit] * 4


@pytest.mark.slow
def test_workers_on_a_card_of_unknown_size_keep_to_their_share(tmp_path):
    card = Card(memory=GIB, refuses=["memory"])
    with standin_cluster(tmp_path, 2, cards=[card]) as cluster, gf.Client(cluster) as client:
        assert [worker.memory for worker in client.workers()] == [GIB // 2] * 2
        with pytest.raises(MemoryError, match="limit set to"):
            client.map(lambda _: gf.device().xp.empty(GIB * 3 // 4, "uint8").size, [0])


@pytest.mark.slow
def test_a_grain_sees_a_number_that_leads_its_children_to_its_own_card(tmp_path):
    def look(_):
        name = "import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)['name'].decode())"
        in_child = subprocess.check_output([sys.executable, "-c", name], text=True).strip()
        return os.environ["CUDA_VISIBLE_DEVICES"], gf.device().memory, in_child

    with standin_cluster(tmp_path, cards=[SMALL, BIG], cuda_order=[1, 0]) as cluster, gf.Client(cluster) as client:
        seen = [client.map(look, [0], needs=gf.Needs(profile=name))[0] for name in ("Small", "Big")]
    assert seen == [("0", SMALL.memory, "Small"), ("1", BIG.memory, "Big")]


@pytest.mark.parametrize(("device", "visible", "card"), [("cuda:0", None, BIG), ("auto", "1", SMALL)])
def test_name_and_memory_follow_the_uuid_when_nvml_lists_first_what_cuda_lists_last(discover, device, visible, card):
    found = discover([SMALL, BIG], device, visible=visible, cuda_order=[1, 0])
    assert descriptions(found) == [(card.uuid, card.name, card.memory)]
    assert "cupy" not in found["loaded"] and len(found["children"]) == 1


def test_bus_order_needs_no_child(discover):
    found = discover([SMALL, BIG], "cuda:0", cuda_order=[1, 0], variables={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert uuids(found) == [SMALL.uuid]
    assert not found["children"]


def test_an_order_that_cannot_be_asked_for_is_not_guessed(discover):
    error = discover([SMALL, BIG], "cuda:0", broken_cupy=True)["error"]
    assert "libcudart" in error and "grainflow[cuda13]" in error


def test_a_uuid_that_cupy_cuts_short_or_overruns_is_still_matched():
    with_zero = nvml.Gpu("GPU-aaaa0011-1111-1111-1111-111111111111")
    cards = [nvml.Gpu(SMALL.uuid), with_zero]
    assert visibility._card_with_uuid(cards, "aaaa") == with_zero
    assert visibility._card_with_uuid(cards, "aaaa" + "1" * 28 + "ff7f") == cards[0]


@pytest.mark.parametrize(
    ("device", "visible", "cards"),
    [
        ("cuda:1,cuda:0", None, [TWIN, BIG]),
        ("cuda:0", "1, 0", [TWIN]),
        ("auto", f"GPU-bb,{BIG.uuid}", [TWIN, BIG]),
        ("auto", "1,-1,0", [TWIN]),
        ("auto", "0,7,1", [BIG]),
        ("auto", "0,GPU-,1", [BIG]),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(discover, device, visible, cards):
    found = discover([BIG, TWIN], device, visible=visible)
    assert uuids(found) == [card.uuid for card in cards]
    assert not found["children"]


@pytest.mark.parametrize("visible", ["", "-1", "GPU-ffff,0"])
def test_hidden_gpus_leave_the_cpu(discover, visible):
    assert [slot["kind"] for slot in discover([BIG], procs=1, visible=visible)["slots"]] == ["cpu"]


@pytest.mark.parametrize(
    ("device", "visible", "words"),
    [
        ("cuda", "", "no GPU is visible with CUDA_VISIBLE_DEVICES=''"),
        ("cuda:2", None, "only cuda:0 to cuda:1"),
        ("cuda:1", "1", "only cuda:0 is"),
        ("auto", "0,GPU-aaaa", "twice"),
        ("auto", f"MIG-{BIG.uuid}/1/0", "nvidia-smi -L"),
    ],
)
def test_a_gpu_that_cannot_be_had_is_an_error(discover, device, visible, words):
    assert words in discover([BIG, TWIN], device, visible=visible)["error"]


def test_each_mig_slice_gets_a_slot(discover):
    assert descriptions(discover([replace(SLICED, refuses=["memory"]), BIG])) == [
        ("MIG-cccc", "Sliced MIG 1g.10gb", GIB),
        ("MIG-dddd", "Sliced MIG 3g.40gb", 3 * GIB),
        (BIG.uuid, "Big", 8 * GIB),
    ]
    assert uuids(discover([SLICED], visible="MIG-dd")) == ["MIG-dddd"]
    assert uuids(discover([SLICED], "cuda:1", visible="MIG-dddd,MIG-cccc")) == ["MIG-cccc"]


def test_no_card_goes_by_number_beside_one_in_mig_mode(discover):
    assert [slot["index"] for slot in discover([SLICED, BIG])["slots"]] == [None] * 3


def test_mig_mode_without_slices_is_an_error(discover):
    assert "has no slices" in discover([BIG], table=["100.mig_mode 0 1"])["error"]


def test_fields_are_refused_one_by_one(discover):
    cards = [
        replace(SMALL, refuses={"name": 999, "mig_mode": 3}),
        replace(BIG, refuses={"memory": 4, "compute_capability": 13}),
    ]
    assert descriptions(discover(cards)) == [(SMALL.uuid, "NVIDIA GPU", 2 * GIB), (BIG.uuid, "Big", 0)]


@pytest.mark.parametrize("answer", ["0.card0 15 0", "100.uuid 3 0"], ids=["lost", "nameless"])
def test_a_bad_card_is_left_out_with_a_warning(discover, answer):
    found = discover([SMALL, BIG], table=[answer])
    assert uuids(found) == [BIG.uuid] and found["slots"][0]["index"] is None
    assert len(found["warnings"]) == 1 and "left out" in found["warnings"][0]


def test_another_jobs_card_is_not_counted(discover):
    found = discover([BIG, TWIN], visible="0", table=["0.card0 4 0"])
    assert uuids(found) == [TWIN.uuid] and not found["warnings"]
    assert found["slots"][0]["index"] is None


def test_a_broken_driver_is_an_error(discover):
    error = discover([BIG], table=["0.count 18 0"])["error"]
    assert "version mismatch" in error and "--device cpu" in error


@pytest.mark.parametrize("has_card", [True, False])
def test_an_unloaded_driver_is_an_error_only_where_there_is_a_card(discover, tmp_path, has_card):
    write(tmp_path / "pci/0000:01:00.0", {"vendor": "0x10de" if has_card else "0x8086", "class": "0x030200"})
    prepare = f"""
import pathlib, pynvml, unittest.mock
nvml.PCI_DEVICES = pathlib.Path({str(tmp_path / "pci")!r})
pynvml.nvmlInit = unittest.mock.Mock(side_effect=pynvml.NVMLError_DriverNotLoaded())
"""
    found = discover([BIG], procs=1, prepare=prepare)
    assert ("Driver Not Loaded" in found["error"]) == has_card
    assert [slot["kind"] for slot in found["slots"]] == ([] if has_card else ["cpu"])


def test_a_running_driver_without_its_library_is_an_error(monkeypatch, tmp_path):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(nvml, "_library_loads", lambda: False)
    monkeypatch.setattr(nvml, "DRIVER_NODE", tmp_path)
    with pytest.raises(DeviceError, match="libnvidia-ml"):
        find_slots()


@pytest.mark.parametrize(
    ("driver", "capability", "words"),
    [
        (13000, (9, 0), "grainflow[cuda13]"),
        (13000, (7, 0), "grainflow[cuda12]"),
        (12040, (9, 0), "grainflow[cuda12]"),
        (11080, (8, 0), "too old"),
    ],
)
def test_a_gpu_without_cupy_names_the_extra_to_install(discover, driver, capability, words):
    cards = [replace(BIG, compute_capability=capability)]
    found = discover(cards, table=[f"0.cuda_version 0 {driver}"], prepare="sys.modules['cupy'] = None")
    assert words in found["error"] and "--device cpu" in found["error"]


# Arguments


@pytest.mark.parametrize("device", ["", "gpu", "cuda:", "cuda:-1", "cuda:0,cpu", "cuda:0,", "cuda:0,cuda:0"])
def test_bad_device_text_is_named(device):
    with pytest.raises(DeviceError) as error:
        find_slots(device)
    assert repr(device) in str(error.value)


def test_there_must_be_a_process():
    with pytest.raises(DeviceError, match="--procs"):
        find_slots("cpu", 0)


# CPUs


def test_a_host_without_a_gpu_loads_nothing_slow():
    if nvml._library_loads() or nvml.DRIVER_NODE.exists():
        pytest.skip("this host has an NVIDIA driver")
    found = discover_in_child({})
    assert [slot["kind"] for slot in found["slots"]] == ["cpu"] * cpus.usable_cores()
    assert found["loaded"] == []


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Sixteen cores and 64 GiB, with `tmp_path` for both /proc/self and the control groups."""
    monkeypatch.setattr(cpus, "PROC", tmp_path)
    monkeypatch.setattr(cpus, "_physical_memory", lambda: 64 * GIB)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    return tmp_path


def test_cpu_slots_divide_the_host_and_keep_to_one_thread(host, monkeypatch):
    for name in ("OMP", "OPENBLAS", "MKL"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    assert [slot.memory for slot in find_slots("cpu")] == [4 * GIB] * 16
    slots = find_slots("cpu", 2)
    assert [(slot.kind, slot.memory) for slot in slots] == [("cpu", 32 * GIB)] * 2
    assert {slots[0].environment[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")} == {"1"}


@pytest.mark.parametrize(
    ("asked", "procs", "threads"), [("8", 1, "8"), ("16", 4, "4"), ("16", 32, "1"), ("4,2", 1, "1")]
)
def test_a_cpu_slot_has_the_threads_asked_for_within_its_part_of_the_cores(host, monkeypatch, asked, procs, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setenv("MKL_NUM_THREADS", "1")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    environment = find_slots("cpu", procs)[0].environment
    assert [environment[f"{name}_NUM_THREADS"] for name in ("OMP", "OPENBLAS", "MKL")] == [threads, threads, "1"]


@pytest.mark.parametrize(
    ("own", "parent", "cores"),
    [("max", "max", 16), (250_000, "max", 2), ("max", 400_000, 4), (800_000, 300_000, 3), (5_000, "max", 1)],
)
def test_cgroup_v2_limits_count_up_the_tree(host, own, parent, cores):
    files = {
        "cgroup": "0::/pod/task",
        "mountinfo": f"30 20 0:26 / {host}/tree rw,nosuid shared:4 - cgroup2 cgroup2 rw",
        "tree/pod/task/cpu.max": f"{own} 100000",
        "tree/pod/task/memory.max": "max",
        "tree/pod/cpu.max": f"{parent} 100000",
        "tree/pod/memory.max": 12 * GIB,
    }
    write(host, files)
    assert [slot.memory for slot in find_slots("cpu")] == [12 * GIB // cores] * cores


@pytest.mark.parametrize(("quota", "cores"), [(-1, 16), (300_000, 3), (6_400_000, 16)])
def test_cgroup_v1_limits_count_in_a_container(host, quota, cores):
    files = {
        "cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n0::/",
        "mountinfo": f"31 20 0:27 /docker/abc {host}/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        f"32 20 0:28 /docker/abc {host}/memory ro - cgroup cgroup rw,memory",
        "cpu/cpu.cfs_quota_us": quota,
        "cpu/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 6 * GIB,
    }
    write(host, files)
    assert [slot.memory for slot in find_slots("cpu")] == [6 * GIB // cores] * cores
