"""The cluster's token, and the CURVE keys that come from it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
from pathlib import Path

import msgspec
import zmq
from zmq.utils import z85

from grainflow_protocol import settings
from grainflow_protocol.errors import AuthError

TOKEN_CHARACTERS = 32
WHERE_TO_GET_IT = "run `grainflow token` on the broker's host, and set GRAINFLOW_TOKEN or GRAINFLOW_TOKEN_FILE here"
INSECURE_WARNING = "insecure: anyone who can reach the broker can read all traffic, and run code on every machine"


class Keys(msgspec.Struct, frozen=True):
    broker_secret: bytes
    broker_public: bytes
    peer_secret: bytes
    peer_public: bytes

    def __repr__(self) -> str:
        return "<Keys>"

    def __rich_repr__(self) -> tuple[()]:  # type: ignore[override]
        return ()


def default_token_file() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.environ.get("APPDATA") or Path.home() / ".config"
    return Path(folder, "grainflow", "token")


def find_token(given: str | None = None, *, create: bool = False) -> str:
    """Return `given`, or else the environment's token. With `create`, a missing default file is made."""
    if given is not None:
        if not isinstance(given, str):
            raise TypeError(f"token must be text, not {type(given).__name__}")
        return _checked(given, "the token argument")
    return token_and_source(create=create)[0]


def token_and_source(*, create: bool = False) -> tuple[str, str]:
    """The token that the environment gives, and where it was found."""
    if text := settings.variable("GRAINFLOW_TOKEN"):
        return _checked(text, "GRAINFLOW_TOKEN"), "GRAINFLOW_TOKEN"
    if path := settings.variable("GRAINFLOW_TOKEN_FILE"):
        source = f"GRAINFLOW_TOKEN_FILE ({path})"
        return _read(Path(os.path.expanduser(settings.unquoted(path))), source), source
    default = default_token_file()
    if not default.exists():
        if not create:
            raise AuthError(f"no token was found: {WHERE_TO_GET_IT}")
        _create(default)
    return _read(default, str(default)), str(default)


def new_token() -> str:
    return os.urandom(24).hex()


def _create(path: Path) -> None:
    import tempfile

    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # The finished file is linked into place, so that racing processes agree and none reads half a token.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            draft.write(new_token() + "\n")
            draft.flush()
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError as error:
        raise AuthError(f"cannot create {path} ({error.strerror}): set GRAINFLOW_TOKEN instead") from None


def _read(path: Path, source: str) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))  # PowerShell's `>` writes UTF-16
    except PermissionError:
        raise AuthError(
            f"cannot read {source}: permission denied. A container runs as another user, "
            "so for one, give the file mode 644 and keep it in a folder of mode 700"
        ) from None
    except OSError as error:
        raise AuthError(f"cannot read {source}: {error.strerror}") from None
    except UnicodeError:
        raise AuthError(f"{source} is not UTF-8 text") from None
    return _checked(text, source)


def _checked(text: str, source: str) -> str:
    token = settings.unquoted(text)
    if len(token) < TOKEN_CHARACTERS:
        raise AuthError(f"{source} has {len(token)} characters, and a token needs {TOKEN_CHARACTERS} or more")
    if len(token.splitlines()) > 1:
        raise AuthError(f"{source} has several lines, and must hold the token alone")
    return token


@functools.lru_cache(maxsize=4)
def derive_keys(token: str) -> Keys:
    import hashlib  # imported late, since it loads OpenSSL, which an embedded cluster does not need

    # scrypt makes each guess slow, because a recorded handshake lets anyone test guesses offline.
    data = hashlib.scrypt(token.encode(errors="surrogatepass"), salt=b"grainflow", n=1 << 14, r=8, p=1, dklen=64)
    broker, peer = z85.encode(data[:32]), z85.encode(data[32:])
    return Keys(broker, zmq.curve_public(broker), peer, zmq.curve_public(peer))


def keys_for(address: str, token: str | None = None, *, insecure: bool = False, create: bool = False) -> Keys | None:
    """Return the keys for a link, or `None` if it is not encrypted: on a private ipc socket, or with `insecure`."""
    if insecure or address.startswith("ipc://"):
        return None
    return derive_keys(find_token(token, create=create))
