"""`grainflow doctor` on healthy and broken hosts, and on good and bad ways to a broker."""

import os
import re
import socket
import subprocess
import sys

import pytest

from clusters import COMMAND, TOKEN, TcpCluster
from cuda_clusters import standin_environment
from grainflow.cli import doctor
from standin_device import Card

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="brokers and workers need Linux")


@pytest.fixture
def examine(monkeypatch, capsys):
    """Gives the lines about each check, as `verdict text`."""

    def examine(address=None, device="auto", insecure=False, **environment):
        with monkeypatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            is_well = doctor.run(address, device, insecure)
        output = capsys.readouterr().out
        assert is_well == ("\nFAIL" not in output)
        found = {}
        for verdict, check, text in re.findall(r"^(ok|warn|FAIL|skip) +(\w+) +(.*)", output, re.MULTILINE):
            found.setdefault(check, []).append(f"{verdict} {text}")
        return {check: "\n".join(lines) for check, lines in found.items()}

    return examine


@pytest.fixture
def no_devices(monkeypatch):
    """Spares the tests of the network two processes each."""
    monkeypatch.setattr(doctor, "_check_devices", lambda device: ())


def with_module(environment, folder, name, source):
    (folder / f"{name}.py").write_text(source)
    return environment | {"PYTHONPATH": f"{folder}{os.pathsep}{environment['PYTHONPATH']}"}


@pytest.mark.slow
def test_a_healthy_gpu_runs_a_kernel_and_a_card_that_nvml_cannot_name_is_pointed_out(examine, tmp_path):
    cards = [Card(name="Good\x1b[31m", uuid="GPU-good"), Card(name="Odd", refuses=["uuid"])]
    found = examine(**standin_environment(tmp_path, cards=cards) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
    assert found["driver"] == "ok supports CUDA up to 13.0"
    assert found["NVML"].startswith(
        "ok Good\\x1b[31m, 1.0 GiB, compute capability 9.0, GPU-good\nwarn cannot identify Odd"
    )
    assert found["CuPy"].startswith("ok cupy-cuda13x 14.")
    assert found["kernel"] == "ok Good\\x1b[31m GPU-good: gave the right answer"


def test_a_broken_cupy_is_answered_with_the_wheel_that_suits_the_card(examine, tmp_path):
    found = examine(**standin_environment(tmp_path, cards=[Card(compute_capability=(7, 0))], broken_cupy=True))
    assert re.match(r"FAIL .*libcudart\.so\.13.*pip install 'grainflow\[cuda12\]'", found["CuPy"])
    assert found["kernel"] == "skip needs CuPy"


@pytest.mark.slow
def test_a_clash_that_lets_kernels_run_is_a_warning_with_its_command(examine, tmp_path):
    environment = standin_environment(tmp_path)
    for wheel in ("cupy_cuda12x-14.3.0", "cupy_cuda13x-14.2.0"):
        (tmp_path / f"{wheel}.dist-info").mkdir()
    found = examine(**environment | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{environment['PYTHONPATH']}"})
    assert found["CuPy"].startswith("warn cupy-cuda12x and cupy-cuda13x overwrite each other")
    assert re.search(r"uninstall .*cupy-cuda12x cupy-cuda13x .*install 'grainflow\[cuda13\]'", found["CuPy"])
    assert found["kernel"].endswith("gave the right answer")


def test_a_crash_in_native_code_is_blamed_on_its_check_and_the_rest_go_on(examine, tmp_path):
    environment = with_module(standin_environment(tmp_path), tmp_path, "pynvml", "import ctypes; ctypes.string_at(0)")
    found = examine(**environment, GRAINFLOW_TOKEN=TOKEN)
    assert found["driver"].startswith("FAIL the check crashed (Segmentation fault)")
    assert found["token"] == "ok found in GRAINFLOW_TOKEN"


def test_a_driver_that_hangs_is_given_up_on(examine, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "CHECKUP_TIMEOUT_S", 0.5)
    found = examine(**with_module(standin_environment(tmp_path), tmp_path, "pynvml", "import time; time.sleep(60)"))
    assert "FAIL the check hung for 0.5 s" in "\n".join(found.values())


@pytest.mark.slow
def test_having_no_gpu_fails_only_when_one_is_asked_for(examine, tmp_path):
    environment = standin_environment(tmp_path, cards=[])
    found = examine(**environment)
    assert "--gpus" in found["driver"]
    assert found["kernel"] == "ok CPU core: gave the right answer"
    assert not any(text.startswith("FAIL") for text in found.values())
    assert examine(device="cuda", **environment)["devices"].startswith("FAIL device 'cuda' was asked for")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("doctor")) as cluster:
        cluster.start_broker()
        cluster.start_worker("w")
        cluster.client().wait_for_workers(1)
        yield cluster


def test_the_right_token_is_accepted_and_never_shown(examine, no_devices, cluster):
    found = examine(cluster.address, GRAINFLOW_TOKEN=TOKEN)
    assert found == {
        "token": "ok found in GRAINFLOW_TOKEN",
        "broker": f"ok {cluster.address} can be reached",
        "login": "ok the broker accepts the token",
        "workers": "ok 1 of 1 can run jobs from this Python",
    }


def test_a_wrong_or_missing_token_is_told_from_a_broker_that_is_down(examine, no_devices, cluster):
    wrong = examine(cluster.address, GRAINFLOW_TOKEN="w" * 32)
    assert re.match("FAIL .* has another token: run `grainflow token`", wrong["login"])
    missing = examine(cluster.address)
    assert missing["token"].startswith("FAIL no token was found")
    assert wrong["broker"] == missing["broker"] == f"ok {cluster.address} can be reached"
    assert re.match("FAIL .* requires its token", examine(cluster.address, insecure=True)["login"])
    assert examine(GRAINFLOW_TOKEN="short")["token"].startswith("FAIL GRAINFLOW_TOKEN has 5 characters")


def test_the_command_exits_with_1_when_there_is_something_to_fix(cluster):
    done = subprocess.run([*COMMAND, "doctor", cluster.address, "--device", "cpu"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(r"ok +kernel .*\nFAIL +token +no token was found.*\n1 to fix\.\n$", done.stdout, re.DOTALL)


def test_workers_of_another_python_are_pointed_out(examine, no_devices, cluster, monkeypatch):
    monkeypatch.setattr(doctor, "PYTHON", "3.99")
    found = examine(cluster.address, GRAINFLOW_TOKEN=TOKEN)
    assert re.match(r"warn those with Python 3\.\d+ take no jobs from this Python 3\.99", found["workers"])


def test_a_closed_port_is_told_from_another_program_s(examine, no_devices, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "BROKER_TIMEOUT_S", 0.3)
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{port.getsockname()[1]}"
        assert re.match("FAIL .* nothing listens there", examine(address, GRAINFLOW_TOKEN=TOKEN)["broker"])
        port.listen()
        assert examine(address, GRAINFLOW_TOKEN=TOKEN)["login"].startswith("FAIL something listens there")
    assert re.match("FAIL .* nothing listens there", examine(f"ipc://{tmp_path}/none")["broker"])
