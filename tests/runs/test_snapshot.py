"""What `grainflow submit` sends."""

import io
import subprocess
import tarfile

import pytest

import grainflow as gf
from grainflow.runs import snapshot
from grainflow_protocol.wire import limits


def make(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def sent(folder):
    snapshot.pack(folder, "job.py", packed := io.BytesIO())
    packed.seek(0)
    with tarfile.open(fileobj=packed) as archive:
        return set(archive.getnames())


@pytest.fixture(autouse=True)
def no_git_settings_of_the_user(monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")


@pytest.mark.parametrize("repository", ["none", "here", "above", "above, which ignores it"])
def test_it_leaves_out_what_git_ignores_and_environments(tmp_path, repository):
    folder = tmp_path / "project"
    kept = {"job.py": "", "größe 1.txt": "", "keep.log": "", ".gitignore": "*.log\n!keep.log\ndata/\njob.py\n"}
    kept |= {"inner/a": "", "inner/.gitignore": "b\n"}
    left = ["x.log", "data/x", "inner/b", "__pycache__/x.pyc", "env/pyvenv.cfg", "env/lib/x.py"]
    make(folder, kept | dict.fromkeys(left, "") | {"parent.tmp": ""})
    make(tmp_path, {".gitignore": "project\n" if "ignores" in repository else "*.tmp\n", "shared/lib.py": ""})
    (folder / "linked").symlink_to("../shared")
    (folder / "loop").symlink_to(".")
    (folder / "broken").symlink_to("nowhere")
    for each in [folder / "inner", *{"none": [], "here": [folder]}.get(repository, [tmp_path])]:
        subprocess.run(["git", "init", "-q", each], check=True)
    assert sent(folder) == {*kept, "linked/lib.py", *["parent.tmp"] * (repository != "above")}


def test_past_the_limit_it_names_what_is_largest(tmp_path):
    make(tmp_path, {"job.py": "", "weights/model.bin": ""})
    with open(tmp_path / "weights/model.bin", "wb") as file:
        file.truncate(limits.RUN_SNAPSHOT_BYTES + 1)
    with pytest.raises(gf.LimitExceeded, match="Most is in weights"):
        sent(tmp_path)


def test_without_git_it_sends_nothing_that_might_be_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    make(tmp_path, {"job.py": "", "inner/a": ""})
    assert sent(tmp_path) == {"job.py", "inner/a"}
    make(tmp_path, {"inner/.gitignore": "a"})
    with pytest.raises(gf.GrainflowError, match="git is needed"):
        sent(tmp_path)
