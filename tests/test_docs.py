"""The docs' examples run, and the docs name only flags and files that exist."""

import re
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest
from support.encoders import save_vision_model
from support.models import sentences
from support.routing import fill_in
from support.scripts import (
    IMAGE,
    ROOT,
    SCRIPTS,
    TEXT,
    import_script,
    run_here,
    toy_jobs,
)
from support.text import table_of, topical_rows

from byolkit.core.atomic import write_whole
from byolkit.core.options.fields import specs_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OTHER_PROGRAMS_FLAGS = """
    config help config_file cpu machine_rank main_process_ip main_process_port mixed_precision
    multi_gpu num_machines num_processes quiet logdir nodes ntasks_per_node gpus_per_node no_deps
    a_b a flag steps cpus_per_task time signal requeue open_mode
"""


def commands_of(page):
    for block in re.findall(r"```bash\n(.*?)```", (ROOT / page).read_text(), re.S):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.match(r"(?:accelerate launch|python) (scripts/.*)", line):
                yield shlex.split(found[1], comments=True)


@pytest.mark.parametrize(
    ("page", "written"),
    [
        ("README.md", "onnx/model.onnx"),
        ("docs/text.md", "runs/a/model"),
        ("docs/finetuning.md", "predictions.csv"),
        ("docs/images.md", "vectors.npy"),
        ("docs/tensorflow.md", "runs/e/predictions.jsonl"),
        ("docs/search.md", "index/shard-00000"),
        ("docs/walkthrough.md", "sorter/model.onnx"),
    ],
)
def test_a_pages_commands_run_at_toy_size(
    page, written, tiny_model, corpus, pictures, beir, labelled
):
    for name in ("corpus.txt", "sentences.txt"):
        shutil.copy(corpus, name)
    for name in ("train.csv", "test.csv", "new.csv", "more.csv", "corpus.csv"):
        shutil.copy(labelled / "texts.csv", name)
    Path("labelled.tsv").write_text(table_of(topical_rows(20)).replace(",", "\t"))
    shutil.copytree(pictures, "photos")
    shutil.copytree(ROOT / "configs", "configs")
    rows = [f"{answer[:12]},{answer}\n" for answer in sentences(40, 5, 8, 25)]
    Path("faq.csv").write_text("question,answer\n" + "".join(rows))
    toys = dict(toy_jobs(tiny_model("bert"), corpus, pictures, beir, labelled).values())
    files = sorted(Path("photos").rglob("*.png"))
    Path("labelled.csv").write_text(
        "path,label\n" + "".join(f"{f},{f.parent.name}\n" for f in files)
    )
    write_whole(Path("docs/a.md"), "# w1\nw2")
    toys[TEXT] |= {"teacher": "none"}
    toys[SCRIPTS / "finetune_text.py"] = {"model_name_or_path": tiny_model("bert"), "max_steps": 2}
    toys[IMAGE] |= {
        "init_from": "none",
        "teacher": save_vision_model("teacher", "dinov2"),
        "teacher_image_size": 16,
        "head_hidden_size": None,
        "projection_size": None,
    }
    for script, *words in commands_of(page):
        toy = toys.get(ROOT / script, {}) if "--do_train" not in words else {}
        toy = {"model": tiny_model("bert")} if "--docs_dir" in words else toy
        sizes = {
            name: value
            for name, value in toy.items()
            if f"--{name}" not in words and not name.endswith(("_file", "_dir"))
        }
        assert run_here(ROOT / script, *words, **sizes) == 0, words
        if script.endswith("explore.py"):
            fill_in(f"{words[words.index('--output_dir') + 1]}/to_label.csv")
    assert Path(written).exists()
    if Path("index").exists():
        names = {}
        exec(
            re.search(r"```python\n(.*?)```", (ROOT / "docs/search.md").read_text(), re.S)[1], names
        )
        assert names["hit"].id == "reset"


def flags_of(script):
    module = import_script(script)
    commands = getattr(module, "COMMANDS", None) or {"": module.Options}
    return {name for options in commands.values() for name in specs_of(options)}


def real_flags():
    return {name for script in SCRIPTS.rglob("*.py") for name in flags_of(script)}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_each_command_has_only_flags_of_its_own_script(page):
    for script, *words in commands_of(page):
        named = {word[2:] for word in words if word.startswith("--")}
        assert named - flags_of(ROOT / script) <= {"config", "help"}, script


def test_the_readmes_figures_are_those_of_the_results_page():
    def figures(text):
        return set(re.findall(r"\b0\.\d{3}\b", text))

    headlines = (ROOT / "README.md").read_text().split("## Figures")[1].split("\n## ")[0]
    assert len(figures(headlines)) > 5
    assert figures(headlines) <= figures((ROOT / "docs/results.md").read_text())


def benchmarks_flags():
    source = "".join(path.read_text() for path in (ROOT / "benchmarks").rglob("*.py"))
    return set(re.findall(r"^    (\w+): .* = option\(", source, re.M))


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_page_names_only_flags_and_files_that_exist(page):
    text = page.read_text()
    known = real_flags() | benchmarks_flags() | set(OTHER_PROGRAMS_FLAGS.split())
    named = {flag.replace("-", "_") for flag in re.findall(r"(?<![\w-])--([a-z][\w-]*)", text)}
    assert named - known == set()
    paths = [
        ROOT / name
        for name in re.findall(
            r"\b(?:scripts|configs|benchmarks|tests|notebooks)/[\w/]+\.\w+", text
        )
    ]
    paths += [page.parent / link for link in re.findall(r"\w\]\((?!http)([^)#]+)", text)]
    assert [path for path in paths if not path.exists()] == []
    for link, anchor in re.findall(r"\]\(([\w/.]*)#([\w-]+)\)", text):
        titles = re.findall(r"^#+ (.*)", (page.parent / link if link else page).read_text(), re.M)
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles], link


def test_the_readmes_loop_is_the_examples():
    loop = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert textwrap.indent(loop, "    ") in (SCRIPTS / "examples/minimal_text.py").read_text()
