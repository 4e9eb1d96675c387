"""A real Slurm of one node, in namespaces of its own, so that it meets nothing and leaves nothing."""

import contextlib
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from clusters import eventually

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "unshare", "nsenter", "ip")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""

# Slurm resolves no name on a host whose only address is 127.0.0.1.
START = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo || exit
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=seed &
until [ -S munge.socket ]; do sleep 0.05; done
slurmctld -D &
slurmd -D -N localhost &
touch started
wait
"""


def unavailable_reason():
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"{missing[0]} is missing: install slurmctld, slurmd, slurm-client, munge and iproute2"
    if os.geteuid() != 0 or subprocess.run(["unshare", "--net", "--pid", "--fork", "true"]).returncode:
        return "a Slurm of the tests' own needs root, with the right to make namespaces"
    return None


class Slurm:
    def __init__(self, folder):
        self.folder = folder
        inherited = {name: value for name, value in os.environ.items() if not re.match("SLURM_|SBATCH_|CUDA_", name)}
        self.environment = inherited | {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}

    @contextlib.contextmanager
    def running(self):
        folder = self.folder
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=socket.gethostname().split(".")[0]))
        # Slurm wants a device file per GPU, and never opens it.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/full,/dev/zero Flags=nvidia_gpu_env\n")
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        (folder / "state").mkdir()
        command = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child", "bash", "-c", START]
        with (folder / "daemons.log").open("w") as log:
            self._keeper = subprocess.Popen(command, cwd=folder, env=self.environment, stdout=log, stderr=log)
        try:
            eventually((folder / "started").exists)
            eventually(lambda: self.run("sinfo", "--noheader", "--format=%T", check=False) == "idle")
            yield self
        finally:
            self._keeper.kill()
            self._keeper.wait()

    def inside(self, *command):
        spaces = f"/proc/{self._keeper.pid}/ns"
        entry = [f"--net={spaces}/net", f"--pid={spaces}/pid_for_children", f"--mount={spaces}/mnt"]
        return ["nsenter", *entry, "env", "--chdir", str(self.folder), *map(str, command)]

    def run(self, *command, check=True, **environment):
        done = subprocess.run(self.inside(*command), env=self.environment | environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, **environment):
        return self.run("sbatch", "--parsable", *arguments, **environment)

    def output(self, job):
        return "".join(path.read_text() for path in sorted(self.folder.glob(f"slurm-{job}[._]*")))

    def ending(self, job):
        """Waits for it. Gives the state and exit status, such as `COMPLETED 0`."""
        eventually(lambda: not self.run("squeue", "--noheader", "--jobs", job), 60)
        found = re.search(r"JobState=(\w+).*?ExitCode=(\d+)", self.run("scontrol", "show", "job", job), re.DOTALL)
        return " ".join(found.groups())
