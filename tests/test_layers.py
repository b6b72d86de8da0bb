"""Imports point down only, and the top of the library needs no framework."""

import ast
import graphlib
import subprocess
import sys
from functools import cache

import pytest
from support.scripts import ROOT, SCRIPTS

LIBRARY = ROOT / "byolkit"
TORCH = {"torch", "torchvision", "accelerate", "transformers", "timm"}
TENSORFLOW = {"tensorflow", "keras"}
PARTS = {"checkpoints", "ema", "evaluator", "losses", "samplers"}

# A package imports only from the lines above its own.
JOBS = {f"jobs.{path.name}" for path in (LIBRARY / "jobs").glob("[a-z]*")}
RINGS = [
    {"core"},
    {"byolkit"},  # the core API
    {"core.options"},
    {"core.data"},
    {"core.runs"},
    {"core.pt"},
    {"formats"},
    {"tokens", "hub"},
    {"metrics", "neighbors"},
    {"readers"},
    {"encoders"},
    {"text", "vision", "retrieval"},
    {"embedding"},
    {"cli", "jobs", *JOBS},
]
RING_OF = {package: number for number, ring in enumerate(RINGS) for package in ring}
FRAMEWORK_FREE = {"formats", "core.options", "core.data", "core.runs", "tokens", "hub", "readers"}

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in LIBRARY.rglob("*.py")
}
SCRIPT_FILES = {f"scripts/{path.relative_to(SCRIPTS)}": path for path in SCRIPTS.rglob("*.py")}


def package_of(module):
    names = module.split(".")[1:]
    if not names or names[0] in PARTS:
        return "byolkit"
    nested = ".".join(names[:2])
    return nested if nested in RING_OF else names[0]


@cache
def imports_of(module):
    """Also those inside functions, those for type checkers, and those that a string names."""
    found = set()
    for node in ast.walk(ast.parse((MODULES | SCRIPT_FILES)[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {member if member in MODULES else node.module for member in members}
        elif isinstance(node, ast.Constant) and node.value in MODULES.keys() - {"byolkit"}:
            found.add(node.value)
    return found


def top_imports_of(script):
    body = ast.parse(SCRIPT_FILES[script].read_text()).body
    return {node.module for node in body if isinstance(node, ast.ImportFrom)}


def modules_reached(start):
    """The library's modules that importing `start` may run, with their packages' __init__ files.

    The top __init__ is left out, since it loads the core API only on demand.
    """
    reached = set()
    pending = [start]
    while pending:
        for module in imports_of(pending.pop()) & MODULES.keys():
            while module not in reached and module != "byolkit":
                reached.add(module)
                pending.append(module)
                module = module.rpartition(".")[0]
    return reached


def frameworks_reached(module):
    imported = {name for found in {module, *modules_reached(module)} for name in imports_of(found)}
    return {name.partition(".")[0] for name in imported} & (TORCH | TENSORFLOW)


def test_imports_point_down():
    assert {package_of(module) for module in MODULES} == RING_OF.keys()
    faults = [
        f"{module} imports {other}"
        for module in MODULES
        for other in imports_of(module) & MODULES.keys()
        if package_of(other) != package_of(module)
        and RING_OF[package_of(other)] >= RING_OF[package_of(module)]
    ]
    assert not faults


def test_removing_a_job_and_its_script_leaves_every_other_script_whole():
    """Each script reaches one job at most, by any import, however late it is made."""
    scripts_of = {job: [] for job in JOBS}
    for script in SCRIPT_FILES:
        jobs = {package_of(module) for module in modules_reached(script)} & JOBS
        if script == "scripts/export.py":  # it hands only that job's own models over to that job
            assert not any(name.startswith("byolkit.jobs.tf") for name in top_imports_of(script))
            jobs.discard("jobs.tf")
        for job in jobs:
            scripts_of[job].append(script)
        assert len(jobs) <= 1, f"{script} needs {jobs}"
    assert {job: scripts for job, scripts in scripts_of.items() if len(scripts) != 1} == {}


def test_the_examples_need_nothing_but_the_core():
    for script in SCRIPT_FILES:
        if script.startswith("scripts/examples/"):
            packages = {package_of(module).partition(".")[0] for module in modules_reached(script)}
            assert packages == {"byolkit", "core"}


def test_no_module_imports_itself_by_a_detour():
    graph = {module: imports_of(module) & MODULES.keys() for module in MODULES}
    assert "byolkit.core.runs.folder" in graph["byolkit.core.runs.run"]
    graphlib.TopologicalSorter(graph).prepare()  # its CycleError names the modules


@pytest.mark.parametrize("package", sorted(RING_OF))
def test_a_package_reaches_only_its_own_framework(package):
    allowed = set() if package in FRAMEWORK_FREE else TENSORFLOW if package == "jobs.tf" else TORCH
    own = [module for module in MODULES if package_of(module) == package]
    assert not {m: wrong for m in own if (wrong := frameworks_reached(m) - allowed)}


def modules_loaded_by(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    done = subprocess.run([sys.executable, "-c", report + code], capture_output=True, text=True)
    return done, set(done.stdout.splitlines()[-1].split())


def test_the_framework_free_names_load_no_framework():
    code = "from byolkit import SequentialDistributedSampler, rotate_checkpoints"
    done, modules = modules_loaded_by(code)
    assert done.returncode == 0
    assert not modules & (TORCH | TENSORFLOW)


def test_the_core_api_stands_first_and_alone():
    done, modules = modules_loaded_by("from byolkit import *")
    assert done.returncode == 0
    assert len([name for name in modules if name.startswith("byolkit")]) <= 15
    assert {path.stem for path in LIBRARY.glob("*.py")} == {"__init__", *PARTS}


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*.py")), ids=lambda path: path.stem)
@pytest.mark.parametrize(("flag", "status"), [("--help", 0), ("--no_such_flag", 2)])
def test_help_and_mistakes_answer_before_any_framework_loads(script, flag, status):
    code = f"import runpy; sys.argv = ['s', {flag!r}]\n"
    code += f"runpy.run_path({str(script)!r}, run_name='__main__')"
    done, modules = modules_loaded_by(code)
    assert done.returncode == status
    assert "Traceback" not in done.stderr
    assert not modules & (TORCH | TENSORFLOW)
