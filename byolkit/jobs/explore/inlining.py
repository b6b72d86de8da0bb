"""Joins the sources in page/ and a report's data into one HTML file."""

import base64
import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from string import Template

SOURCES = Path(__file__).with_name("page")

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./(\w+\.js)";\n', re.MULTILINE)
_EXPORT = re.compile(r"^export ", re.MULTILINE)
_PROJECT = re.compile(rb'<html lang="en" data-project="([0-9a-f]{16})">')


def inlined_page(data: bytes, project: str) -> str:
    """The data goes in as base64, so nothing of a user's can be read as markup."""
    modules: dict[str, str] = {}
    _collect_modules("main.js", modules)
    script = "\n".join(modules.values())
    return Template(_source("index.html")).substitute(
        project=project,
        style=_source("style.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=base64.b64encode(data).decode(),
    )


def project_of(report_path: Path) -> str:
    """The name under which a browser keeps the labels of all reports in one folder.

    It is taken over from an earlier report, so that the folder may be moved between rounds.
    """
    for earlier in sorted(report_path.parent.glob("report*.html")):
        with suppress(OSError), earlier.open("rb") as file:
            if found := _PROJECT.search(file.read(200)):
                return found[1].decode()
    return hashlib.sha256(os.fsencode(report_path.parent.resolve())).hexdigest()[:16]


def _collect_modules(name: str, modules: dict[str, str]) -> None:
    """Add a module after those that it imports. In the page, all of them share one scope."""
    source = _source(name)
    for imported in _IMPORT.findall(source):
        if imported not in modules:
            _collect_modules(imported, modules)
    modules[name] = _EXPORT.sub("", _IMPORT.sub("", source))


def _source(name: str) -> str:
    return (SOURCES / name).read_text(encoding="utf-8")
