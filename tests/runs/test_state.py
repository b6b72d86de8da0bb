"""Whatever has state is restored, or the run says that it cannot be. Each test edits an example."""

from pathlib import Path

import pytest
from support.scripts import (
    MINIMAL_SIGNALS,
    assert_close_logs,
    assert_resumes_exactly,
    edited_copy,
    logged,
    refusal,
    run_here,
    run_on_two_processes,
    signals_options,
    weights,
)

STATE = (
    "    state = pt.TrainingState(accelerator, online=online, target=target, optimizer=optimizer)\n"
)
OPTIMIZER = "pt.adamw(model, options)"
SET_RATE = (
    "            pt.set_learning_rate(optimizer, learning_rate(step), options.learning_rate)\n"
)
STEP = "            optimizer.step()\n"
BACKWARD = "            accelerator.backward(loss)\n"


def edited(*replacements):
    return edited_copy(MINIMAL_SIGNALS, Path("mine"), *replacements)


def with_part(code, parts=""):
    """An edit that runs `code` before the TrainingState is made, and gives that more `parts`."""
    return STATE, f"    {code}\n" + STATE.replace("optimizer)", f"optimizer, {parts})")


def with_scheduler(scheduler, parts="scheduler=scheduler"):
    building = with_part(f"scheduler = torch.optim.lr_scheduler.{scheduler}", parts)
    return building, (SET_RATE, ""), (STEP, f"{STEP}            scheduler.step()\n")


CENTRING = (STEP, f"{STEP}            centre.lerp_(projections.mean(0), 0.5)\n")
EXACT_EDITS = {
    "cosine": with_scheduler("CosineAnnealingLR(optimizer, 4)"),
    "lambda": with_scheduler("LambdaLR(optimizer, lambda done: 0.5**done)"),
    "one cycle": with_scheduler("OneCycleLR(optimizer, 0.01, total_steps=5)"),
    "exported alone": [(STATE, STATE.replace("online=", "exported=encoder, online="))],
    "a bare tensor": [
        with_part("centre = torch.zeros(32)", "centre=centre"),
        ("byol_loss(predictions, projections)", "byol_loss(predictions, projections - centre)"),
        CENTRING,
    ],
    "a bare weight": [
        with_part("optimizer.add_param_group({'params': [scale := nn.Parameter(torch.ones(32))]})"),
        ("byol_loss(predictions,", "byol_loss(predictions * scale,"),
    ],
    "draws before accumulate": [
        ("import copy\n", "import copy, random, numpy\n"),
        (
            "        state.snapshot()\n",
            "        noise = torch.rand(()) + random.random() + numpy.random.rand()\n",
        ),
        ("online(torch.cat([first, second]))", "online(torch.cat([first, second]) * noise)"),
    ],
    "draws in a Dataset and in an evaluation": [
        ("import copy\n", "import copy, random, numpy\n"),
        ("1.5 * torch.randn", "(random.random() + numpy.random.rand()) * torch.randn"),
        ('"labels": batch[2]', '"labels": batch[2], "draw": torch.rand(len(batch[2]))'),
    ],
}


@pytest.mark.parametrize("name", EXACT_EDITS)
def test_an_ordinary_edit_resumes_exactly_and_without_a_warning(name, capsys):
    options = signals_options() | {"eval_steps": 2}
    assert_resumes_exactly(edited(*EXACT_EDITS[name]), options, stops=[2])
    assert "warning" not in capsys.readouterr().err


