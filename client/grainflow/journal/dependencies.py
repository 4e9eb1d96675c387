"""What a job's answer may depend on besides its values: modules, files, and what it reads of its script's process."""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator

import msgspec

from grainflow.journal import database
from grainflow.journal.fingerprint import Fingerprinter, digest_of
from grainflow.journal.sources import Package, Reach
from grainflow.journal.uses import Uses
from grainflow.shipping import versions
from grainflow.shipping.assets import JobAssets
from grainflow_protocol.errors import GrainflowError
from grainflow_protocol.script import settings

_HEADER_BYTES = 100  # of an SQLite file
_DIGITS = 32
_FINDS_PACKAGE_DATA = {"__file__", "__path__", "__spec__", "resources", "files", "get_data", "pkg_resources"}
_LISTS_FILES = {"listdir", "scandir", "iterdir", "walk", "glob", "iglob", "rglob"}
_PASSWORD = re.compile("PASSW|PASSPHRASE|SECRET|(^|_)(PASS|PWD)(_|$)", re.IGNORECASE)
_TOKEN = re.compile("(^|_)(TOKEN|KEY|APIKEY|AUTH|CREDENTIALS?|COOKIE)(_|$)", re.IGNORECASE)
_URL_LOGIN = re.compile(rb"(?<=://)[^/@\s]*@")


class Dependencies(msgspec.Struct):
    """Digests, each under a phrase that names it. Journals store this."""

    used: dict[str, str] = {}  # a difference refuses the journal
    files: dict[str, str] = {}  # so does a change or a loss, but a new one is probably output
    unclear: dict[str, str] = {}  # a difference is only warned of, since nothing shows that it matters

    def differences(self, earlier: Dependencies) -> tuple[list[str], list[str]]:
        """Those that refuse the journal, and those that are warned of."""
        files = differences(self.files, earlier.files)
        refusing = differences(self.used, earlier.used) + [name for name in files if name in earlier.files]
        return refusing, list(dict.fromkeys(differences(self.unclear, earlier.unclear) + files))


