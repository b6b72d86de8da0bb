"""Real launchers, real signals and two real processes."""

import json
import os
import shlex
import signal
from pathlib import Path

import psutil
import pytest
from support.scripts import (
    MINIMAL_SIGNALS,
    TEXT,
    assert_close_logs,
    assert_same_run,
    edited_copy,
    flags,
    forked,
    free_port,
    launcher,
    logged,
    read_log,
    refusal,
    run_forked,
    run_here,
    run_on_two_processes,
    signals_options,
    started,
    wait_for,
)
from support.text import toy_options

MODULES = "model, *modules_of(method)"  # those that must stay equal on all processes
ENDLESS = {
    "max_steps": 10**6,
    "save_steps": 10**6,
    "eval_steps": 10**6,
    "dataloader_num_workers": 1,
}


@pytest.fixture
def toy(tiny_model, corpus):
    return lambda **changes: toy_options(tiny_model(), corpus) | changes


def reached(step, folder="run"):
    return lambda: any(record["step"] >= step for record in read_log(folder))


@pytest.mark.parametrize(
    "change",
    [
        {"head_norm": "batch", "contrastive_weight": 0.5, "noise_probability": 0.2},
        {
            "head_norm": "layer",
            "pooling": "first",
            "gradient_accumulation_steps": 2,
            "streaming": True,
        },
        {"byol_weight": 0, "contrastive_weight": 0.5, "gradient_accumulation_steps": 2},
        {"byol_weight": 0},
    ],
    ids=["batch-norm", "accumulated-stream", "accumulated-contrast", "masked-lm-alone"],
)
def test_two_processes_stay_equal_and_log_what_one_logs(toy, tiny_model, change):
    Path("sts.csv").write_text("w1,w2,1\nw1 w4,w3,2\nw5,w5 w6,3\n")
    options = toy(model_name_or_path=tiny_model(dropout=0.0), max_steps=8, eval_steps=3, **change)
    options |= {"max_eval_samples": 7, "per_device_eval_batch_size": 2, "sts_file": "sts.csv"}
    run_on_two_processes(TEXT, options | {"per_device_train_batch_size": 3}, MODULES)
    assert run_here(TEXT, **options | {"output_dir": "alone"}) == 0
    assert_close_logs("run", "alone")


def test_two_machines_are_killed_and_end_in_the_unbroken_run():
    options = signals_options() | {"max_steps": 60, "save_steps": 1, "eval_steps": 9}
    run_on_two_processes(MINIMAL_SIGNALS, options | {"output_dir": "unbroken"}, "model, target")

    pair = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    pair |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with (
        forked(MINIMAL_SIGNALS, env=pair | {"RANK": "0"}, **options) as first,
        forked(MINIMAL_SIGNALS, env=pair | {"RANK": "1"}, **options) as second,
    ):
        wait_for(reached(4), first)
        second.kill()
        assert first.wait(60) == 2
        assert "another process of this run has ended" in first.log.read_text()
    assert not Path("run/results.json").exists()

    shared = ["--num_machines", 2, "--main_process_port", free_port()]
    with (
        started(
            [*launcher(2, *shared, "--machine_rank", 0), MINIMAL_SIGNALS, *flags(options)]
        ) as first,
        started(
            [*launcher(2, *shared, "--machine_rank", 1), MINIMAL_SIGNALS, *flags(options)]
        ) as second,
    ):
        assert (first.wait(240), second.wait(240)) == (0, 0), first.log.read_text()
    assert "resuming from" in first.log.read_text()
    assert_same_run("run", "unbroken")


def test_one_process_skips_a_step_or_stops_for_all(toy):
    line = "        accelerator.backward(loss)\n"
    faults = """        if accelerator.process_index == 1 and run.step == 2:
            loss = loss * torch.nan
        if accelerator.process_index == 1 and run.step == 3:
            __import__("signal").raise_signal(15)
"""
    script = edited_copy(TEXT, Path("mine"), (line, faults + line))
    options = toy(per_device_train_batch_size=3, max_steps=6)
    output = run_forked(script, processes=2, status=143, **options)
    assert output.count("Stopped after step 3") == 1
    assert logged("run", "skipped_steps") == {2: 1, 3: 1}
    assert run_here(TEXT, **toy(max_steps=6)) == 0  # on one process, with the same global batch
    assert list(logged("run", "loss")) == [1, 3, 4, 5, 6]