def test_what_the_export_holds_is_not_stored_twice():
    assert run_here(MINIMAL_SIGNALS, **signals_options() | {"output_dir": "twice"}) == 0
    assert run_here(edited(*EXACT_EDITS["exported alone"]), **signals_options()) == 0
    twice, once = (Path(run, "checkpoint-4/training_state.pt").stat() for run in ("twice", "run"))
    exported = sum(weight.nbytes for weight in weights("run/model").values())
    assert once.st_size < twice.st_size - 0.9 * exported


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        (with_scheduler("StepLR(optimizer, 1)", parts=""), "`scheduler` changes in training"),
        ([with_part("centre = torch.zeros(32)"), CENTRING], "`centre` changes in training"),
        (
            [
                with_part("model.centre = torch.zeros(32)"),
                (STEP, f"{STEP}            model.centre = model.centre + projections.mean(0)\n"),
            ],
            "`model` changes in training",
        ),
        ([(STATE, STATE.replace("target=target, ", ""))], "`target` changes in training"),
        ([(STATE, STATE.replace(", optimizer=optimizer", ""))], "`optimizer` changes in training"),
        ([with_part("model.append(nn.Linear(32, 32))")], "3.weight gets gradients, but is in no"),
        (with_scheduler("StepLR(optimizer, 1)")[:1], "overrides the script's scheduler"),
    ],
    ids=["scheduler", "tensor", "attribute", "module", "optimizer", "late module", "two schedules"],
)
def test_an_edit_that_would_be_lost_is_named_once(edits, expected, capsys):
    assert run_here(edited(*edits), **signals_options()) == 0
    [warning] = capsys.readouterr().err.splitlines()
    assert expected in warning


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("mine = [1, 2]", "cannot restore mine, a list"),
        (
            "mine = torch.optim.SGD(model.parameters()); mine.param_groups[0]['p'] = Path()",
            "holds a pathlib.",
        ),
    ],
)
def test_a_part_that_cannot_be_restored_is_refused(code, expected, capsys):
    script = edited(with_part(code, "mine=mine"))
    assert expected in refusal(capsys, script, **signals_options())


def test_a_users_own_group_rates_follow_the_schedule_through_a_resume():
    groups = "[{'params': encoder.parameters(), 'lr': 1e-4}, {'params': model[1:].parameters()}]"
    rates = "**{f'rate_{n}': group['lr'] for n, group in enumerate(optimizer.param_groups)}"
    script = edited(
        (OPTIMIZER, f"torch.optim.AdamW({groups}, lr=0.02)"),
        ("run.log(step, ", f"run.log(step, {rates}, "),
    )
    assert_resumes_exactly(script, signals_options() | {"learning_rate": 0.01}, stops=[2])
    for step, rate in logged("run", "learning_rate").items():
        assert logged("run", "rate_0")[step] == pytest.approx(rate / 100)
        assert logged("run", "rate_1")[step] == pytest.approx(rate * 2)


def test_a_measured_value_is_shown_and_does_not_grow_with_accumulation(capsys):
    measuring = "            run.measure(three=torch.tensor(3.0), my_loss=5)\n"
    script = edited((BACKWARD, f"{BACKWARD}{measuring}            run.add_up(rows=len(first))\n"))
    assert run_here(script, **signals_options(), gradient_accumulation_steps=2) == 0
    assert "three 3  my_loss 5  rows 12" in capsys.readouterr().out
    assert logged("run", "three")[4] == 3


def test_an_unused_head_trains_on_two_processes_as_on_one():
    line = "    pt.sync_batch_norm("
    script = edited((line, f"    encoder[0].spare = nn.Linear(2, 2)\n{line}"))
    options = signals_options() | {"gradient_accumulation_steps": 2, "weight_decay": 0.5}
    run_on_two_processes(script, options | {"per_device_train_batch_size": 3}, "model, target")
    assert run_here(script, **options | {"output_dir": "alone"}) == 0
    assert_close_logs("run", "alone")
    spare = "0.spare.weight"
    assert weights("run/model")[spare].tobytes() == weights("alone/model")[spare].tobytes()


def test_a_dataset_with_other_content_is_refused(capsys):
    assert run_here(MINIMAL_SIGNALS, **signals_options()) == 0
    script = edited(("torch.sin(", "torch.cos("))
    message = refusal(capsys, script, **signals_options() | {"max_steps": 6})
    assert "the training data is not what it was" in message
