"""Which documents a folder holds. No link is followed out of it, or to something hidden."""

import hashlib
import os
from pathlib import Path

from byolkit.core.console import escaped, listing, warn
from byolkit.core.data.cache import digest
from byolkit.core.errors import UserError

MAX_FILE_BYTES = 100_000_000

KINDS = {".pdf": "pdf", ".docx": "word", ".rst": "rest", ".rest": "rest"}
KINDS |= dict.fromkeys((".md", ".markdown", ".mdx"), "markdown")
KINDS |= dict.fromkeys((".html", ".htm", ".xhtml"), "html")
KINDS |= dict.fromkeys((".txt", ".text", ""), "plain")
# Raise a reader's number whenever it gives other passages: an index then reads those files again.
_VERSIONS = {"pdf": 2, "word": 2, "rest": 2, "markdown": 2, "html": 2, "plain": 1}
_HIDDEN = (".", "__MACOSX", "~$")


class Documents:
    """`sources` has a hash of each file's name, bytes and reader. The index may lie among them."""

    def __init__(self, docs_dir: str, index_dir: Path) -> None:
        self.top, self._index = Path(docs_dir).expanduser().resolve(), index_dir.resolve()
        if not self.top.is_dir():
            raise UserError(f"--docs_dir: there is no folder {docs_dir}. Check the path.")
        self.sources: dict[Path, int] = {}
        self.unreachable: list[str] = []  # files, and folders with a last /, whose passages stay
        self._notes, self._strays = list[str](), list[str]()
        self._visit(self.top, ())
        self.fingerprint = digest(list(self.sources.values()), self.unreachable)

    def name_of(self, path: Path) -> str:
        return escaped(str(path.relative_to(self.top)))

    def warn(self) -> None:
        for note in self._notes:
            warn(f"skipped {note}.")
        if self._strays:
            kinds = "Markdown, reST, text, HTML, PDF or Word"
            warn(f"skipped what is no {kinds}: {listing(self._strays, 20)}.")

    def _visit(self, path: Path, above: tuple[Path, ...]) -> None:
        name, real = self.name_of(path), Path(os.path.realpath(path))
        try:
            if not path.exists():
                self._notes.append(f"{name}: a dead link. What was indexed below it stays")
                self.unreachable.append(f"{name}/")
            elif not real.is_relative_to(self.top):
                self._notes.append(f"{name}: the link leads out of the folder")
            elif any(part.startswith(_HIDDEN) for part in real.relative_to(self.top).parts):
                self._notes.append(f"{name}: the link leads to something hidden")
            elif real in above or real.is_relative_to(self._index):
                pass
            elif path.is_dir():
                for inner in sorted(path.iterdir()):
                    if not inner.name.startswith(_HIDDEN):
                        self._visit(inner, (*above, real))
            elif not path.is_file() or path.suffix.lower() not in KINDS:
                self._strays.append(name)
            elif path.stat().st_size > MAX_FILE_BYTES:
                self._notes.append(f"{name}: it is larger than {MAX_FILE_BYTES // 10**6} MB")
            else:
                opening = f"{name}\0{_VERSIONS[KINDS[path.suffix.lower()]]}\0".encode()
                content = hashlib.sha256(opening + path.read_bytes()).digest()
                self.sources[path] = int.from_bytes(content[:8]) >> 1
        except OSError as error:
            self._notes.append(f"{name}: {error.strerror}. What was indexed of it stays")
            self.unreachable += [name, f"{name}/"]
