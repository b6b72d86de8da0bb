"""The recipes of docs/editing.md, and other ordinary edits of the text script."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
from support import text
from support.scripts import (
    MINIMAL_SIGNALS,
    ROOT,
    SCRIPTS,
    TEXT,
    assert_resumes_exactly,
    edited_copy,
    logged,
    read_log,
    refusal,
    run_here,
    signal_at,
    signals_options,
    toy_jobs,
    weights,
)

PAGE = (ROOT / "docs/editing.md").read_text()
_RECIPE = r"### ([^\n]+)\n\nIn `(\w+\.py)`.*?```diff\n(.*?)```"
RECIPES = {title: (name, diff) for title, name, diff in re.findall(_RECIPE, PAGE, re.S)}

# For each small recipe: what it must change by step 1, and what it must leave as it was.
EFFECTS = {
    "A loss over the whole batch": ({"loss", "grad_norm"}, {"mlm_loss", "byol_loss"}),
    "The forward": ({"byol_loss"}, {"mlm_loss", "eval_byol_loss", "eval_spread"}),
    "Image views": ({"loss", "eval_byol_loss"}, {"eval_knn_accuracy"}),
    "COIL's loss": ({"loss", "grad_norm"}, {"eval_ndcg@10"}),
    "A metric": ({"eval_confidence"}, {"loss", "eval_accuracy"}),
}


def replacements(diff):
    for hunk in diff.split("...\n"):
        lines = hunk.splitlines(keepends=True)
        yield tuple("".join(line[1:] for line in lines if line[0] != other) for other in "+-")


def with_recipe(title):
    name, diff = RECIPES[title]
    return edited_copy(next(SCRIPTS.rglob(name)), Path("mine"), *replacements(diff))


def edited(*edits):
    return edited_copy(TEXT, Path("mine"), *edits)


@pytest.fixture
def toy(tiny_model, corpus):
    return text.toy_options(tiny_model(), corpus)


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text()
    assert [title for title in RECIPES if f'"{title}"' not in source] == []
    assert len(RECIPES) == PAGE.count("```diff")


@pytest.mark.parametrize("title", EFFECTS)
def test_a_small_recipe_does_what_it_says(title, tiny_model, corpus, pictures, beir, labelled):
    script = SCRIPTS / RECIPES[title][0]
    changed, kept = EFFECTS[title]
    jobs = toy_jobs(tiny_model("bert"), corpus, pictures, beir, labelled).values()
    options = dict(jobs)[script] | {"max_steps": 1}
    assert run_here(script, **options | {"output_dir": "unedited"}) == 0
    assert run_here(with_recipe(title), **options) == 0
    before, after = (read_log(run)[0] | read_log(run)[1] for run in ("unedited", "run"))
    assert {key for key in changed | kept if after[key] != before.get(key)} == changed


def test_a_torch_scheduler_keeps_its_cosine_through_a_resume(toy, capsys):
    assert_resumes_exactly(with_recipe("A torch scheduler"), toy, stops=[2])
    cosine = {step: 1e-3 * (1 + math.cos(math.pi * step / 4)) / 2 for step in (1, 2, 3, 4)}
    assert logged("run", "learning_rate") == pytest.approx(cosine)
    assert "warning" not in capsys.readouterr().err


def test_a_users_dataset_resumes_and_is_fingerprinted(capsys):
    waves = np.random.default_rng(0).normal(size=(50, 256))
    np.savez("a.npz", waves=waves, labels=np.arange(50) % 2)
    script = with_recipe("Your own Dataset")
    assert script.name == MINIMAL_SIGNALS.name
    options = signals_options() | {"train_file": "a.npz"}
    assert_resumes_exactly(script, options, stops=[2])
    np.savez("a.npz", waves=-waves, labels=np.arange(50) % 2)
    assert "data is not what it was" in refusal(capsys, script, **options | {"max_steps": 6})


def test_a_method_without_a_target_has_its_own_name_and_loss(toy, capsys):
    options = toy | {"learning_rate": 1e-2, "mlm_weight": 0}
    assert_resumes_exactly(with_recipe("A loss without a target: VICReg"), options, stops=[2])
    assert "VICReg" in capsys.readouterr().out
    assert logged("run", "loss") == logged("run", "vicreg_loss")
    assert logged("run", "eval_vicreg_loss")[4] < logged("run", "eval_vicreg_loss")[0]


def test_lora_resumes_and_is_merged_into_an_ordinary_model(toy, tiny_model, capsys):
    assert_resumes_exactly(with_recipe("LoRA, merged on export"), toy, stops=[2])
    base, merged = weights(tiny_model()), weights("run/model")
    assert merged.keys() == base.keys()
    updates = {
        name: merged[name] - base[name] for name in base if (merged[name] != base[name]).any()
    }
    assert {name.split(".")[-2] for name in updates} == {"query", "value"}
    assert all(np.linalg.matrix_rank(update, tol=1e-6) <= 8 for update in updates.values())
    assert "warning" not in capsys.readouterr().err


_QUERY = "model.encoder.encoder.layer[0].attention.self"
_HOOK = f"{_QUERY}.query.register_forward_hook(lambda m, x, y: y + x[0] @ {{}}.T)"
UNMERGED_ADAPTERS = {
    "extra parameters": (
        f"{_QUERY}.query.extra = nn.Parameter(torch.zeros(16, 16)); " + _HOOK.format("m.extra")
    ),
    "a wrapper": f"{_QUERY}.query = nn.Sequential({_QUERY}.query, nn.Linear(16, 16))",
    "a module of Online": "model.extra = nn.Linear(16, 16); " + _HOOK.format("model.extra.weight"),
}


@pytest.mark.parametrize("name", UNMERGED_ADAPTERS)
def test_an_adapter_that_is_not_merged_resumes_and_its_export_is_refused(name, toy, capsys):
    line = "    method = choose_method("
    script = edited((line, f"    {UNMERGED_ADAPTERS[name]}\n{line}"))
    options = toy | {"learning_rate": 0.05, "byol_weight": 0, "num_neighbors": None}
    options |= {"head_hidden_size": None, "projection_size": None}
    refusal(capsys, script, **options | {"output_dir": "unbroken"})
    with signal_at(2):
        assert run_here(script, **options) == 143
    assert "model/" in refusal(capsys, script, **options)
    assert read_log("run") == read_log("unbroken")
    assert not Path("run/model").exists()


def test_draws_frozen_tokens_and_outputs_of_an_edit_are_honoured(tiny_model, corpus):
    targets = "        targets = method.targets(batches, run.step)\n"
    choosing = "    method = choose_method("
    outputs = '    outputs = {"view_1": first, "view_2": second}\n'
    script = edited(
        (targets, f"{targets}        targets = [t[torch.randperm(len(t))] for t in targets]\n"),
        (choosing, f"    model.encoder.get_input_embeddings().requires_grad_(False)\n{choosing}"),
        (outputs, f'{outputs}    outputs["seven"] = torch.full([len(first)], 7.0)\n'),
    )
    options = text.neighbor_options(tiny_model(), corpus, num_neighbors=3, freeze_tokens=False)
    assert_resumes_exactly(script, options, stops=[2])
    tokens = "roberta.embeddings.word_embeddings.weight"
    assert (weights("run/model")[tokens] == weights(tiny_model())[tokens]).all()
    assert logged("run", "eval_seven") == {0: 7, 4: 7}


def test_a_bare_dataset_with_random_draws_resumes_in_the_text_script(toy):
    line = "    loader = pt.StepLoader(data.train,"
    dataset = """    class Shuffled(torch.utils.data.Dataset):
        def __len__(self):
            return len(data.train)

        def __getitem__(self, index):
            return data.train.take([int(torch.randint(len(self), ()))])[0]

    loader = pt.StepLoader(Shuffled(),"""
    assert_resumes_exactly(edited((line, dataset)), toy, stops=[2])


def test_a_loaders_workers_get_no_weights(tiny_model, corpus):
    line = "        state.snapshot()\n"
    sending = "        Path('sent').write_bytes(__import__('pickle').dumps(make_batch))\n"
    options = text.neighbor_options(tiny_model(), corpus, num_neighbors=3, max_steps=1)
    assert run_here(edited((line, line + sending)), **options) == 0
    assert b"_rebuild_parameter" not in Path("sent").read_bytes()


def test_the_library_pages_plain_loop_learns_and_rotates():
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.S)[1], names)
    assert names["history"][-1]["eval_loss"] < names["history"][0]["eval_loss"] / 2
    assert sorted(path.name for path in Path("out").iterdir()) == ["checkpoint-4", "checkpoint-5"]
