"""The notebooks run from top to bottom in a real kernel, as after a disconnect."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from support import images, text
from support.encoders import save_vision_model
from support.routing import write_table
from support.scripts import IMAGE, ROOT, TEXT, flags, results, run_here, signal_at

RUN = "My Drive/run"
# Loading torch is most of a toy command's time, so the steps after pretraining share the kernel's.
IN_THE_KERNEL = f"""
sys.path.append({str(ROOT / "tests")!r})
from support.scripts import run_here

def run(command, as_a_process=run, **flags):
    words = shlex.split(command)
    for script in ("explore.py", "finetune_text.py", "classify.py"):
        if script in words and words[0] != "byolkit":
            assert run_here(*words[words.index(script) :], **flags) == 0
            return
    as_a_process(command, **flags)
"""


@pytest.fixture(autouse=True)
def _with_this_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "MPLCONFIGDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def execute(name, **settings):
    """What it printed, and the pages that it showed."""
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    [parameters] = [cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"]]
    parameters.source += "".join(f"\n{name} = {value!r}" for name, value in settings.items())
    [installing] = [cell for cell in notebook.cells if "def run(" in cell.source]
    installing.source += IN_THE_KERNEL
    NotebookClient(notebook, timeout=300).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    return printed, "".join(output.get("data", {}).get("text/html", "") for output in outputs)


def resume_in(name, script, options, **settings):
    options |= {"output_dir": RUN, "labels_file": settings.get("LABELS")}
    with signal_at(2):
        assert run_here(script, **options) == 143
    printed, page = execute(name, RUN=RUN, FLAGS=shlex.join(flags(options)), **settings)
    assert f"resuming from {RUN}/checkpoint-2" in printed
    assert ("Explore and label" in page, "<script" in page) == (True, False)  # in a frame
    assert Path("model.zip").exists()
    return printed


def test_the_text_notebook(tiny_model, corpus):
    Path("labels.csv").write_text(text.table_of(text.topical_rows(12)))
    settings = {"TEXTS": str(corpus), "LABELS": "labels.csv", "BASE_MODEL": str(tiny_model())}
    tuning = {"model_name_or_path": tiny_model(), "max_steps": 2, "report_to": "none"}
    settings |= {"FINETUNE": True, "FINETUNE_FLAGS": shlex.join(flags(tuning))}
    printed = resume_in("text.ipynb", TEXT, text.neighbor_options(tiny_model(), corpus), **settings)
    assert ("verdict" in results(RUN), "id,label,score" in printed) == (True, True)
    assert f"--model: taking {RUN}-tuned/" in printed


def test_a_refused_run_stops_the_notebook():
    with pytest.raises(CellExecutionError, match="This command failed"):
        execute("search.ipynb", DOCS="nowhere", INDEX="index")


def test_the_image_notebook_passes_a_damaged_image(pictures):
    shutil.copytree(pictures, "mine")
    Path("mine/ring/cut.jpg").write_bytes(b"\xff\xd8")
    options = images.toy_options(
        "mine", init_from=save_vision_model("start", "timm/test_resnet"), arch=None
    )
    rows = [(path, path.parent.name) for path in sorted(Path("mine").glob("*/*.png"))[::4]]
    Path(f"{RUN}-seen").mkdir(parents=True)
    write_table(f"{RUN}-seen/to_label.csv", "path,label", rows)  # as filled in before a disconnect
    settings = {"IMAGES": "mine", "BASE_MODEL": "start", "SIZE": 16}
    printed = resume_in("images.ipynb", IMAGE, options, **settings)
    assert ("mine/ring/cut.jpg" in printed, "id,label,score" in printed) == (True, True)


def test_the_search_notebook(tiny_model):
    Path("docs").mkdir()
    Path("docs/a.md").write_text("# w1\nw2 w3")
    printed, _ = execute(
        "search.ipynb", DOCS="docs", INDEX="index", MODEL=str(tiny_model("bert")), QUERY="w3"
    )
    assert "1. a.md > w1" in printed
    assert Path("index.zip").exists()
