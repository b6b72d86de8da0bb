"""What the quality benchmarks share: every contender gets the same minutes of training.

Schedules need the number of steps in advance, so a short trial finds how many fit. Start-up,
evaluation and saving are off the clock. A contender leaves `metrics.jsonl` and `model/` in its
folder, as a script does. What has finished is kept, so the same command goes on after a stop.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt

from byolkit.core.atomic import write_whole
from byolkit.core.console import format_table, warn
from byolkit.core.data.examples import ExampleList, at_most
from byolkit.core.errors import UserError
from byolkit.core.options import option

ROOT = Path(__file__).parents[1]
_TOLERANCE = 0.1  # of a run's time

Figures = Mapping[str, Sequence[Mapping[str, float]]]  # of each row, for each seed


@dataclass(frozen=True)
class Contest:
    """The contest."""

    output_dir: Path = option(..., "For the runs, their scores and curves.png.")
    minutes: float = option(15.0, "Of training, for each run.", above=0)
    seeds: tuple[int, ...] = option((42,), "Each row shows the mean over these.", at_least=0)
    rows: tuple[str, ...] = option((), "Run only the rows of these names. Default: all.")


class Job(NamedTuple):
    folder: Path
    steps: int
    seed: int
    is_trial: bool  # only its speed counts
    curve_points: int = 2  # after the one at step 0

    @property
    def eval_steps(self) -> int:
        return self.steps if self.is_trial else -(-self.steps // self.curve_points)

    def folder_of(self, row: str) -> Path:
        """Where another row's run with this seed lies."""
        return self.folder.parents[1] / row / self.folder.name

    def evaluates_after(self, step: int) -> bool:
        return not self.is_trial and (step % self.eval_steps == 0 or step == self.steps)

    @property
    def flags(self) -> dict[str, Any]:
        return {
            "output_dir": self.folder,
            "max_steps": self.steps,
            "seed": self.seed,
            "eval_steps": self.eval_steps,
            "save_steps": self.steps,
            "save_total_limit": 1,
            "logging_steps": 1,
            "report_to": "none",
        }


class Row(NamedTuple):
    score: Callable[[Path], dict[str, float]]  # the test figures of what a folder holds
    train: Callable[[Job], None] | None = None
    trial_steps: int = 15
    steps_of: str | None = None  # a row whose steps cost the same, so that one trial serves both
    steps: int | None = None  # for a recipe that has its own length
    set_up_seconds: Callable[[Path], float] = lambda folder: 0  # work of its own before step 1


def script_words(*words: object, **options: Any) -> list[str]:
    for flag, value in options.items():
        if value is not None:
            words += (f"--{flag}", *(value if isinstance(value, tuple) else [value]))
    return list(map(str, words))


def run_script(name: str, *words: object, **options: Any) -> None:
    command = [sys.executable, str(ROOT / "scripts" / name), *script_words(*words, **options)]
    subprocess.run(command, check=True)


def evaluated(script: str, **options: Any) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        run_script(script, do_train=False, output_dir=scratch, **options)
        return dict(json.loads(Path(scratch, "results.json").read_text()))


def sample(items: Sequence[Any], size: int) -> list[Any]:
    """The same ones each time."""
    part = at_most(ExampleList(items, ""), size)
    return list(part.take(range(len(part))))


