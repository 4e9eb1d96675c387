"""Addresses, sizes, durations and switches as people type them."""

from __future__ import annotations

import ipaddress
import os
import re
from typing import NamedTuple

DEFAULT_PORT = 7555
DEFAULT_ADDRESS = f"tcp://127.0.0.1:{DEFAULT_PORT}"
IPC_PATH_BYTES = 103  # the longest socket path that works on both Linux and macOS

_HOST_AND_PORT = re.compile(r"(?P<host>\[[^\]]+\]|[\w-]+(\.[\w-]+)*\.?|\*)?(:(?P<port>[0-9]{1,9}))?", re.ASCII)
_SSH_HOST = re.compile(r"(?:(\w[\w.@\\$-]*)@)?(?:\[([\w:.%]+)\]|(\w[\w.+%-]*))(?::([0-9]{1,9}))?")
_PADDING = re.compile(r"\A[\s\ufeff\u200b\x1a]+|[\s\ufeff\u200b\x1a]+\Z")

_NUMBER = r"(?:[0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})(?:e[+-]?[0-9]{1,2})?"
_AMOUNT = rf"({_NUMBER})\s*([a-z]*)"
_CLOCK = r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5][0-9]):([0-5][0-9](?:\.[0-9]+)?)"
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86400, "d day days"),
    )
    for name in names.split()
}
# A unit of one letter is a power of 1024, as it is in Docker and Slurm.
_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + ending: base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def trimmed(text: str) -> str:
    """Strip the spaces, line ends and invisible marks that editors and pasting leave around a value."""
    return _PADDING.sub("", text)


def unquoted(text: str) -> str:
    """Trim a value and strip one pair of quotes, which Docker's --env-file and cmd.exe leave in place."""
    text = trimmed(text)
    return trimmed(text[1:-1]) if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def variable(name: str) -> str:
    return trimmed(os.environ.get(name, ""))


def direct_mode() -> str:
    """How large payloads may pass the broker by: "auto", "tcp" (never in shared memory) or "off"."""
    if (mode := unquoted(variable("GRAINFLOW_DIRECT")).lower() or "auto") not in ("auto", "tcp", "off"):
        raise ValueError(f"GRAINFLOW_DIRECT must be auto, tcp or off, not {mode!r}")
    return mode


def _bare(text: str, setting: str, example: str) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{setting} must be text such as {example!r}, not {type(text).__name__}")
    return unquoted(text)


def parse_size(text: str, setting: str) -> int:
    """Bytes, from `4GiB`, `4Gi` or `4g` (powers of 1024), `4GB` (powers of 1000) or a plain count."""
    match = re.fullmatch(_AMOUNT, _bare(text, setting, "4GiB").lower())
    if match is None or match[2] not in _BYTES:
        raise ValueError(f"{setting} {text!r} is not a size such as 4GiB, 4g, 1.5GB or 512m")
    from fractions import Fraction

    size = Fraction(match[1]) * _BYTES[match[2]]
    if _BYTES[match[2]] == 1 and size.denominator != 1:
        raise ValueError(f"{setting} {text!r} is not a whole number of bytes: give a unit, as in {match[1]}GiB")
    if size >= 1 << 63:
        raise ValueError(f"{setting} {text!r} is too large")
    return int(size)


def parse_duration(text: str, setting: str) -> float:
    """Seconds, from `90m`, `1h30m`, `1:30:00`, Slurm's `2-12:00:00` or a plain count. Never negative or infinite."""
    rest = _bare(text, setting, "90m").lower()
    if re.fullmatch(_NUMBER, rest):
        return float(rest)
    if clock := re.fullmatch(_CLOCK, rest):
        return sum(float(part or 0) * _SECONDS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True))
    if pair := re.fullmatch(r"([0-9]+):([0-5][0-9])", rest):
        first, second = pair.groups()
        raise ValueError(f"{setting} {text!r} is ambiguous: write {first}h{second}m or {first}m{second}s")
    parts = re.findall(_AMOUNT, rest)
    units = [_SECONDS.get(unit, 0) for _, unit in parts]
    # Units must be in descending order, so that a typo such as 1m30m is refused and not added up.
    if not parts or not all(units) or re.sub(_AMOUNT, "", rest).strip() or units != sorted(set(units), reverse=True):
        raise ValueError(f"{setting} {text!r} is not a duration such as 45s, 90m, 1h30m or 1:30:00")
    return sum(float(number) * unit for (number, _), unit in zip(parts, units, strict=True))


