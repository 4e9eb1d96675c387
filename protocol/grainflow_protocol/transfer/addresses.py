"""Where a process listens for direct links, and what it tells others to dial."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from grainflow_protocol.settings import host_and_port

AUTO, OFF = "auto", "off"
EVERY_ADDRESS = "0.0.0.0", "::"

_FORM = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]{1,253}))(?::([0-9]{1,5})(?:-([0-9]{1,5}))?)?")


class Place(NamedTuple):
    host: str
    ports: range  # an empty range means any port


def check(listen: str, advertise: str | None) -> None:
    """Raises `ValueError` for settings that no gang could use."""
    listening = None if listen in (AUTO, OFF) else listening_place(listen)
    if advertise is None:
        return
    if listen == OFF:
        raise ValueError("--gang-advertise has nothing to advertise with --gang-listen off")
    if advertised_place(advertise).ports and (listening is None or len(listening.ports) != 1):
        raise ValueError("a port in --gang-advertise needs one fixed port in --gang-listen, for it to lead to")


def listening_place(text: str) -> Place:
    if (place := _parse(text)) is None:
        raise ValueError(f"--gang-listen must be auto, off, HOST, HOST:PORT or HOST:FIRST-LAST, not {text!r}")
    return place


def without_ports(text: str) -> str:
    host = listening_place(text).host
    return f"[{host}]" if ":" in host else host


def advertised_place(text: str) -> Place:
    if (place := _parse(text)) is None or len(place.ports) > 1 or place.host in EVERY_ADDRESS:
        raise ValueError(f"--gang-advertise must be a HOST or HOST:PORT that other workers can dial, not {text!r}")
    return place


def _parse(text: str) -> Place | None:
    if not (match := _FORM.fullmatch(text)):
        return None
    host = match[1] or match[2]
    if match[3] is None:
        return Place(host, range(0))
    first, last = int(match[3]), int(match[4] or match[3])
    return Place(host, range(first, last + 1)) if 0 < first <= last < 1 << 16 else None


def tcp(host: str, port: int) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def numeric(host: str) -> str:
    """Resolve a host to an address, preferring IPv4 as the link to the broker does. Raises `OSError`."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(0, str(error)) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def facing(broker_address: str) -> str:
    """Return the address of this host's interface that routes to the broker. Raises `OSError`."""
    host, port = host_and_port(broker_address)
    host = numeric(host)
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))  # only looks the route up: nothing is sent
        return str(probe.getsockname()[0])


def machine() -> str:
    """Return an id that is the same in all the containers of one host."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def network() -> str:
    """Return an id that is the same for all processes that share a loopback interface."""
    with contextlib.suppress(OSError):
        return f"{machine()} {os.stat('/proc/self/ns/net').st_ino}"
    return machine()
