"""compose/new-token, which writes the file behind the compose secret."""

import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it is a shell script")


@pytest.fixture
def new_token(tmp_path):
    script = shutil.copy(Path(__file__).parents[2] / "compose/new-token", tmp_path)
    return lambda *arguments, given=b"": subprocess.run([script, *arguments], input=given, umask=0o077).returncode


def test_a_token_is_random_and_kept_and_only_its_folder_is_private(new_token, tmp_path):
    file = tmp_path / "secrets/token"
    assert new_token() == 0
    first = file.read_text()
    assert len(first.strip()) == 48
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o644]
    assert (new_token(), file.read_text()) == (0, first)
    file.unlink()
    assert new_token() == 0
    assert file.read_text() != first


def test_a_given_token_is_stored_and_a_failed_copy_does_not_replace_it(new_token, tmp_path):
    assert new_token("-", given=b"t" * 32 + b"\r\n") == 0
    assert new_token("-", given=b"") == 1
    assert (tmp_path / "secrets/token").read_bytes() == b"t" * 32 + b"\n"
