"""Says what to do when a grain misses a file that the client has."""

from __future__ import annotations

import os
import re

from grainflow_protocol import failures

# Libraries such as NumPy and h5py name the file only in the message, often in quotes.
_QUOTED = re.compile(r"""'([^']+)'|"([^"]+)\"""")
_SAYS_MISSING = re.compile(r"no such file|not found|not exist|doesn't exist", re.IGNORECASE)
_MOST_CAUSES = 8


def add_hint(error: BaseException) -> None:
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            return
        if (path := next(filter(os.path.exists, _missing_paths(cause)), None)) is not None:
            remedy = f"Call client.upload({path!r}) first, and open the name that it returns"
            failures.add_note(error, f"grainflow: {path} exists on the client, but not on the worker. {remedy}")
            return
        cause = cause.__cause__


def _missing_paths(error: BaseException) -> list[str]:
    if hasattr(error, "cmd"):  # an output that a command did not write
        return []
    if isinstance(error, FileNotFoundError) and isinstance(error.filename, str | bytes | os.PathLike):
        # With two names, as in a rename, either may be the missing one.
        return [os.fsdecode(error.filename)] if error.filename2 is None else []
    text = " ".join(each for each in error.args if type(each) is str)[:2000]
    if not isinstance(error, FileNotFoundError) and not (isinstance(error, OSError) and _SAYS_MISSING.search(text)):
        return []
    words = [word.rstrip(".,:") for word in text.split()]
    quoted = [single or double for single, double in _QUOTED.findall(text)]
    return quoted + [word for word in words if "." in word.lstrip(".") or "/" in word.strip("/")]
