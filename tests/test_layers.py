"""Imports point down only, and the top of the library needs no framework."""

import ast
import subprocess
import sys

import pytest
from support.scripts import ROOT, SCRIPTS

LIBRARY = ROOT / "byolkit"
TORCH = {"torch", "torchvision", "accelerate", "transformers"}
TENSORFLOW = {"tensorflow", "keras"}
JOBS = {"text", "vision", "retrieval"}
LAYERS = JOBS | {"pt", "tf", "serving"}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def forbidden_for(layer):
    if layer in JOBS:
        return TENSORFLOW | {f"byolkit.{other}" for other in LAYERS - {layer, "pt"}}
    if layer == "serving":
        return TENSORFLOW | {"byolkit.tf", "byolkit.retrieval"}
    if layer in ("losses.py", "ema.py", "evaluator.py"):
        others = {*LAYERS, "options", "readers", "runs"}
        return TENSORFLOW | {f"byolkit.{other}" for other in others}
    frameworks = {"pt": TENSORFLOW, "tf": TORCH}.get(layer, TORCH | TENSORFLOW)
    return frameworks | {f"byolkit.{other}" for other in LAYERS - {layer}}


def test_imports_point_down():
    files = [path for path in LIBRARY.rglob("*.py") if path != LIBRARY / "__init__.py"]
    files = [path for path in files if "_released" not in path.parts]
    assert len(files) > 20
    faults = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in files
        for name in imported_names(path)
        if any(
            f"{name}.".startswith(f"{banned}.")
            for banned in forbidden_for(path.relative_to(LIBRARY).parts[0])
        )
    ]
    assert not faults


def test_no_module_is_a_junk_drawer():
    assert not {"utils", "helpers", "common"} & {path.stem for path in LIBRARY.rglob("*")}


def modules_loaded_by(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    done = subprocess.run([sys.executable, "-c", report + code], capture_output=True, text=True)
    return done, set(done.stdout.splitlines()[-1].split())


def test_the_framework_free_names_load_no_framework():
    code = "from byolkit import SequentialDistributedSampler, rotate_checkpoints"
    done, modules = modules_loaded_by(code)
    assert done.returncode == 0
    assert not modules & (TORCH | TENSORFLOW)


def test_the_five_parts_stand_first_and_alone():
    done, modules = modules_loaded_by("from byolkit import *")
    assert done.returncode == 0
    assert len([name for name in modules if name.startswith("byolkit")]) <= 15
    parts = {"__init__", "checkpoints", "ema", "evaluator", "losses", "samplers"}
    assert {path.stem for path in LIBRARY.glob("*.py")} == parts


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--no_such_flag", 2)])
def test_help_and_mistakes_answer_before_any_framework_loads(script, flag, status):
    code = f"import runpy; sys.argv = ['s', {flag!r}]\n"
    code += f"runpy.run_path({str(script)!r}, run_name='__main__')"
    done, modules = modules_loaded_by(code)
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert not modules & (TORCH | TENSORFLOW)
