import sys

import pytest
from support.scripts import ROOT, launcher, run_process


@pytest.mark.skipif(sys.platform != "linux", reason="delays threads through Linux's scheduler")
@pytest.mark.parametrize("ending", ["last-step", "early"])
def test_processes_end_cleanly_when_their_threads_are_late(ending):
    run_process([*launcher(2), ROOT / "tests/pt/late_threads_worker.py", ending], status=0)
