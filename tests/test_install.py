"""A wheel and a git URL each work outside the checkout."""

import os
import shutil
import sys
from pathlib import Path

from support.scripts import ROOT, SCRIPTS, TEXT, flags, results, run_process, snapshot
from support.text import toy_options

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir"]


def wheel():
    run_process([*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", ROOT])
    return next(Path("dist").glob("byolkit-*.whl"))


def git_url():
    """Of a new repository, so that it holds the files as they are now."""
    for name in ("byolkit", "scripts", "configs"):
        shutil.copytree(ROOT / name, Path("repository", name))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, "repository")
    git = ["git", "-C", "repository", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "All"]):
        run_process([*git, *words])
    return f"git+{Path('repository').resolve().as_uri()}"


def contents(folder):
    files = snapshot(folder).items()
    return {path.relative_to(folder): data for path, (_, data) in files if path.suffix != ".pyc"}


def test_both_installs_copy_every_script_which_runs_and_is_never_overwritten(tiny_model, corpus):
    for source, target in ((wheel, "site"), (git_url, "from-git")):
        run_process([*PIP, "install", *OFFLINE, "--no-compile", "--target", target, source()])
    assert contents("from-git/byolkit") == contents("site/byolkit") != {}
    installed = {"env": {"PYTHONPATH": os.path.abspath("site")}}
    where = run_process(
        [sys.executable, "-c", "import byolkit; print(byolkit.__file__)"], **installed
    )
    assert where.startswith(os.path.abspath("site"))

    copy = [sys.executable, "site/bin/byolkit", "copy"]
    for script in SCRIPTS.rglob("*.py"):
        run_process([*copy, script.stem], **installed)
        assert Path(script.name).read_text() == script.read_text()
    assert contents("configs") == contents(ROOT / "configs")
    options = toy_options(tiny_model(), corpus, config="configs/text_cpu.yaml")
    run_process([sys.executable, TEXT.name, *flags(options)], **installed)
    assert results("run")["step"] == 4

    Path(TEXT.name).write_text("mine")
    assert f"kept {TEXT.name}" in run_process([*copy, TEXT.stem], **installed)
    assert Path(TEXT.name).read_text() == "mine"
