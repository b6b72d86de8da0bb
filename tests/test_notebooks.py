"""Both notebooks run from top to bottom in a real kernel, as after a disconnect."""

import os
import shlex
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from support import images, text
from support.scripts import IMAGE, ROOT, TEXT, flags, results, run_here, signal_at


@pytest.fixture(autouse=True)
def _with_this_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "MPLCONFIGDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))


def resume_in(name, script, options, own_flags, **settings):
    """Stop a run half-way, execute the notebook on it, and return what it printed and drew."""
    options |= {"output_dir": "My Drive/run"}
    with signal_at(2):
        assert run_here(script, **options) == 143
    rest = {
        name: value for name, value in options.items() if name not in ("output_dir", *own_flags)
    }
    settings |= {"RUN": options["output_dir"], "FLAGS": shlex.join(flags(rest))}
    notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
    [parameters] = [cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"]]
    parameters.source += "".join(f"\n{name} = {value!r}" for name, value in settings.items())
    NotebookClient(notebook, timeout=300).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "resuming from My Drive/run/checkpoint-2" in printed
    assert "step 4/4" in printed
    assert results("My Drive/run")["step"] == 4
    return printed, sum("image/png" in output.get("data", ()) for output in outputs)


def test_the_text_notebook(tiny_model, corpus):
    options = text.toy_options(tiny_model(), corpus)
    printed, figures = resume_in("text.ipynb", TEXT, options, ["train_file"], TEXTS=str(corpus))
    assert corpus.read_text().splitlines()[0][:100] in printed
    assert figures == 1


def test_the_image_notebook(pictures):
    options = images.toy_options(pictures, arch="resnet18")
    printed, figures = resume_in(
        "images.ipynb", IMAGE, options, ["train_dir", "image_size"], PICTURES=str(pictures), SIZE=16
    )
    assert "48 pictures, 512 features each" in printed
    assert figures == 2
