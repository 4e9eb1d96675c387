"""Bare hosts with a real sshd, and a laptop that can log in to them. Each has its own network namespace and home."""

import contextlib
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import psutil
from uv import find_uv_bin

from clusters import eventually
from namespaces import Network
from wheel_index import requirements_of, write_index

SSHD = "/usr/sbin/sshd"
ROOT = Path(__file__).parents[2]
ONLY_SSH = "ipproto tcp sport 22", "ipproto tcp dport 22"


def why_not():
    if not (os.path.exists(SSHD) and shutil.which("ssh") and shutil.which("ip")):
        return "needs openssh-server and iproute2"
    if os.geteuid() or subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        return "needs root, with the right to make namespaces"
    return None


class Lab:
    """The index is the only thing that its hosts can reach beyond one another."""

    def __init__(self, folder, packages=(), compression=zipfile.ZIP_STORED):
        self.folder = folder
        self.addresses = {}
        self._packages, self._compression = [*requirements_of("grainflow"), *packages], compression
        self._stack = contextlib.ExitStack()
        self._started = []

    def __enter__(self):
        with self._stack as stack:
            self.network = stack.enter_context(Network())
            stack.callback(self._stop_all)
            os.makedirs("/run/sshd", exist_ok=True)
            for key in ("host_key", "user_key"):
                subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key], check=True)
            (self.folder / "known_hosts").write_text("lab " + (self.folder / "host_key.pub").read_text())
            self._add_index()
            self._add_laptop()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _stop_all(self):
        for name in self.addresses:
            self.cut_power(name)
        for process in self._started:
            process.communicate()

    def _add_machine(self, name):
        self.addresses[name] = self.network.add_host(name)
        self.home(name).mkdir()
        (self.home(name) / "ssh_config").write_text("IdentitiesOnly yes\nIdentityFile none\nUserKnownHostsFile none\n")

    def _start(self, name, command, **how):
        self._started.append(subprocess.Popen(self.network.command_on(name, command), start_new_session=True, **how))
        return self._started[-1]

    def _wait_for_port(self, process):
        eventually(lambda: " 0A " in Path(f"/proc/{process.pid}/net/tcp").read_text() and self._has_moved(process))

    def _has_moved(self, process):
        return os.readlink(f"/proc/{process.pid}/ns/net") != os.readlink("/proc/self/ns/net")

    def _add_index(self):
        self._add_machine("index")
        write_index(self.home("index"), self._packages, self._compression)
        command = [sys.executable, "-m", "http.server", "-b", "0.0.0.0", "-d", self.home("index"), "80"]
        self._wait_for_port(self._start("index", command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))

    def _add_laptop(self):
        """Its Python has only the index's packages and this checkout, since hosts copy what it has."""
        self._add_machine("laptop")
        environment = self.home("laptop") / "venv"
        uv = [find_uv_bin(), "--quiet", "--no-config", "--cache-dir", self.home("laptop") / "uv"]
        subprocess.run([*uv, "venv", "--no-project", "--python", sys.executable, environment], check=True)
        index = f"--default-index={self.home('index').as_uri()}"
        subprocess.run([*uv, "pip", "install", index, "--python", environment, *self._packages], check=True)
        [packages] = environment.glob("lib/*/site-packages")
        folders = [str(ROOT / top) for top in ("client", "broker", "gpuworker", "protocol")]
        (packages / "grainflow.pth").write_text("\n".join(folders))
        own = importlib.metadata.distribution("grainflow")
        (info := packages / f"grainflow-{own.version}.dist-info").mkdir()
        (info / "METADATA").write_text(own.read_text("METADATA"))
        self.python = environment / "bin" / "python"

    def home(self, name):
        return self.folder / name

    def add_host(self, name, python3=None, jump=None, **variables):
        """The laptop can log in to it. It has the system's Python and the laptop's, unless `python3` comes first."""
        self._add_machine(name)
        home = self.home(name)
        (home / "bin").mkdir()
        (home / "bin" / "python3").symlink_to(python3 or os.path.realpath(sys.executable))
        (home / "bin" / f"python3.{sys.version_info.minor}").symlink_to(os.path.realpath(sys.executable))
        (home / ".pip").mkdir()
        (home / ".pip" / "pip.conf").write_text(f"[global]\nindex-url = http://{self.addresses['index']}/\n")
        variables |= {"HOME": home, "PATH": f"{home}/bin:/usr/bin:/bin", "GRAINFLOW_SSH": f"ssh -F {home}/ssh_config"}
        variables |= {"UV_PYTHON_DOWNLOADS": "never", "CUDA_VISIBLE_DEVICES": "", "GRAINFLOW_PROCS": 1, "TMPDIR": home}
        (home / "sshd_config").write_text(
            f"HostKey {self.folder}/host_key\nAuthorizedKeysFile {self.folder}/user_key.pub\n"
            f"PidFile none\nUsePAM no\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f"AllowTcpForwarding {'yes' if name == 'jump' else 'no'}\n"
            f"""SetEnv {" ".join(f'"{key}={value}"' for key, value in variables.items())}\n"""
        )
        self.let_in("laptop", name, jump)
        self.boot(name)

    def let_in(self, visitor, host, jump=None):
        """Give one machine the name, the key and the host key of another."""
        config = self.home(visitor) / "ssh_config"
        entry = (
            f"Host {host}\nHostName {self.addresses[host]}\nHostKeyAlias lab\nProxyJump {jump or 'none'}\n"
            f"IdentityFile {self.folder}/user_key\nUserKnownHostsFile {self.folder}/known_hosts\nHost *\n"
        )
        config.write_text(entry + config.read_text())

    def boot(self, name):
        script = f"hostname {name}; exec {SSHD} -D -E {self.home(name)}/sshd.log -f {self.home(name)}/sshd_config"
        self._wait_for_port(self._start(name, ["unshare", "--uts", "sh", "-c", script]))

    def confine(self, name, *allowed):
        self.network.confine(name, f"to {self.addresses['index']}", *allowed)

    def processes(self, name, with_sshd=False):
        found = []
        for pid in self.network.pids(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                if (process := psutil.Process(pid)).name()[:4] != "sshd" or with_sshd:
                    found.append(process)
        return found

    def named(self, name, *words):
        """The machine's processes that have these arguments."""
        found = []
        for process in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (set(words) <= set(process.cmdline()))
        return found

    def cut_power(self, name):
        kill(self.processes(name, with_sshd=True))

    def start(self, *arguments, on="laptop", **variables):
        """Run the laptop's Python, in the machine's home and with pipes."""
        home = self.home(on)
        environment = {"HOME": str(home), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"GRAINFLOW_SSH": f"ssh -F {home}/ssh_config", **variables}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = self.network.command_on(on, [self.python, "-u", *arguments])
        return subprocess.Popen(command, env=environment, cwd=home, text=True, start_new_session=True, **pipes)

    def start_script(self, source, **variables):
        (self.home("laptop") / "script.py").write_text(textwrap.dedent(source))
        return self.start("script.py", **variables)

    def run_script(self, source, **variables):
        return finished(self.start_script(source, **variables))

    def grainflow(self, *arguments, **variables):
        return finished(self.start("-m", "grainflow", *arguments, **variables))


class HeldJob:
    """A script on the laptop, whose job is under way on these hosts and cannot end before `finish`."""

    SOURCE = """
        import os, sys, threading, time
        import grainflow as gf

        def square(n, go=os.path.abspath("go")):
            while n >= 20 and not os.path.exists(go):
                time.sleep(0.02)
            return n * n

        def wait_for_hosts():
            for line in sys.stdin:
                while {worker.host for worker in client.workers()} != set(line.split()):
                    time.sleep(0.05)
                print("there")

        with gf.Client(CLUSTER) as client:
            with client.job(square, range(60), gf.add) as job:
                handle = job.start()
                threading.Thread(target=wait_for_hosts, daemon=True).start()
                print(handle.result().value)
        os.remove("go")
    """

    def __init__(self, lab, *hosts, cluster=None):
        self._lab = lab
        self.script = lab.start_script(self.SOURCE.replace("CLUSTER", cluster or f"hosts={hosts}"))
        self.wait_for(*hosts)

    def wait_for(self, *hosts):
        """Until just these hosts have a worker."""
        print(*hosts, file=self.script.stdin, flush=True)
        assert self.script.stdout.readline() == "there\n", self.script.stderr.read()

    def finish(self):
        """Whether its answer was right."""
        (self._lab.home("laptop") / "go").touch()
        done = finished(self.script)
        assert done.returncode == 0, done.stderr
        return done.stdout == f"{sum(n * n for n in range(60))}\n"


def kill(processes, number=signal.SIGKILL):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def finished(process):
    output, errors = process.communicate(timeout=100)
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