def read_log(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def write_log(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_whole(folder / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in records))


def kept(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, json.dumps(compute()))
    return json.loads(path.read_text())


def compare(rows: Mapping[str, Row], contest: Contest, curves: Mapping[str, str]) -> None:
    """Train and score each row, print the table, and draw `curves`: logged metrics, by title."""
    if unknown := set(contest.rows) - set(rows):
        raise UserError(f"--rows: there is no {unknown.pop()}. Choose among {', '.join(rows)}.")
    figures: dict[str, list[dict[str, float]]] = {}
    logs, place = {}, contest.output_dir / f"{contest.minutes:g}-minutes"
    for name in contest.rows or rows:
        row = rows[name]
        if row.train is None:
            figures[name] = [_scored(row, contest.output_dir / name)]
            continue
        timed = row.steps_of or name
        steps = row.steps or _steps_that_fit(rows[timed], place / timed, contest.minutes)
        jobs = [Job(place / name / f"seed-{seed}", steps, seed, False) for seed in contest.seeds]
        figures[name] = [_trained_and_scored(row, job) for job in jobs]
        logs[name] = read_log(jobs[0].folder)
    print(_table(figures))
    _warn_of_unequal_times(figures, contest.minutes)
    if curves:
        draw_curves(logs, curves, contest.output_dir / "curves.png")


def _steps_that_fit(row: Row, place: Path, minutes: float) -> int:
    def step_seconds() -> float:
        assert row.train is not None
        with tempfile.TemporaryDirectory() as scratch:
            row.train(Job(Path(scratch, "trial"), row.trial_steps, 0, True))
            seconds = _step_seconds(read_log(Path(scratch, "trial")))
        warm_up = max(1, row.trial_steps // 5)  # the first steps are slower
        return statistics.fmean(seconds[warm_up:])

    return max(1, round(60 * minutes / kept(place / "step_seconds.json", step_seconds)))


def _scored(row: Row, folder: Path) -> dict[str, float]:
    return dict(kept(folder.with_name(f"{folder.name}.json"), lambda: row.score(folder)))


def _trained_and_scored(row: Row, job: Job) -> dict[str, float]:
    assert row.train is not None
    if not (job.folder / "model").exists():
        row.train(job)
    minutes = (row.set_up_seconds(job.folder) + sum(_step_seconds(read_log(job.folder)))) / 60
    return _scored(row, job.folder) | {"steps": job.steps, "minutes": minutes}


def _warn_of_unequal_times(figures: Figures, minutes: float) -> None:
    """A trial misleads if the machine's speed changes after it."""
    for name, runs in figures.items():
        for run in runs:
            if abs(run.get("minutes", minutes) / minutes - 1) > _TOLERANCE:
                warn(
                    f"{name} trained for {run['minutes']:.1f} minutes, not {minutes:g}. "
                    "If the machine was busy, delete its folder and run the command again."
                )


def _step_seconds(log: Sequence[Mapping[str, Any]]) -> list[float]:
    return [record["step_seconds"] for record in log if "step_seconds" in record]


def _table(figures: Figures) -> str:
    def cell(runs: Sequence[Mapping[str, float]], column: str) -> str:
        values = [run[column] for run in runs if column in run]
        if not values:
            return ""
        digits = {"steps": 0, "minutes": 1}.get(column, 3)
        spread = f" ± {(max(values) - min(values)) / 2:.{digits}f}" * (min(values) < max(values))
        return f"{statistics.fmean(values):.{digits}f}{spread}"

    columns = list(dict.fromkeys(column for runs in figures.values() for column in runs[0]))
    lines = [[name, *(cell(runs, column) for column in columns)] for name, runs in figures.items()]
    return format_table([["test", *columns], *lines])


def draw_curves(
    logs: Mapping[str, Sequence[Mapping[str, Any]]], curves: Mapping[str, str], path: Path
) -> None:
    figure, [plots] = plt.subplots(
        1, len(curves), figsize=(3.2 * len(curves) + 1.4, 2.7), layout="constrained", squeeze=False
    )
    for plot, (title, metric) in zip(plots, curves.items(), strict=True):
        for number, (name, log) in enumerate(logs.items()):
            seconds, records = _step_seconds(log), [record for record in log if metric in record]
            minutes = [sum(seconds[: record["step"]]) / 60 for record in records]
            plot.plot(minutes, [record[metric] for record in records], f".-C{number}", label=name)
        plot.set(title=title, xlabel="minutes of training")
        plot.spines[["top", "right"]].set_visible(False)
    figure.legend(*plots[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)
