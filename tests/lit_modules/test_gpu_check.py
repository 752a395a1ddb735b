from benchmarks.speed.gpu_check import CHECKS, Check, report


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
