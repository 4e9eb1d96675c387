"""The first thing that runs on a host. It installs the base, if need be, and becomes the agent in it.

The base is a virtual environment with grainflow and its dependencies. This file travels as text to whatever `python3`
the host has, so it keeps to the standard library and the syntax of Python 3.6.
"""

import contextlib
import fcntl
import glob
import json
import os
import select
import shutil
import signal
import sys
import threading

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from typing import Any

BASES_KEPT = 3
PATIENCE_S = 60
LEAST_UV = 0, 9
# An ssh command gets only the system's PATH.
USUAL_FOLDERS = (
    "~/.local/bin",
    "~/.cargo/bin",
    "~/.pyenv/versions/3.1[1-9]*/bin",
    "~/*conda*/bin",
    "~/*forge*/bin",
    "~/*conda*/envs/*/bin",
    "/opt/conda/bin",
)

running: "list[subprocess.Popen[bytes]]" = []


class Failure(Exception):
    """Its text is the whole cause."""


def home() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return os.path.abspath(os.path.expanduser(os.environ.get("GRAINFLOW_HOME") or os.path.join(cache, "grainflow")))


def staying_folder() -> str:
    """Where a cluster that stays keeps its files. Hosts may share a home, so each has its own."""
    return os.path.join(home(), "up", os.uname().nodename)


def say(**message: "Any") -> None:
    os.write(1, json.dumps(message).encode() + b"\n")


def main(request: "dict[str, Any]") -> None:
    threading.Thread(target=exit_with_the_connection, daemon=True).start()
    try:
        if request["machine"] not in ("", os.uname().nodename):
            raise Failure(f"that name leads to {os.uname().nodename}, and not to {request['machine']}")
        if not sys.platform.startswith("linux"):
            raise Failure(f"workers need Linux, and this is {sys.platform}")
        python = request["python"] or (python_of_the_cluster() if request["is_visit"] else "") or base(request)
        say(step="agent")
        os.execv(python, [python, "-P", "-m", "grainflow.ssh.agent"])
    except (Failure, OSError) as error:
        say(step="failed", cause=str(error))


def exit_with_the_connection() -> None:
    watcher = select.poll()
    watcher.register(0, getattr(select, "POLLRDHUP", 0))
    watcher.poll()
    for process in running:
        process.kill()
    os._exit(1)


def python_of_the_cluster() -> str:
    """A visit to a cluster that stays installs nothing. One to a broker that was started by hand needs a base."""
    for path in glob.glob(os.path.join(glob.escape(staying_folder()), "*.json")):
        with open(path) as file:
            python: str = json.load(file)["python"]
        if os.path.exists(python):
            return python
    token = os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "grainflow", "token")
    if not (os.path.exists(token) or os.environ.get("GRAINFLOW_TOKEN") or os.environ.get("GRAINFLOW_TOKEN_FILE")):
        raise Failure("no cluster is up there. Start one with `grainflow up`")
    return ""


def base(request: "dict[str, Any]") -> str:
    """Returns the base's Python. The base is locked against removal for as long as the agent lives."""
    os.makedirs(os.path.join(home(), "base"), 0o700, exist_ok=True)
    usual = [folder for pattern in USUAL_FOLDERS for folder in sorted(glob.glob(os.path.expanduser(pattern)))]
    os.environ["PATH"] = os.pathsep.join([os.path.join(home(), "bin"), os.environ.get("PATH", os.defpath), *usual])
    os.environ.setdefault("UV_PYTHON_INSTALL_DIR", os.path.join(home(), "python"))
    os.environ.setdefault("UV_SYSTEM_CERTS", "1")
    follow_pip()
    folder = os.path.join(home(), "base", f"{request['digest']}-{os.uname().machine}")
    python, done = os.path.join(folder, "bin", "python"), os.path.join(folder, "done")
    with open(os.path.join(home(), "base", "lock"), "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (os.path.exists(done) and os.path.exists(python)):
            say(step="install")
            remove_old_bases()
            build(folder, request, receive())
        held = os.open(done, os.O_RDWR | os.O_CREAT)
        os.utime(done)
        fcntl.flock(held, fcntl.LOCK_SH)
        os.set_inheritable(held, True)
    os.environ["GRAINFLOW_BASE_LOCK"] = str(held)
    return python


def receive() -> bytes:
    signal.alarm(PATIENCE_S)  # ends this process, so that a frozen client cannot keep the lock
    size = int(sys.stdin.buffer.readline() or 1)
    data = sys.stdin.buffer.read(size)
    signal.alarm(0)
    if len(data) < size:
        raise Failure("the connection ended")
    return data


def remove_old_bases() -> None:
    folders = [os.path.join(entry.path, "done") for entry in os.scandir(os.path.join(home(), "base")) if entry.is_dir()]
    finished = sorted(filter(os.path.exists, folders), key=os.path.getmtime, reverse=True)
    for done in set(folders) - set(finished[: BASES_KEPT - 1]):
        with open(done, "a") as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.unlink(done)
            shutil.rmtree(os.path.dirname(done))


def follow_pip() -> None:
    """Give uv the index that pip is set to use, since it reads none of pip's settings."""
    import configparser

    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    files = ["/etc/pip.conf", os.path.expanduser("~/.pip/pip.conf"), os.path.join(config, "pip", "pip.conf")]
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read([*files, os.environ.get("PIP_CONFIG_FILE", "")], encoding="utf-8")
    except (configparser.Error, UnicodeError) as error:
        raise Failure(f"cannot read pip's settings: {type(error).__name__} in a pip.conf") from None
    parts = [parser[name] for name in ("global", "install") if name in parser]
    given = {key.replace("_", "-"): text for part in parts for key, text in part.items()}
    for key, variable, separator in (
        ("index-url", "UV_INDEX_URL", " "),
        ("extra-index-url", "UV_EXTRA_INDEX_URL", " "),
        ("find-links", "UV_FIND_LINKS", ","),
        ("trusted-host", "UV_INSECURE_HOST", " "),
        ("cert", "SSL_CERT_FILE", " "),
    ):
        text = os.environ.get("PIP_" + key.upper().replace("-", "_")) or given.get(key)
        if text and not (key == "index-url" and os.environ.get("UV_DEFAULT_INDEX")):
            os.environ.setdefault(variable, separator.join(text.split()))


def build(folder: str, request: "dict[str, Any]", code: bytes) -> None:
    import io
    import zipfile

    if not has_recent_uv():
        fetch_uv()
    shutil.rmtree(folder, ignore_errors=True)
    uv("venv", "--no-project", "--python", find_python(request["minor"]), folder)
    uv("pip", "install", "--python", os.path.join(folder, "bin", "python"), *request["requirements"])
    [packages] = glob.glob(os.path.join(glob.escape(folder), "lib", "*", "site-packages"))
    zipfile.ZipFile(io.BytesIO(code)).extractall(packages)


def uv(*arguments: str) -> str:
    import subprocess

    environments = os.path.expanduser(os.environ.get("GRAINFLOW_ENV_DIR") or os.path.join(home(), "envs"))
    # The cache is that of the environments, so NumPy is fetched once.
    cache = os.environ.get("UV_CACHE_DIR") or os.path.join(environments, "uv")
    command = ["uv", "--color=never", "--cache-dir", cache, *arguments]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, cwd=home())
    running.append(process)
    output, errors = (data.decode(errors="replace").strip() for data in process.communicate())
    if process.returncode:
        raise Failure(f"`uv {arguments[0]}` failed: {errors[-2000:]}")
    return output


