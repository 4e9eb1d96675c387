"""The transcribing example, with the real model. Its test installs 7 GB of packages, and downloads 150 MB more."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from test_examples import ROOT, cpu_address, place, refusal, run  # noqa: F401

# ruff: noqa: F811
MILK = "Please remember to buy some milk on the way home."
END = "This is the end of the story."


def say(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, text], check=True)


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not (shutil.which("espeak-ng") and shutil.which("uv")), reason="needs espeak-ng and uv")
def test_each_recording_gets_its_words_once_and_a_bad_one_fails_alone(tcp, tmp_path, monkeypatch):
    # PyTorch gets an environment of its own, since other tests have a stand-in for it.
    sync = ["uv", "sync", "--quiet", "--frozen", "--no-default-groups", "--group", "transcribing"]
    subprocess.run(sync, cwd=ROOT, env=os.environ | {"UV_PROJECT_ENVIRONMENT": str(tmp_path / "env")}, check=True)
    python = tmp_path / "env" / "bin" / "python"
    tcp.start_broker()
    worker = [python, "-m", "grainflow", "worker", tcp.address, "--device", "cpu", "--procs", "1"]
    tcp._start("worker", worker, {"GRAINFLOW_COPY_FILES": "1"})
    monkeypatch.chdir(tmp_path)

    def transcribe(folder):
        script = tcp._start(
            "script", [python, ROOT / "examples" / "transcribe.py", folder], {"GRAINFLOW_ADDRESS": tcp.address}
        )
        return script.wait(), script.log.read_text()

    say("talks/día 1/short one.WAV", MILK)
    say("talks/long.wav", " ".join(f"Today is day number {day}, and it is a good day." for day in range(1, 10)) + END)
    assert Path("talks/long.wav").stat().st_size > 32 * 22_050 * 2  # more than the model hears at once
    Path("talks/bad.mp3").write_text("not sound")
    Path("talks/notes.txt").touch()
    status, printed = transcribe("talks")
    assert status == 1 and "2 of 3 recordings" in printed and "talks/bad.mp3: it cannot be decoded" in printed, printed
    short, long = Path("transcripts/día 1/short one.WAV.txt"), Path("transcripts/long.wav.txt")
    assert set(Path("transcripts").rglob("*.txt")) == {short, long}
    assert words(short.read_text()) == words(MILK)
    assert words(long.read_text()).startswith("today is") and words(long.read_text()).endswith(words(END))

    long.write_text("corrected")
    say("talks/bad.mp3", END)
    status, printed = transcribe(tmp_path / "talks")
    assert status == 0 and "3 of 3 recordings" in printed, printed
    assert words(Path("transcripts/bad.mp3.txt").read_text()) == words(END) and long.read_text() == "corrected"


def test_bad_input_is_explained(refusal, tmp_path):
    (tmp_path / "talks").mkdir()
    assert "missing is not a folder" in refusal("transcribe", "missing")
    assert "no file matches" in refusal("transcribe", "talks")
    (tmp_path / "talks" / "notes.txt").touch()
    assert "no file in talks ends in" in refusal("transcribe", "talks")
    (tmp_path / "talks" / "a.wav").touch()
    assert "File exists" in refusal("transcribe", "talks", "--output", "talks/notes.txt")
