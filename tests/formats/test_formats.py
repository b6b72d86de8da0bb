"""Whatever an earlier release stored still opens, and its scripts and configs still run."""

import json
import tarfile
from dataclasses import asdict
from pathlib import Path

import pytest
from support import workspace
from support.formats import USES
from support.scripts import (
    COIL,
    IMAGE,
    RELEASED,
    SCRIPTS,
    SEARCH,
    TEXT,
    TF,
    assert_same_run,
    import_script,
    read_log,
    run_here,
)

from byolkit.files.stamps import VERSIONS
from byolkit.options import parse_options

JOBS = {"text": TEXT, "image": IMAGE, "coil": COIL, "tf": TF}
RELEASE = "b447080"
either_scripts = pytest.mark.parametrize("scripts", [SCRIPTS, RELEASED], ids=lambda path: path.name)


def unpack(name):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("archive", "scripts"),
    [
        *((f"v{version}", SCRIPTS) for version in range(1, max(VERSIONS.values()) + 1)),
        (RELEASE, SCRIPTS),
        (RELEASE, RELEASED),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_stored_format_opens_and_goes_on(archive, scripts, use):
    unpack(archive)
    expected = json.loads(Path("expected.json").read_text())[use]
    assert len(expected) > 1
    assert USES[use](scripts) == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert not list(Path().glob("*/set-aside-*"))


@either_scripts
@pytest.mark.parametrize("job", JOBS)
def test_a_stored_config_repeats_its_run_with_every_metric(job, scripts):
    unpack(RELEASE)
    assert run_here(scripts / JOBS[job].name, config=f"{job}/config.yaml", output_dir="again") == 0
    for now, then in zip(read_log("again"), read_log(job), strict=True):
        assert {name: now[name] for name in then} == pytest.approx(then, rel=2e-3, abs=1e-5)


def test_the_released_indexer_builds_the_stored_index_again():
    unpack(RELEASE)
    Path("index").rename("stored")
    files = {"model": "coil/model", "corpus_file": "beir/corpus.jsonl", "index_dir": "index"}
    assert run_here(RELEASED / SEARCH.name, "index", **files) == 0
    assert run_here(RELEASED / SEARCH.name, "search", index_dir="index", query="w1 w5 w9") == 0
    expected = json.loads(Path("expected.json").read_text())["index"]
    assert USES["index"](RELEASED) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("config", sorted(RELEASED.glob("configs/*")), ids=lambda path: path.name)
def test_a_released_config_means_what_it_meant(config):
    script = JOBS[config.name.partition("_")[0]]
    argv = ["--config", str(config), "--output_dir", "run"]
    then, now = (
        asdict(parse_options(import_script(folder / script.name).Options, argv))
        for folder in (RELEASED, SCRIPTS)
    )
    if script == TEXT:  # these wait for the model, and the next test has one
        del then["metric_for_best_model"], then["pooling"]
    assert {name: now[name] for name in then} == then


@pytest.mark.parametrize("config", ["text_cpu.yaml", "text_dcl.yaml"])
def test_a_released_text_config_trains_as_it_did(config):
    workspace.save_toy_data()
    options = {"config": RELEASED / "configs" / config, "model_name_or_path": "start"}
    options |= {"train_file": "corpus.txt", "max_steps": 2, "report_to": "none"}
    assert run_here(RELEASED / TEXT.name, output_dir="then", **options) == 0
    assert run_here(TEXT, output_dir="now", **options) == 0
    assert_same_run("now", "then")