def has_recent_uv() -> bool:
    if shutil.which("uv") is None:
        return False
    try:
        return tuple(map(int, uv("--version").split()[1].split(".")[:2])) >= LEAST_UV
    except (Failure, OSError):  # such as a version manager's shim, or a program for another processor
        return False


def find_python(minor: str) -> str:
    for wanted in (minor, ">=3.11"):
        with contextlib.suppress(Failure):
            return uv("python", "find", "--no-project", "--system", wanted)
    try:
        uv("python", "install", "--no-bin", minor)
    except Failure as error:
        raise Failure(
            f"it has no Python 3.11 or later, and none could be downloaded. Install Python {minor} there, "
            f"or set UV_PYTHON_INSTALL_MIRROR. {error}"
        ) from None
    return uv("python", "find", "--no-project", "--system", minor)


def fetch_uv() -> None:
    """Take the program out of uv's newest wheel, which needs neither pip nor venv."""
    import hashlib
    import html
    import io
    import platform
    import re
    import urllib.parse
    import urllib.request
    import zipfile

    setting = os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL") or "https://pypi.org/simple"
    index = urllib.parse.urlsplit(setting if "://" in setting else "file://" + setting)
    server = index.netloc.rpartition("@")[2]
    page = index._replace(netloc=server, path=index.path.rstrip("/") + "/uv/").geturl()

    def get(url: str) -> bytes:
        import base64

        asked = urllib.request.Request(url + "index.html" if url.startswith("file:") and url.endswith("/") else url)
        if index.username and urllib.parse.urlsplit(url).netloc == server:
            login = urllib.parse.unquote(f"{index.username}:{index.password or ''}")
            asked.add_unredirected_header("Authorization", "Basic " + base64.b64encode(login.encode()).decode())
        try:
            with urllib.request.urlopen(asked, timeout=PATIENCE_S) as answer:
                return bytes(answer.read())
        except OSError as error:
            raise Failure(
                f"cannot get uv from the package index {page} ({getattr(error, 'reason', error)}). "
                "Name an index that it can reach in its pip.conf, or install uv there"
            ) from None

    libc = "manylinux" if platform.libc_ver()[0] == "glibc" else "musllinux"
    name = rf'uv-([\d.]+)-py3-[^"]*{libc}[\d_]*_{os.uname().machine}\.'
    wheels = re.findall(rf'<a (?![^>]*data-yanked)[^>]*?href="([^"]*{name}[^"]*)"', get(page).decode())
    if not wheels:
        raise Failure(f"the package index {page} has no uv for {os.uname().machine}. Install uv there")
    link = max(wheels, key=lambda wheel: [int(part) for part in wheel[1].split(".")])[0]
    url, _, digest = urllib.parse.urljoin(page, html.unescape(link)).partition("#sha256=")
    data = get(url)
    if digest and hashlib.sha256(data).hexdigest() != digest:
        raise Failure(f"the uv from {page} does not have the checksum that is listed there")
    wheel, path = zipfile.ZipFile(io.BytesIO(data)), os.path.join(home(), "bin", "uv")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path + ".part", "wb") as file:
        file.write(wheel.read(next(name for name in wheel.namelist() if name.endswith("/scripts/uv"))))
    os.chmod(path + ".part", 0o755)
    os.replace(path + ".part", path)
