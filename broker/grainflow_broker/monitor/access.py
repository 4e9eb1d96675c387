"""Who may read the dashboard and the metrics."""

from __future__ import annotations

import base64
import hmac
import re

from grainflow_protocol import settings
from grainflow_protocol.wire.keys import derive_keys

DEFAULT_PORT = 7556


def read_only_token(token: str) -> str:
    """Derived one way, so it can travel over plain HTTP and sit in a scraper's settings, and still run no code."""
    return "ro-" + hmac.digest(derive_keys(token).broker_secret, b"grainflow read-only", "sha256")[:20].hex()


def parse_address(text: str, setting: str) -> tuple[str, int]:
    """The host and port to listen on. An empty host means every interface."""
    bare = re.sub(r"(?i)^http://", "", settings.trimmed(text).strip("\"'")).removesuffix("/")
    refusal = ValueError(f"{setting} {text!r} is not a port, host, host:port or [IPv6]:port, such as {DEFAULT_PORT}")
    # As the variable of a switch would be set. These would otherwise be looked up as hosts.
    if "://" in bare or bare.lower() in ("1", "true", "yes", "on", "false", "no", "off"):
        raise refusal
    try:
        host, port = settings.host_and_port(settings.parse_address(bare, setting, binding=True))
    except ValueError:
        raise refusal from None
    has_port = re.fullmatch(r"(\[.*\]:|[^:]*:)?[0-9]+", bare)
    return "" if host == "*" else host, port if has_port else DEFAULT_PORT


def names_loopback(host_header: str) -> bool:
    """A page elsewhere can point its own name at 127.0.0.1 (DNS rebinding), but its requests still carry that name."""
    match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:]+))(?::[0-9]*)?", host_header)
    return match is not None and settings.is_loopback_host(match[1] or match[2])


def carries(authorization: str, token: str) -> bool:
    """As a bearer token, or as the password of any user."""
    scheme, _, given = authorization.partition(" ")
    offered = given.strip().encode(errors="replace")
    if scheme.lower() == "basic":
        try:
            offered = base64.b64decode(offered).partition(b":")[2].strip()
        except ValueError:
            return False
    elif scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(offered, token.encode())
