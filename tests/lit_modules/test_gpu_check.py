import subprocess
import sys

from benchmarks.speed.gpu_check import CHECKS, ROOT, Check, report


def test_checks_are_run_stopped_or_skipped_by_name(capsys):
    fine = Check("timing", ["json"], ["-c", "print('| work | 1.0 |')"], 60)
    skipped = Check("8 bits", ["json", "not_installed"], ["-c", "raise SystemExit(1)"], 60)
    assert report([fine, skipped])
    table = capsys.readouterr().out
    assert "| 8 bits | skipped: needs not_installed |" in table
    assert table.endswith("\n\n| work | 1.0 |\n")
    assert not report([Check("broken", [], ["-c", "1 / 0"], 60)])
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert not report([Check("slow", [], ["-c", "import time; time.sleep(60)"], 0)])
    assert sum(check.seconds for check in CHECKS) < 600


def test_the_timing_needs_none_of_the_packages_that_only_runs_need():
    absent = ["pydantic", "datasets", "bitsandbytes", "platformdirs", "lightning", "kernels"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "import benchmarks.speed.__main__, benchmarks.speed.shape"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