def differences(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


class Survey:
    """Reads one job's dependencies. Each module that it reads is from then on the version that workers get."""

    def __init__(self, assets: JobAssets, journal: str, salt: bytes) -> None:
        self.unknown: set[str] = set()  # what could not be read
        self.reached: set[str] = set()  # top-level names
        self._assets, self._journal_name, self._salt = assets, os.path.basename(journal), salt
        self._arguments, self._settings = sys.argv[1:], settings.changed()  # some belong to the calling thread
        self._packages: dict[str, Package | None] = {}
        self._file_digests: dict[str, dict[str, str]] = {}  # by package

    def dependencies(self, uses: Uses) -> Dependencies:
        reach = Reach(uses, self._package)
        self.reached = set(reach.packages)
        found = Dependencies(reach.parts())
        self._add_packages(found, reach)
        self._add_uploads(found, reach)
        self._add_constants(found, reach)
        self._add_arguments(found, reach)
        self._add_variables(found, reach.uses)
        self._add_settings(found)
        return found

    def _package(self, name: str) -> Package | None:
        if name not in self._packages:
            self._packages[name], assets = None, self._assets
            try:
                if assets.environment.has_module(name) and (
                    files := assets.module(name) or assets.store.own_files(name)
                ):
                    self._packages[name] = Package(files)
            except (OSError, GrainflowError) as error:
                self.unknown.add(f"the module {name} ({error})")
        return self._packages[name]

    def _add_packages(self, found: Dependencies, reach: Reach) -> None:
        """Their files, but for the modules that `reach` has read."""
        reads_data = not _FINDS_PACKAGE_DATA.isdisjoint(reach.uses.names)
        for name in sorted(reach.packages.keys() | reach.uses.other_packages):
            if (package := self._package(name)) is None:
                continue
            if name not in self._file_digests:
                self._file_digests[name] = self._digests(package.files)
            for path, digest in self._file_digests[name].items():
                if path.endswith(".py") and versions.module_name(path) in reach.modules:
                    continue
                counts = package.is_large if path.endswith(".py") else reads_data or path.endswith((".so", ".pyd"))
                is_used = counts and name in reach.packages and not self._is_the_script_s(path)
                (found.files if is_used else found.unclear)[f"the file {path}"] = digest

    def _add_uploads(self, found: Dependencies, reach: Reach) -> None:
        """A module that is also uploaded with its project counts as a module."""
        sources = {digest for name in reach.packages for digest in self._file_digests[name].values()}
        for path, digest in self._uploads.items():
            if not (path.endswith(".py") and digest in sources):
                (found.unclear if self._is_the_script_s(path) else found.files)[f"the upload {path}"] = digest
        if not _LISTS_FILES.isdisjoint(reach.uses.names):
            found.used["the list of uploaded files"] = digest_of(ascii(sorted(self._uploads)).encode()).hex()

    @functools.cached_property
    def _uploads(self) -> dict[str, str]:
        snapshot = self._assets.uploads()
        files = {name: file.version for name, file in snapshot.files.items()} if snapshot else {}
        kept = self._without_journals({name: version.read(0, _HEADER_BYTES) for name, version in files.items()})
        return {name: files[name].digest[:_DIGITS] for name in kept}

    def _digests(self, files: dict[str, bytes]) -> dict[str, str]:
        """They are made as those of uploads are, so that a module is known among those."""
        return {path: hashlib.sha256(files[path]).hexdigest()[:_DIGITS] for path in self._without_journals(files)}

    def _without_journals(self, files: dict[str, bytes]) -> list[str]:
        """The paths, but for journals and their undo logs. This job's own may still be empty."""
        journals = {path for path, content in files.items() if database.is_journal(content)}
        journals |= {path for path in files if path.rpartition("/")[2] == self._journal_name}
        return [path for path in files if path.removesuffix("-journal") not in journals]

    def _is_the_script_s(self, path: str) -> bool:
        """The script itself and its logs lie among the files of many projects."""
        return path.rpartition("/")[2] in self._own_files

    @functools.cached_property
    def _own_files(self) -> set[str]:
        paths = [getattr(sys.modules["__main__"], "__file__", None) or ""]
        if sys.platform == "linux":  # elsewhere psutil does not say how a file was opened
            import psutil

            with contextlib.suppress(psutil.Error, OSError):
                paths += [each.path for each in psutil.Process().open_files() if each.mode != "r"]
        return set(map(os.path.basename, paths))

    def _add_constants(self, found: Dependencies, reach: Reach) -> None:
        """Workers do not see what the script sets on a module. It was told so, but it means another answer by it."""
        for (module, name), value in self._assets.store.changed_constants().items():
            if f"{module}.{name}" in found.used:
                found.used[f"the script's value of {module}.{name}"] = self._slow_digest(Fingerprinter().of(value))

    def _add_arguments(self, found: Dependencies, reach: Reach) -> None:
        """Where a module keeps the options that it has parsed, only those that the code reads need be the same."""
        uses = reach.uses
        if not uses.reads_arguments:
            return
        parsed = {} if "argv" in uses.names or uses.reflects else dict(_parsed_options(reach))
        (found.unclear if parsed else found.used)["sys.argv"] = self._slow_digest(ascii(self._arguments).encode())
        for phrase, options in parsed.items():
            is_passed = phrase.rpartition(".")[2] in uses.passed
            for name, value in vars(options).items():
                if is_passed or name in uses.names:
                    found.used[f"{phrase}.{name}"] = self._slow_digest(Fingerprinter().of(value))

    def _add_variables(self, found: Dependencies, uses: Uses) -> None:
        """One that was not sent counts too, since an embedded cluster's workers have the script's environment."""
        sent = self._assets.environment.variables
        unsent = {name: os.fsencode(os.environ[name]) for name in sorted(uses.variables) if name in os.environ}
        for name, value in (unsent | sent).items():
            if value is not None and not _PASSWORD.search(name):
                is_used = name in sent and not _TOKEN.search(name)
                digest = self._slow_digest(_URL_LOGIN.sub(b"", value))
                (found.used if is_used else found.unclear)[f"the variable {name}"] = digest

    def _add_settings(self, found: Dependencies) -> None:
        for name, value in self._settings.items():
            if name not in settings.UNCOUNTED:
                (found.unclear if name in settings.MINOR else found.used)[name] = Fingerprinter().of(value).hex()

    def _slow_digest(self, value: bytes) -> str:
        """For what may hold a secret: it is salted, slow to guess at, and too short to confirm a long one."""
        return _stretched(value, self._salt)


@functools.lru_cache(256)
def _stretched(value: bytes, salt: bytes) -> str:
    return hashlib.pbkdf2_hmac("sha256", value, salt, 10_000, 4).hex()


def _parsed_options(reach: Reach) -> Iterator[tuple[str, argparse.Namespace]]:
    for name in reach.modules:
        if (module := versions.loaded(name)) is not None:
            yield from (
                (f"{name}.{key}", each) for key, each in vars(module).items() if type(each) is argparse.Namespace
            )
