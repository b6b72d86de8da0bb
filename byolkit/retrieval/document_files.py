"""Which documents a folder holds. No link is followed out of it, or to something hidden."""

import hashlib
import os
from pathlib import Path

from byolkit.core.console import escaped, listing, warn
from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError
from byolkit.core.outputs import is_unedited
from byolkit.formats.outputs import SEARCH_RESULTS

MAX_FILE_BYTES = 100_000_000

FORMATS = {
    ".md": "markdown",
    ".markdown": "markdown",
    ".mdx": "markdown",
    ".rst": "rest",
    ".rest": "rest",
    ".html": "html",
    ".htm": "html",
    ".xhtml": "html",
    ".docx": "word",
    ".pdf": "pdf",
    ".txt": "plain",
    ".text": "plain",
    "": "plain",
}
# Raise a reader's number whenever it gives other passages: an index then reads those files again.
_READER_VERSIONS = {"markdown": 3, "rest": 3, "html": 3, "word": 3, "pdf": 3, "plain": 2}
_HIDDEN_PREFIXES = (".", "__MACOSX", "~$")


class Documents:
    """The documents below `docs_dir`, among which the index itself may lie."""

    def __init__(self, docs_dir: str, index_dir: Path) -> None:
        self._top = Path(docs_dir).expanduser().resolve()
        self._index = index_dir.resolve()
        if not self._top.is_dir():
            raise UserError(f"--docs_dir: there is no folder {docs_dir}. Check the path.")
        self.sources: dict[Path, int] = {}  # a hash of each file's name, bytes and reader
        self.unreachable: list[str] = []  # files, and folders with a last /, whose passages stay
        self._skipped: list[str] = []  # each with its reason
        self._other_files: list[str] = []
        self._visit(self._top, ())
        self.fingerprint = digest(list(self.sources.values()), self.unreachable)

    def name_of(self, path: Path) -> str:
        return escaped(str(path.relative_to(self._top)))

    def warn(self) -> None:
        """Name what is not indexed."""
        for reason in self._skipped:
            warn(f"skipped {reason}.")
        if self._other_files:
            warn(
                "skipped the files that are not Markdown, reST, text, HTML, PDF or Word: "
                f"{listing(self._other_files, 20)}."
            )

    def _visit(self, path: Path, parents: tuple[Path, ...]) -> None:
        name = self.name_of(path)
        real = Path(os.path.realpath(path))
        try:
            if not path.exists():
                self._note_unreachable(name, "the link leads nowhere")
            elif not real.is_relative_to(self._top):
                self._skipped.append(f"{name}: the link leads out of the folder")
            elif any(p.startswith(_HIDDEN_PREFIXES) for p in real.relative_to(self._top).parts):
                self._skipped.append(f"{name}: the link leads to something hidden")
            elif real in parents or real.is_relative_to(self._index):
                return
            elif path.is_dir():
                for child in sorted(path.iterdir()):
                    if not child.name.startswith(_HIDDEN_PREFIXES):
                        self._visit(child, (*parents, real))
            elif not path.is_file() or path.suffix.lower() not in FORMATS:
                self._other_files.append(name)
            elif is_unedited(path, SEARCH_RESULTS):
                self._skipped.append(f"{name}: it holds the results of a search")
            elif path.stat().st_size > MAX_FILE_BYTES:
                self._note_unreachable(name, f"it is larger than {MAX_FILE_BYTES // 10**6} MB")
            else:
                self.sources[path] = _source_hash(path, name)
        except OSError as error:
            self._note_unreachable(name, str(error.strerror))

    def _note_unreachable(self, name: str, reason: str) -> None:
        self._skipped.append(f"{name}: {reason}")
        self.unreachable += [name, f"{name}/"]


def _source_hash(file: Path, name: str) -> int:
    version = _READER_VERSIONS[FORMATS[file.suffix.lower()]]
    content = hashlib.sha256(f"{name}\0{version}\0".encode() + file.read_bytes()).digest()
    return int.from_bytes(content[:8]) >> 1
