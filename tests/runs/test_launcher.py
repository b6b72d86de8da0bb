"""What a script takes from its launcher and from Slurm, and how it stops under them."""

import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from support.scripts import (
    MINIMAL_SIGNALS,
    ROOT,
    flags,
    free_port,
    launcher,
    logged,
    refusal,
    run_here,
    signal_at,
    signals_options,
    started,
    wait_for,
)

from byolkit.core import launcher as launchers
from byolkit.core.launcher import Launcher, users_setting
from byolkit.core.runs import hardware

ENDLESS = {"max_steps": 10**6, "save_steps": 10**6, "eval_steps": 10**6}


def precision_of(run):
    return json.loads(Path(run, "environment.json").read_text())["precision"]


@pytest.fixture
def bf16_cpu(monkeypatch):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    monkeypatch.setattr(hardware, "cpu_flags", lambda: {"avx512_bf16"})


def test_native_bf16_is_the_default_and_a_resume_keeps_its_precision(bf16_cpu, monkeypatch, capsys):
    options = signals_options()
    with signal_at(2):
        assert run_here(MINIMAL_SIGNALS, **options) == 143
        assert "bf16 (native on this hardware" in capsys.readouterr().out
        asked = {"output_dir": "fp32", "env": {"ACCELERATE_MIXED_PRECISION": "no"}}
        assert run_here(MINIMAL_SIGNALS, **options | asked) == 143
    assert logged("run", "loss") != logged("fp32", "loss")
    assert run_here(MINIMAL_SIGNALS, **options | {"output_dir": "fp32"}) == 0
    assert precision_of("fp32").startswith("fp32 (this hardware is faster with")

    monkeypatch.setattr(hardware, "cpu_flags", lambda: {"avx512f"})
    for folder in ("run", "new"):
        assert run_here(MINIMAL_SIGNALS, **options | {"output_dir": folder}) == 0
    assert (precision_of("run"), precision_of("new")) == ("bf16", "fp32")


def test_a_gpus_precision_follows_its_generation_whatever_the_cpu_can_do(bf16_cpu):
    generations = {(6, 1): None, (7, 5): "fp16", (9, 0): "bf16"}  # Pascal, Turing and Hopper
    assert {gpu: hardware.faster_precision("cuda", gpu) for gpu in generations} == generations


@pytest.mark.parametrize(
    ("words", "environment", "config", "expected"),
    [
        ("", {}, "num_processes: 1", None),
        ("--mixed_precision no", {}, "", "no"),
        ("--cpu --mixed-precision=fp16", {}, "mixed_precision: bf16", "fp16"),
        ("", {"ACCELERATE_MIXED_PRECISION": "bf16"}, "", "bf16"),
        ("", {}, "mixed_precision: 'no'", "no"),
        (
            "--config_file accelerate/default_config.yaml",
            {"HF_HOME": "x"},
            "mixed_precision: no",
            "no",
        ),
        (f"--config_file {ROOT / 'accelerate_config.yaml'}", {}, "mixed_precision: bf16", None),
    ],
)
def test_a_launchers_default_is_not_taken_for_the_users_wish(
    words, environment, config, expected, monkeypatch
):
    Path("accelerate").mkdir()
    Path("accelerate/default_config.yaml").write_text(config)
    script = ["script.py", "--mixed_precision", "a flag of the script"]
    command = ["accelerate", "launch", *words.split(), *script]
    parent = Launcher(0, command, {"HF_HOME": ".", **environment}, is_accelerate=True)
    monkeypatch.setattr(launchers, "find_launcher", lambda: parent)
    monkeypatch.setattr(sys, "argv", script)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    assert users_setting("ACCELERATE_MIXED_PRECISION", "mixed_precision") == expected


def test_a_real_launcher_passes_on_one_thread_and_lets_our_message_be_the_last(monkeypatch):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    Path("script.py").write_text(
        """if True:
        from byolkit.core.errors import UserError, plain_errors
        from byolkit.core.runs.hardware import threads_per_process
        from byolkit.core.runs.precision import requested_precision
        with plain_errors():
            raise UserError(f"{threads_per_process()} thread, precision {requested_precision()}")
        """
    )
    with started([*launcher(), "script.py"], env={"OMP_NUM_THREADS": "1"}) as process:
        assert process.wait(120) != 0
    assert process.log.read_text().endswith("error: 1 thread, precision None\n")


def test_slurm_tasks_that_would_train_alone_are_refused(capsys):
    options = signals_options()
    assert "train alone" in refusal(capsys, MINIMAL_SIGNALS, env={"SLURM_NTASKS": "2"}, **options)
    assert not Path("run").exists()
    one_of_them = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_TASKS": "1"}
    assert run_here(MINIMAL_SIGNALS, env=one_of_them, **options) == 0


def test_a_warning_that_kills_the_launcher_is_still_saved():
    options = signals_options() | ENDLESS | {"dataloader_num_workers": 1}
    with started([*launcher(), MINIMAL_SIGNALS, *flags(options)]) as process:
        wait_for(lambda: 3 in logged("run", "loss"), process)
        [script] = process.children()
        script.suspend()  # as if it were in a long step
        os.killpg(process.pid, signal.SIGUSR1)
        assert process.wait(60) == -signal.SIGUSR1
        script.resume()
        script.wait(60)
    [checkpoint] = Path("run").glob("checkpoint-*")
    assert checkpoint.name == f"checkpoint-{max(logged('run', 'loss'))}"


SLURM_STAND_INS = {
    "srun": 'echo $$ > step.pid; exec "$@"',
    "scontrol": '[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > scontrol.txt',
    # As Slurm does, it signals every process of the step.
    "scancel": f"""exec {sys.executable} -c 'import psutil, signal
step = psutil.Process(int(open("step.pid").read()))
for process in [step, *step.children(recursive=True)]: process.send_signal(signal.SIGUSR1)'""",
}


def test_the_docs_sbatch_file_saves_and_requeues_when_its_time_is_up():
    page = (ROOT / "docs/runs.md").read_text()
    Path("train.sbatch").write_text(re.search(r"```sh\n(#!/bin/bash.*?)```", page, re.S)[1])
    Path("bin").mkdir()
    for name, code in SLURM_STAND_INS.items():
        Path("bin", name).write_text(f"#!/bin/bash\n{code}\n")
        Path("bin", name).chmod(0o755)
    folders = [os.path.abspath("bin"), os.path.dirname(sys.executable), os.environ["PATH"]]
    environment = {
        "PATH": os.pathsep.join(folders),
        "MAIN_PORT": str(free_port()),
        "SLURM_JOB_ID": "7",
        "SLURM_NNODES": "1",
        "SLURM_NODEID": "0",
        "SLURM_GPUS_ON_NODE": "2",
    }
    options = signals_options() | ENDLESS
    command = ["bash", "train.sbatch", MINIMAL_SIGNALS, *flags(options)]
    with started(command, env=environment) as job:
        wait_for(lambda: 3 in logged("run", "loss"), job)
        job.send_signal(signal.SIGUSR1)
        assert job.wait(60) == 0
    assert Path("scontrol.txt").read_text() == "requeue 7\n"
    assert "Traceback" not in job.log.read_text()
    step = max(logged("run", "loss"))
    assert [path.name for path in Path("run").glob("checkpoint-*")] == [f"checkpoint-{step}"]

    on_one_process = {"max_steps": step + 1, "per_device_train_batch_size": 12}
    assert run_here(MINIMAL_SIGNALS, **options | on_one_process) == 0
    assert list(logged("run", "loss")) == list(range(1, step + 2))
