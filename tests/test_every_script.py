"""The promises that all training scripts make, on each of them."""

import resource
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
from support.scripts import (
    COIL,
    IMAGE,
    ROOT,
    TEXT,
    TF,
    assert_close_logs,
    assert_same_run,
    edited_copy,
    flags,
    import_script,
    logged,
    refusal,
    results,
    run_here,
    run_process,
    signal_at,
    snapshot,
    toy_jobs,
    weights,
)

from byolkit.core.options import parse_options
from byolkit.hub.cards import literal


@pytest.fixture(params=["text", "image", "coil", "tf", "static", "finetune"])
def job(request, tiny_model, corpus, pictures, beir, labelled):
    script, options = toy_jobs(tiny_model("bert"), corpus, pictures, beir, labelled)[request.param]
    return script, options | {"max_steps": 6, "save_steps": 2}


@contextmanager
def files_limited_to(size):
    """The kernel then fails a write part-way, as on a full disk, whichever library makes it."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_profiling_a_full_disk_a_changed_option_and_a_cut_checkpoint_change_nothing(job, capsys):
    script, options = job
    assert run_here(script, **options | {"output_dir": "unbroken", "profile": True}) == 0
    trace, operation = ("*.xplane.pb", b"MatMul") if script == TF else ("trace.json", b"aten::")
    assert operation in next(Path("unbroken/profile-1").rglob(trace)).read_bytes()
    with signal_at(3):
        assert run_here(script, **options) == 143
    saved = snapshot("run/checkpoint-2") | snapshot("run/checkpoint-3")
    largest = max(Path("run/checkpoint-3").iterdir(), key=lambda path: path.stat().st_size)
    for size in (Path("run/checkpoint-3/model.safetensors").stat().st_size, largest.stat().st_size):
        with files_limited_to(size - 100):
            assert "cannot write run/" in refusal(capsys, script, **options)
    assert "--seed was 42" in refusal(capsys, script, **options, seed=1)
    assert saved.items() <= snapshot("run").items()

    largest.write_bytes(largest.read_bytes()[:-1])
    assert run_here(script, **options) == 0
    assert f"{largest} is missing, cut short or changed" in capsys.readouterr().err
    assert_same_run("run", "unbroken")
    finished = snapshot("run")
    assert run_here(script, **options) == 0
    assert snapshot("run") == finished


def test_a_step_that_is_not_finite_leaves_the_model_as_it_was(job):
    script, options = job
    if script == TF:
        line = "        summed, norm = reduce_step()\n"
        poison = "strategy.run(gradients.add, ([v / 0 for v in model.trainable_variables],))"
    else:
        line = "        grad_norm = pt.clip_gradients("
        poison = "next(p for p in optimizer.param_groups[0]['params']).grad.fill_(torch.nan)"
    edited = edited_copy(script, Path("mine"), (line, f"        if step == 2: {poison}\n{line}"))
    assert (
        run_here(edited, **options | {"max_steps": 3, "save_steps": 1, "save_total_limit": 0}) == 0
    )
    stored = [Path(f"run/checkpoint-{step}/model.safetensors").read_bytes() for step in (1, 2, 3)]
    assert stored[0] == stored[1] != stored[2]
    assert (results("run")["skipped_steps"], list(logged("run", "loss"))) == (1, [1, 3])


@pytest.mark.parametrize("job", ["text", "image"], indirect=True)
def test_compiling_traces_the_model_and_changes_no_number(job, monkeypatch):
    """Dynamo traces the model as always, but its graphs run as they are, and need no compiler."""
    script, options = job
    options |= {"max_steps": 1}
    if script == TEXT:
        options["quick_dropout"] = False  # a compiled model has torch's, which draws other masks
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert run_here(script, **options | {"output_dir": "eager"}) == 0
    assert run_here(script, **options, torch_compile=True) == 0
    assert graphs
    assert_close_logs("run", "eager")
    assert weights("run/model").keys() == weights("eager/model").keys()


def test_a_kill_in_a_write_ends_in_the_unbroken_run():
    output = run_process(
        [sys.executable, ROOT / "benchmarks/kill_campaign.py", "--kills", 1], timeout=600
    )
    rows = [line.split() for line in output.splitlines() if line.endswith("identical")]
    assert [int(in_a_write) > 0 for _, _, in_a_write, _ in rows] == [True] * 5


@pytest.mark.parametrize("config", sorted((ROOT / "configs").iterdir()), ids=lambda path: path.name)
def test_every_config_loads_and_wins_over_the_demo(config):
    import yaml

    script = {"text": TEXT, "image": IMAGE, "coil": COIL, "tf": TF}[config.name.partition("_")[0]]
    options = parse_options(import_script(script).Options, ["--config", str(config)])
    written = yaml.safe_load(config.read_text())
    assert options == parse_options(import_script(script).Options, flags(written))
    for name, value in written.items():
        assert getattr(options, name) == type(getattr(options, name))(value), name
    assert options.has_data == ("dataset_name" in written)


@pytest.mark.parametrize("text", ["[a](b)", "x`` <img src=y>`", "a\n\n# Heading", "`"])
def test_a_users_words_stay_text_in_a_model_card(text):
    from markdown_it import MarkdownIt

    [_, inline, _] = MarkdownIt().parse(literal(text))
    assert [(token.type, token.content) for token in inline.children] == [
        ("code_inline", " ".join(text.split()))
    ]