class SshHost(NamedTuple):
    user: str | None
    name: str
    port: int | None

    @property
    def destination(self) -> str:
        """As ssh takes it."""
        return f"{self.user}@{self.name}" if self.user else self.name

    @property
    def is_here(self) -> bool:
        """Whether it is this machine and this user, and so needs no ssh."""
        return self == (None, "localhost", None)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return self._replace(name=name).destination + (f":{self.port}" if self.port else "")


def parse_ssh_host(text: str, setting: str = "the host") -> SshHost:
    """`[ssh://][user@]name[:port]`. No part can begin with a dash, which ssh would take for an option."""
    rest = (text[6:] if text[:6].lower() == "ssh://" else text).removesuffix("/")
    user, at, name = rest.rpartition("@")
    match = _SSH_HOST.fullmatch(f"{user}{at}[{name}]" if name.count(":") > 1 and "[" not in name else rest)
    if match is None or (match[3] or "").isdigit():
        raise ValueError(f"{setting} {text!r} is not an ssh name such as box1, me@box2 or me@box2:2222")
    if match[4] and not 1 <= int(match[4]) <= 65535:
        raise ValueError(f"{setting} {text!r} has a port outside 1 to 65535")
    return SshHost(match[1], match[2] or match[3], int(match[4]) if match[4] else None)


def parse_address(text: str, setting: str = "the address", *, binding: bool = False) -> str:
    """`host`, `host:port`, `tcp://host:port`, an IPv6 address, a port or `ipc://path`, as a ZeroMQ endpoint.

    `ssh://host` stays as it is, for the client to find a way there.
    """
    rest = _bare(text, setting, f"host:{DEFAULT_PORT}")
    if rest[:6].lower() == "ssh://" and not binding:
        return f"ssh://{parse_ssh_host(rest, setting)}"
    if rest.startswith("ipc://"):
        path = rest.removeprefix("ipc://")
        # An abstract socket (@name) has no file mode to keep other users out.
        if not path or path[0] in "@*" or len(os.fsencode(path)) > IPC_PATH_BYTES:
            raise ValueError(f"{setting} {text!r} needs a file's path of at most {IPC_PATH_BYTES} bytes")
        return rest
    rest = (rest[6:] if rest[:6].lower() == "tcp://" else rest).removesuffix("/")
    if rest.isdigit():
        rest = f"127.0.0.1:{rest}"
    elif rest.count(":") > 1 and "[" not in rest:
        rest = f"[{rest}]"
    match = _HOST_AND_PORT.fullmatch(rest)
    if not rest or match is None or not _is_host(host := match["host"] or "*") or (host == "*" and not binding):
        raise ValueError(f"{setting} {text!r} is not host, host:port, [IPv6]:port or tcp://host:port")
    port = int(match["port"] or DEFAULT_PORT)
    if not (0 if binding else 1) <= port <= 65535:
        raise ValueError(f"{setting} {text!r} has a port outside 1 to 65535")
    host = host if "%" in host else host.lower()  # an interface's name keeps its case
    return f"tcp://{'127.0.0.1' if binding and host == 'localhost' else host}:{port}"


def _is_host(host: str) -> bool:
    if not host.startswith("[") and not host.replace(".", "").isdigit():
        return True
    try:
        return ipaddress.ip_address(host.strip("[]")).version == (6 if host.startswith("[") else 4)
    except ValueError:
        return False


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    return address.startswith("tcp://") and is_loopback_host(host_and_port(address)[0])


def is_loopback_host(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def switch_from_environment(name: str) -> bool:
    text = unquoted(variable(name)).lower()
    if text in ("1", "true", "t", "yes", "y", "on"):
        return True
    if text in ("", "0", "false", "f", "no", "n", "off"):
        return False
    raise ValueError(f"{name}={text!r} is neither true nor false")
