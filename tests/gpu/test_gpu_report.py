import os
import sys
import zipfile

import pytest

import gpu_report


@pytest.fixture
def run_report(tmp_path, monkeypatch):
    """Runs the report with these steps, on a machine that is said to have a GPU. Returns its exit status."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PYTHONPATH", "")

    def run(steps, *arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_report.py", "--out", str(tmp_path / "report.md"), *map(str, arguments)])
        if steps is not None:
            monkeypatch.setattr(gpu_report, "steps", lambda: {name: ["-c", code] for name, code in steps.items()})
            monkeypatch.setattr(gpu_report, "describe_machine", lambda: ["A card"])
        with pytest.raises(SystemExit) as stop:
            gpu_report.main()
        return stop.value.code

    return run


def test_without_a_gpu_it_says_so_and_writes_nothing(run_report, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "no GPU is visible" in run_report(None)
    assert not os.listdir(tmp_path)


def test_a_failed_step_is_reported_and_the_rest_still_run(run_report, tmp_path):
    assert run_report({"bad": "1 / 0", "good": "import os; print('on', os.environ['GRAINFLOW_DEVICE'])"})
    for expected in ("A card", "| bad | failed with status 1 |", "ZeroDivision", "| good | passed", "on cuda"):
        assert expected in (tmp_path / "report.md").read_text()


def test_a_chosen_step_imports_from_a_wheel_and_logs_as_it_goes(run_report, tmp_path):
    with zipfile.ZipFile(tmp_path / "extra.whl", "w") as wheel:
        wheel.writestr("extra.py", "print('from the wheel')")
    reads_the_log = f"import extra; assert 'from the wheel' in open({str(tmp_path / 'report.log')!r}).read()"
    assert not run_report({"bad": "1 / 0", "good": reads_the_log}, "good", "--wheels", tmp_path / "extra.whl")
    assert "| good | passed" in (report := (tmp_path / "report.md").read_text()) and "bad" not in report


def test_a_step_that_hangs_is_stopped_at_the_limit(run_report, tmp_path):
    assert run_report({"hangs": "import time; time.sleep(100)"}, "--limit", 0.1)
    assert "| hangs | out of time" in (tmp_path / "report.md").read_text()


def test_a_missed_target_fails_the_speed_step(run_report, tmp_path):
    assert "--check" in gpu_report.steps()["speed"]
    misses = f"""import sys; sys.path.insert(0, {str(gpu_report.ROOT / "benchmarks")!r}); sys.argv.append("--check")
import common; common.main("", lambda: common.report("a case", 2, 1, False))"""
    assert run_report({"speed": misses})
    assert "Missed: a case" in (tmp_path / "report.md").read_text()


def test_it_runs_every_example():
    scripts = {arguments[0] for arguments in gpu_report.steps().values()}
    assert scripts >= set(gpu_report.ROOT.glob("examples/*.py"))
