"""Copied scripts must survive an upgrade, so no name or flag that they use may vanish.

public_surface.txt only grows. When a script starts to use something new, add its line.
"""

import ast
import importlib
import inspect
from pathlib import Path

from support.scripts import SCRIPTS, import_script

import byolkit
from byolkit.options.fields import specs_of
from byolkit.retrieval import Index
from byolkit.runs import Run

LISTED = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())


def names_used_by(script):
    tree, module = ast.parse(script.read_text()), import_script(script)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("byolkit"):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            owner = getattr(module, node.value.id, None)
            if inspect.ismodule(owner) and owner.__name__.startswith("byolkit"):
                yield f"{owner.__name__}.{node.attr}"


def flags_of(script):
    module = import_script(script)
    for command, options in (getattr(module, "COMMANDS", None) or {"": module.Options}).items():
        yield from (
            " ".join(filter(None, [script.name, command, f"--{name}"]))
            for name in specs_of(options)
        )


def current_surface():
    scripts = list(SCRIPTS.glob("*.py"))
    surface = {
        line for script in scripts for find in (names_used_by, flags_of) for line in find(script)
    }
    surface |= {f"byolkit.{name}" for name in byolkit.__all__}
    for owner, home in ((Run, "byolkit.runs.Run"), (Index, "byolkit.retrieval.Index")):
        surface |= {f"{home}.{name}" for name in vars(owner) if not name.startswith("_")}
    return surface


def resolves(dotted):
    found = importlib.import_module("byolkit")
    for part in dotted.split(".")[1:]:
        if not hasattr(found, part) and inspect.ismodule(found):
            importlib.import_module(f"{found.__name__}.{part}")
        found = getattr(found, part)
    return found is not None


def test_everything_public_is_listed():
    assert sorted(current_surface() - LISTED) == []


def test_everything_listed_still_exists():
    assert all(resolves(line) for line in LISTED if line.startswith("byolkit."))
    assert sorted({line for line in LISTED if " --" in line} - current_surface()) == []