def test_bad_data_gives_one_message_on_two_processes(toy):
    Path("a.jsonl").write_text('{"text": "w1"}\n{oops\n')
    output = run_forked(TEXT, processes=2, status=2, **toy(train_file="a.jsonl"))
    assert output.count("a.jsonl, line 2") == 1
    assert "Traceback" not in output


def test_a_fault_in_the_middle_of_a_run_ends_it_and_its_workers(toy):
    line = "        state.snapshot()\n"
    fault = "        raise UserError('a fault')\n"
    script = edited_copy(TEXT, Path("mine"), (line, line + fault))
    output = run_forked(script, status=2, **toy(dataloader_num_workers=2))
    assert output.endswith("error: a fault\n")


def test_kills_in_the_middle_of_saves_lose_nothing(toy):
    options = toy(max_steps=12, save_steps=1, eval_steps=4, logging_steps=3, save_total_limit=1)
    options["metric_for_best_model"] = "eval_byol_loss"  # which falls, so best/ is replaced
    dying = "lambda folder: ({}(folder), run.step >= {} and __import__('signal').raise_signal(9))"
    for call, writer, step, half_written in [
        (
            "run.save_best({})",
            "partial(export, encoder=scores.encoder_at(step))",
            4,
            ".best.*/model.safetensors",
        ),
        ("run.save_checkpoint(step, export, {})", "state.save", 9, ".checkpoint-9.*/*.pt"),
    ]:
        edit = call.format(writer), call.format(dying.format(writer, step))
        script = edited_copy(TEXT, Path("mine"), edit)
        run_forked(script, status=-9, **options)
        assert any(Path("run").glob(half_written))
    assert run_here(TEXT, **options) == 0
    assert run_here(TEXT, **options | {"output_dir": "unbroken"}) == 0
    assert_same_run("run", "unbroken")
    assert not list(Path("run").glob(".*partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_launcher_saves_and_prints_the_command_that_resumes(number):
    options = signals_options() | ENDLESS
    with started([*launcher(), MINIMAL_SIGNALS, *flags(options | {"output_dir": None})]) as process:
        wait_for(lambda: "step 3/" in process.log.read_text(), process)
        os.killpg(process.pid, number) if number == signal.SIGINT else process.send_signal(number)
        assert process.wait(60) == 128 + number
    output = process.log.read_text()
    [checkpoint] = Path("runs").glob("*/*/checkpoint-*")
    step = json.loads((checkpoint / "checkpoint.json").read_text())["progress"]["step"]
    assert step == max(logged(checkpoint.parent, "loss"))
    assert "Traceback" not in output
    command = shlex.split(output.partition("To resume:\n")[2].splitlines()[0])
    assert (Path(command[0]).name, command[1:3]) == ("accelerate", ["launch", str(MINIMAL_SIGNALS)])
    assert run_here(MINIMAL_SIGNALS, *command[3:], max_steps=step + 1) == 0
    assert max(logged(checkpoint.parent, "loss")) == step + 1


def test_a_second_run_is_refused_until_the_first_ones_launcher_is_killed(capsys):
    options = signals_options() | ENDLESS
    with started([*launcher(), MINIMAL_SIGNALS, *flags(options)]) as process:
        wait_for(reached(2), process)
        assert "another process is writing to run" in refusal(capsys, MINIMAL_SIGNALS, **options)
        [script], descendants = process.children(), process.children(recursive=True)
        [worker] = script.children()
        worker.suspend()  # so that it outlives the script
        try:
            process.kill()
            assert run_here(MINIMAL_SIGNALS, **signals_options()) == 0
        finally:
            worker.kill()
        _, alive = psutil.wait_procs(descendants, timeout=2)
        assert all(orphan.status() == psutil.STATUS_ZOMBIE for orphan in alive)
