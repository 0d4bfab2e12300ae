"""The script behind `make gpu-check`, at its reduced size."""

import math
import re

import pytest

from efficientdet.common.device import CPU
from tests.support import ROOT
from utils.gpu_check import REDUCED, Checks, report, run_check


@pytest.mark.slow
def test_the_table_has_every_outcome_and_a_failure_sets_the_exit_status(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    checks = Checks(REDUCED._replace(min_ap50=0.99), tmp_path, deadline=math.inf)
    rows = [
        run_check("Prints", lambda: checks.python(60, "-c", "print('fine', end='')")),
        run_check("Does not apply", lambda: None),
        run_check("Crashes", lambda: checks.python(60, "-c", "raise SystemExit(3)")),
        run_check("Hangs", lambda: checks.python(0.1, "-c", "import time; time.sleep(600)")),
        run_check("Learns too little", checks.training),
    ]
    assert report(rows, CPU) == 1
    table = [re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines()[-5:]]
    assert [status for _, status, _, _ in table] == ["ok", "skipped", "FAILED", "FAILED", "FAILED"]
    expected = "fine", "needs a GPU", "exit status 3", "not finished", "after 1 steps, 0 skipped; expected at least"
    assert all(text in row[3] for text, row in zip(expected, table, strict=True))
    assert report(rows[:2], CPU) == 0
