"""`byolkit check-resume SCRIPT FLAGS...`: whether a script resumes exactly after a kill."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import SupportsFloat

from byolkit.cli.comparing import first_differences, read_contents
from byolkit.core.console import remark, say
from byolkit.core.errors import UserError

DEFAULT_STEPS = 6

_LINES_SHOWN_OF_A_FAILURE = 30
# Only on a CPU do the same operations always round in the same way.
_ON_THE_CPU = {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": ""}


def check_resume(script: Path, flags: Sequence[str], steps: int) -> bool:
    """Train whole, and again with a kill halfway, in a temporary folder. True if both agree."""
    if not script.is_file():
        raise UserError(f"there is no script {script}. Name a training script, and then its flags.")
    if steps < 2:
        raise UserError("--steps must be at least 2, so that there is a step to resume.")
    saved_step = steps // 2
    with tempfile.TemporaryDirectory(prefix="byolkit-check-") as scratch:
        run = Path(scratch, "run")
        settings = {
            "output_dir": run,
            "resume_from_checkpoint": "none",
            "do_train": "true",
            "max_steps": steps,
            "eval_steps": saved_step,
            "logging_steps": 1,
            "save_steps": 1,
            "save_total_limit": 0,
            "report_to": "none",
        }
        command = [str(script), *flags, *(f"--{name}={v}" for name, v in settings.items())]

        say(f"Running {steps} steps whole.")
        output = _launch(command)
        for line in output.splitlines():
            if line.startswith("warning: "):
                remark(line)
        if not (run / "results.json").exists():
            raise UserError(f"{script} did not finish a run. It must end by calling run.finish.")
        whole = read_contents(run)
        shutil.rmtree(run)

        say(f"Running them again, with a kill after step {saved_step}.")
        _launch(command, kill_in_step=saved_step + 1)
        if not (run / f"checkpoint-{saved_step}").is_dir():
            say(
                "It does not resume: no checkpoint was saved. Call run.save_checkpoint in the loop."
            )
            return False
        try:
            _launch(command)
        except UserError:
            say("It does not resume: the launch after the kill failed, as shown above.")
            return False
        differences = first_differences(whole, read_contents(run))

    if not differences:
        say(f"It resumes exactly: all weights and logged numbers of {steps} steps are equal.")
        return True
    say("It does not resume exactly.")
    for difference in differences:
        say(f"  At step {difference.step}, {difference.description}.")
    if differences[0].step <= saved_step:
        say("That is before the kill. Look for a generator without a seed, the clock, or a set.")
    else:
        say("Something that training changes is not restored. Give it to TrainingState.")
    return False


def _launch(command: list[str], *, kill_in_step: int | None = None) -> str:
    """Run the script in a new process, and return its output."""
    expected_status = 0
    if kill_in_step is not None:
        command = ["-m", __name__, str(kill_in_step), *command]
        expected_status = -signal.SIGKILL
    status, output = _run_python(command)
    if status != expected_status:
        for line in output.splitlines()[-_LINES_SHOWN_OF_A_FAILURE:]:
            remark(f"  {line}")
        raise UserError(f"the script ended with status {status}. Its last lines are above.")
    return output


def _run_python(arguments: list[str]) -> tuple[int, str]:
    # The output goes to a file, since a killed script's workers would keep a pipe open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        status = subprocess.call(
            [sys.executable, *arguments],
            stdout=output,
            stderr=subprocess.STDOUT,
            env=os.environ | _ON_THE_CPU,
        )
        output.seek(0)
        return status, output.read()


def _run_until_killed(step: int, command: list[str]) -> None:
    """Run the script in this process, and kill that in the middle of `step`."""
    from byolkit.core.runs import Run

    all_finite = Run.all_finite

    def dying(self: Run, **values: SupportsFloat) -> bool:
        if self.step == step:
            signal.raise_signal(signal.SIGKILL)
        return all_finite(self, **values)

    Run.all_finite = dying  # type: ignore[method-assign]
    sys.argv = command
    sys.path[0] = str(Path(command[0]).resolve().parent)  # as `python SCRIPT` has it
    runpy.run_path(command[0], run_name="__main__")


if __name__ == "__main__":
    _run_until_killed(int(sys.argv[1]), sys.argv[2:])
