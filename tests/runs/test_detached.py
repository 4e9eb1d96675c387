"""`submit`, `logs`, `fetch`, `status` and `cancel`, with real brokers, hosts and scripts."""

import json
import os
import signal
import subprocess
import textwrap
from pathlib import Path

import psutil
import pytest
from click.testing import CliRunner

from clusters import COMMAND, TOKEN, TcpCluster, eventually
from grainflow.cli.main import main
from wheel_folder import WheelFolder

WAITS = """
    import os, subprocess, sys, time
    child = subprocess.Popen(["sleep", "600"], start_new_session=True, env={})
    print("pids", os.getppid(), os.getpid(), child.pid)
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.01)
    print("the end")
"""


class User:
    """Types commands in a project's folder."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        folder.mkdir()

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def __call__(self, *arguments, status=0, **variables):
        variables |= {"GRAINFLOW_ADDRESS": self.cluster.address, "GRAINFLOW_TOKEN": TOKEN}
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.folder)
            result = CliRunner().invoke(main, list(map(str, arguments)), env=variables, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def submit(self, *arguments, **variables):
        return self("submit", *arguments, **variables).stdout.strip()

    def run(self, id):
        return next((run for run in json.loads(self("status", "--json").stdout)["runs"] if run["id"] == id), {})

    def processes(self, id):
        """The keeper, the script and its child, of a run of `WAITS`."""
        line = eventually(lambda: self("logs", id).stdout.partition("pids")[2].partition("\n")[0])
        return [psutil.Process(int(pid)) for pid in line.split()]


def start_host(cluster, name, **variables):
    host = cluster.start_worker(name, XDG_STATE_HOME=str(cluster.folder / name), **variables)
    eventually(lambda: "is ready" in host.log.read_text())
    return host


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with TcpCluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start_broker()
        start_host(cluster, "box")
        yield cluster


@pytest.fixture
def user(cluster, tmp_path):
    return User(cluster, tmp_path / "project")


@pytest.fixture
def owner(tcp, tmp_path):
    """A user with a cluster to break."""
    tcp.start_broker()
    return User(tcp, tmp_path / "project")


def test_a_script_runs_on_the_cluster_and_its_output_status_and_files_come_back(user):
    user.write("helper.py", "def shout(text): return text.upper()")
    user.write("notes/a b.txt", "hello")
    user.write(
        "job.py",
        """
        import os, sys
        import grainflow as gf
        from helper import shout

        def work(note):
            gf.output(note.name).write_text(shout(note.read_text()))

        with gf.Client() as client:
            client.map(work, gf.files("notes"), outputs="loud")
        open("large", "wb").write(bytes(range(256)) * 20_000)
        open("empty", "w").close()
        print(sys.argv[1:], len(os.environ["NAMED"]), os.environ.get("UNNAMED"), file=sys.stderr)
        sys.exit(3)
        """,
    )
    id = user.submit("--variable", "NAMED", "job.py", "--fresh", "[red]x", NAMED="a secret", UNNAMED="1")
    assert user("logs", "-f", id, status=3).stdout == "['--fresh', '[red]x'] 8 None\n"
    assert "failed, exit status 3" in user("fetch", id[:4]).stdout
    here = user.folder / f"run-{id}"
    assert sorted(path.name for path in here.rglob("*")) == [".gitignore", "a b.txt", "empty", "large", "loud"]
    assert (here / "loud/a b.txt").read_text() == "HELLO"
    assert (here / "large").read_bytes() == bytes(range(256)) * 20_000
    assert "job.py --fresh '[red]x'" in user("status").stdout
    stored = b"".join(path.read_bytes() for path in (user.cluster.folder / "box").rglob("*") if path.is_file())
    assert b"a secret" not in stored and TOKEN.encode() not in stored

    (user.folder / "elsewhere").mkdir()
    (user.folder / "linked").mkdir()
    (user.folder / "linked/loud").symlink_to("../elsewhere")
    assert "outside linked" in user("fetch", id, "--to", "linked", status=1).stderr
    assert not list((user.folder / "elsewhere").iterdir())


@pytest.mark.slow
def test_a_run_outlasts_a_worker_and_cancel_ends_all_its_processes(user):
    user.write("waits.py", "import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)" + textwrap.dedent(WAITS))
    id = user.submit("waits.py", "never")
    processes = user.processes(id)
    user("restart", "--force")
    assert user.run(id)["state"] == "running" and not any(are_gone([each]) for each in processes)
    assert user("cancel", "waits.py").stdout == f"Cancelled waits.py ({id})\n"
    assert user.run(id)["state"] == "cancelled"
    eventually(lambda: are_gone(processes))
    assert "already ended" in user("cancel", id, status=1).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "state", "exit_status"), [(0, "died", None), (1, "failed", 137)])
def test_a_run_that_is_killed_is_not_running_and_leaves_nothing(user, victim, state, exit_status):
    user.write("waits.py", WAITS)
    id = user.submit("--fresh", "waits.py", "never")
    processes = user.processes(id)
    processes[victim].kill()
    eventually(lambda: are_gone(processes))
    assert (user.run(id)["state"], user.run(id)["exit_status"]) == (state, exit_status)
    assert state in user("logs", "-f", id, status=exit_status or 1).stderr


@pytest.mark.slow
def test_a_resumed_run_gets_the_new_snapshot_and_keeps_what_it_wrote(user):
    user.write("old/gone.txt", "")
    user.write("state", "sent")
    user.write("job.py", "open('state', 'w').write('written'); raise SystemExit(1)")
    id = user.submit("job.py")
    user("logs", "-f", id, status=1)
    (user.folder / "old/gone.txt").unlink()
    user.write("state-journal", "an undo log of the file that was sent")
    user.write("job.py", "import os; print(open('state').read(), sorted(os.listdir()))")
    assert (fresh := user.submit("--fresh", "job.py", "other")) != id
    assert user("logs", "-f", fresh).stdout.startswith("sent")
    assert user.submit("job.py") == id
    output = user("logs", "-f", id).stdout
    assert "state stays as the run left it" in output and output.endswith("written ['job.py', 'state']\n")
    assert user.submit("job.py") != id  # since that one is done
    assert user.submit("--resume", id, "job.py", "more") == id and user.run(id)["attempts"] == 3


@pytest.mark.slow
def test_a_later_fetch_leaves_no_old_undo_log_beside_a_database(user, tmp_path):
    user.write(
        "job.py",
        """
        import os, sqlite3, sys, time
        database = sqlite3.connect("run.db")
        database.execute("create table numbers(n)")
        database.execute("insert into numbers values (1)")
        print("in a transaction")
        while not os.path.exists(sys.argv[1]):
            time.sleep(0.01)
        database.commit()
        """,
    )
    id = user.submit("job.py", go := tmp_path / "go")
    eventually(lambda: user("logs", id).stdout)
    user("fetch", id, "--to", "out")
    assert sorted(os.listdir(user.folder / "out")) == ["run.db", "run.db-journal"]
    go.touch()
    user("logs", "-f", id)
    user("fetch", id, "--to", "out")
    assert os.listdir(user.folder / "out") == ["run.db"]


@pytest.mark.slow
def test_a_file_that_keeps_changing_is_named_and_the_others_arrive(user):
    user.write(
        "job.py",
        """
        import os
        open("still", "w").write("whole")
        with open("moving", "wb", buffering=0) as file:
            file.truncate(32 << 20)
            print("ready")
            while True:
                os.pwrite(file.fileno(), b"x", 0)
        """,
    )
    id = user.submit("job.py")
    eventually(lambda: user("logs", id).stdout)
    assert "kept changing, or could not be read: 'moving'" in user("fetch", id, "--to", "out", status=1).stderr
    user("cancel", id)
    assert os.listdir(user.folder / "out") == ["still"]


@pytest.mark.slow
def test_a_finished_run_expires_and_a_folder_of_a_later_format_stays(user):
    user.write("job.py", "import os; os.makedirs('locked/in'); os.chmod('locked', 0o500)")
    later = user.cluster.folder / "box/grainflow/runs/00000000"
    later.mkdir(parents=True)
    (later / "run.json").write_text('{"format": 2}')
    id = user.submit("--keep", "1h", "job.py")
    user("logs", "-f", id)
    assert 3500 < user.run(id)["expires_in_seconds"] <= 3600
    os.utime(later.with_name(id) / "lock", (0, 0))
    assert "may have expired" in user("fetch", id, status=1).stderr
    assert later.exists() and not list(later.parent.glob(f"*{id}"))


@pytest.mark.slow
def test_a_log_is_bounded_and_keeps_its_end(user):
    user.write("job.py", "for _ in range(80): print('x' * 2**20)\nprint('the end')")
    id = user.submit("job.py")
    eventually(lambda: user.run(id)["state"] == "done")
    result = user("logs", id)
    dropped = int(result.stderr.split()[1].replace(",", ""))
    assert result.stdout.endswith("x\nthe end\n") and dropped + len(result.stdout) == 80 * (2**20 + 1) + 8
    assert sum(path.stat().st_size for path in user.cluster.folder.glob(f"box/**/{id}/log.*")) < 65 << 20


def test_bad_requests_name_their_cause(user):
    user.write("job.py", "")
    user.write("other/x", "")
    for flags, cause in [
        (["--host", "nowhere"], "Connected: box"),
        (["--folder", "other"], "not inside"),
        (["--variable", "KEY=secret"], "only a name"),
        (["--variable", "NOT_SET_ANYWHERE"], "is not set"),
        (["--env", "missing.txt"], "there is no file 'missing.txt'"),
        (["--resume", "abcd"], "no connected host has the run"),
    ]:
        assert cause in user("submit", *flags, "job.py", status=1).stderr


@pytest.mark.slow
def test_a_run_and_its_watcher_outlast_the_broker(owner, tcp):
    start_host(tcp, "box")
    owner.write("waits.py", WAITS)
    id = owner.submit("waits.py", go := tcp.folder / "go")
    watcher = subprocess.Popen([*COMMAND, "logs", "-f", id, tcp.address], env=tcp.environment, stdout=subprocess.PIPE)
    assert watcher.stdout.readline().startswith(b"pids")
    tcp.signal_host(tcp.broker, signal.SIGKILL)
    tcp.start_broker()
    assert "running" in owner("logs", id).stderr
    go.touch()
    assert watcher.communicate()[0] == b"the end\n" and watcher.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("number", "state"), [(signal.SIGKILL, "died"), (signal.SIGTERM, "stopped")])
def test_a_run_ends_with_its_supervisor(owner, tcp, number, state):
    host = start_host(tcp, "box")
    owner.write("waits.py", WAITS)
    id = owner.submit("waits.py", "never")
    processes = owner.processes(id)
    host.send_signal(number)
    eventually(lambda: are_gone(processes) and not owner.run(id))
    start_host(tcp, "box")
    assert owner.run(id)["state"] == state


@pytest.mark.slow
def test_submitting_again_finds_the_host_and_resumes_the_checkpoint(owner, tcp):
    start_host(tcp, "first")
    host = start_host(tcp, "second")
    owner.write(
        "job.py",
        """
        import os, sys, time
        import grainflow as gf

        def square(x, calls=sys.argv[1]):
            open(calls, "a").write(f"{x}\\n")
            return x * x

        with gf.Client() as client:
            client.map(square, range(10), checkpoint="early.db")
            if not os.path.exists("was here"):
                open("was here", "w").close()
                print("halfway")
                time.sleep(600)
            print(sum(client.map(square, range(10, 20), checkpoint="late.db")))
        """,
    )
    id = owner.submit("--host", "second", "job.py", calls := tcp.folder / "calls")
    eventually(lambda: "halfway" in owner("logs", id).stdout)
    for process in host, tcp.broker:
        tcp.signal_host(process, signal.SIGKILL)
    tcp.start_broker()
    start_host(tcp, "second")
    eventually(lambda: owner.run(id)["state"] == "died")
    owner.folder = owner.folder.rename(tcp.folder / "on another machine")
    assert owner.submit("job.py", calls) == id
    assert owner("logs", "-f", id).stdout.endswith("attempt 2\n2185\n")
    assert sorted(map(int, Path(calls).read_text().split())) == list(range(20))


@pytest.mark.slow
def test_the_script_and_its_grains_share_an_environment_and_a_failed_build_is_in_the_log(owner, tcp):
    start_host(tcp, "box", GRAINFLOW_ENV_DIR=str(tcp.folder / "envs"), **WheelFolder(tcp.folder).variables)
    owner.write(
        "job.py",
        """
        # /// script
        # dependencies = ["sample==1.0"]
        # ///
        import sys
        import grainflow as gf
        import sample

        with gf.Client() as client:
            print(sample.VERSION, client.map(lambda _: sys.prefix, [0]) == [sys.prefix])
        """,
    )
    assert owner("logs", "-f", owner.submit("job.py")).stdout.endswith("1.0 True\n")
    owner.write("requirements.txt", "sample==3.0")
    output = owner("logs", "-f", owner.submit("--env", "requirements.txt", "job.py"), status=1).stdout
    assert "could not start" in output and "sample==3.0" in output
    assert not list(tcp.folder.glob("box/**/env.spec"))
