"""The quality benchmarks' harness, on contenders whose speed and scores are known."""

from pathlib import Path

import pytest
from support.scripts import ROOT, import_script

equal_time = import_script(ROOT / "benchmarks/equal_time.py")


def contender(seconds, jobs):
    def train(job):
        jobs.append(job)
        times = [50] + [seconds] * (job.steps - 1) if job.is_trial else [seconds] * job.steps
        log = [{"step": n, "step_seconds": t, "eval_x": n} for n, t in enumerate(times, 1)]
        equal_time.write_log(job.folder, log)
        (job.folder / "model").write_text(str(job.seed))

    return equal_time.Row(lambda folder: {"x": float((folder / "model").read_text())}, train)


def test_contenders_get_equal_time_and_a_second_launch_trains_nothing(capsys):
    jobs = []
    rows = {"slow": contender(6, jobs), "quick": contender(2, jobs)}
    rows["untrained"] = equal_time.Row(lambda _: {"x": 0.5})
    contest = equal_time.Contest(Path("out"), minutes=2, seeds=(1, 4))
    for _ in range(2):
        equal_time.compare(rows, contest, {"x": "eval_x"})
        assert [job.steps for job in jobs if not job.is_trial] == [20, 20, 60, 60]
        table = [line.split() for line in capsys.readouterr().out.splitlines()]
        assert table[-3:] == [
            ["slow", "2.500", "±", "1.500", "20", "2.0"],
            ["quick", "2.500", "±", "1.500", "60", "2.0"],
            ["untrained", "0.500"],
        ]
    assert Path("out/curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_variant_takes_the_steps_of_another_row_and_a_wrong_time_is_told(capsys):
    jobs = []
    rows = {"variant": contender(4, jobs)._replace(steps_of="full"), "full": contender(6, jobs)}
    equal_time.compare(rows, equal_time.Contest(Path("out"), minutes=3), {"x": "eval_x"})
    assert [(job.is_trial, job.steps) for job in jobs] == [(True, 15), (False, 30), (False, 30)]
    [warning] = capsys.readouterr().err.splitlines()
    assert "variant trained for 2.0 minutes, not 3." in warning


def test_an_unknown_row_is_refused():
    with pytest.raises(equal_time.UserError, match="there is no fast"):
        equal_time.compare({"slow": None}, equal_time.Contest(Path("out"), rows=("fast",)), {})
