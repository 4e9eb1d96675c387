"""Images and compose projects on the real Docker Engine, from a copy of the repository. Nothing is pulled.

Set BASE_IMAGE to a local image to skip making one from Debian's packages, and COMPOSE to choose the compose command.
"""

import contextlib
import json
import os
import shlex
import shutil
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEBIAN_RELEASES = {(3, 11): "bookworm", (3, 13): "trixie"}  # workers need the client's Python

# The packages are only unpacked, which is twice as fast. This does what their scripts would have.
BASE_DOCKERFILE = """
FROM scratch
ADD debian.tar /
COPY authorities.pem /etc/ssl/authorities.pem
ENV PATH=/usr/sbin:/usr/bin:/sbin:/bin PIP_CERT=/etc/ssl/authorities.pem
RUN mkdir -p /tmp /root && chmod 1777 /tmp && echo root:x:0:0::/root:/bin/sh >/etc/passwd \
    && echo root:x:0: >/etc/group && python3 -m compileall -q /usr/lib/python3.*
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}:\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout.strip()


def docker(*arguments):
    return run("docker", *arguments)


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def _works(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


def compose_command():
    if chosen := os.environ.get("COMPOSE"):
        return shlex.split(chosen)
    return next((words for words in (["docker", "compose"], ["docker-compose"]) if _works(*words, "version")), None)


def unavailable_reason():
    if sys.platform != "linux" or not _works("docker", "info"):
        return "no Docker Engine answers on this Linux host"
    if compose_command() is None:
        return "Docker Compose is not installed"
    if not os.environ.get("BASE_IMAGE") and not (
        shutil.which("mmdebstrap") and sys.version_info[:2] in DEBIAN_RELEASES
    ):
        return "there is no base image: set BASE_IMAGE, or install mmdebstrap and use the Python of a Debian release"
    return None


def build_base_image(folder, tag):
    folder.mkdir()
    release = DEBIAN_RELEASES[sys.version_info[:2]]
    packages = "--include=python3-venv,dash,coreutils,libstdc++6"
    run("mmdebstrap", "--variant=extract", packages, release, folder / "debian.tar", "http://deb.debian.org/debian")
    # This host's own, in case it reaches the package index through a proxy.
    shutil.copy(
        ssl.get_default_verify_paths().cafile or "/etc/ssl/certs/ca-certificates.crt", folder / "authorities.pem"
    )
    (folder / "Dockerfile").write_text(BASE_DOCKERFILE)
    docker("build", "--force-rm", "--tag", tag, folder)
    shutil.rmtree(folder)


def write_wheel(folder, name, source):
    with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", source)
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


class Checkout:
    """A user's copy of the repository. All that is made from it has a name that begins with `name`."""

    def __init__(self, folder):
        self.name = f"grainflow-test-{os.urandom(4).hex()}"
        self.root = folder / "checkout"
        self.compose = self.root / "compose"
        shutil.copytree(
            ROOT, self.root, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", ".env", "secrets", "shared")
        )
        self.base_image = os.environ.get("BASE_IMAGE")
        self._folder = folder
        self._command = compose_command()

    def build(self):
        if not self.base_image:
            self.base_image = f"{self.name}:base"
            build_base_image(self._folder / "base", self.base_image)
        # Labelled, so that the stages that get no tag can be found and removed.
        (marked := self._folder / "marked").mkdir()
        (marked / "Dockerfile").write_text(f"FROM {self.base_image}\nLABEL {self.name}=1\n")
        self.base_image = f"{self.name}:marked"
        docker("build", "--tag", self.base_image, marked)
        project = Project(self, "build", "compose.yaml")
        project("build", "worker")
        project("build", "broker")

    def remove_images(self):
        if tags := docker("images", "--format", "{{.Repository}}:{{.Tag}}", self.name).split():
            docker("rmi", *tags)
        docker("image", "prune", "--force", "--filter", f"label={self.name}")

    @contextlib.contextmanager
    def project(self, name, file, **variables):
        project = Project(self, name, file, **variables)
        try:
            yield project
        finally:
            project.remove()


class Project:
    """Call it with compose's arguments."""

    def __init__(self, checkout, name, file, **variables):
        self.name = f"{checkout.name}-{name}"
        self.network = f"{self.name}_default"
        self._command = [*checkout._command, "-p", self.name, "-f", file]
        self._folder = checkout.compose
        images = {"GRAINFLOW_IMAGE": checkout.name, "BASE_IMAGE": checkout.base_image or "unused"}
        self._environment = os.environ | images | {"GRAINFLOW_PUBLISH_HTTP": "127.0.0.1:"} | variables  # any port

    def __call__(self, *arguments):
        return run(*self._command, *arguments, cwd=self._folder, env=self._environment)

    def containers(self, service=None):
        labels = [f"project={self.name}", *[f"service={service}"] * bool(service)]
        return docker("ps", "-aq", *(f"--filter=label=com.docker.compose.{label}" for label in labels)).split()

    def remove(self):
        for container in self.containers():
            subprocess.run(["docker", "logs", "--tail", "30", container])  # pytest shows them after a failure
            docker("rm", "--force", container)
        if docker("network", "ls", "-q", f"--filter=name={self.network}"):
            docker("network", "rm", self.network)
