"""A folder of Markdown, text, HTML, PDF and Word files, as passages that follow their headings."""

import hashlib
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import yaml
from markdown_it import MarkdownIt
from markdownify import markdownify
from semantic_text_splitter import MarkdownSplitter

from byolkit.base.console import escaped, warn
from byolkit.base.errors import UserError, first_line
from byolkit.base.lines import read_lines
from byolkit.base.paths import find_files
from byolkit.data.tokenizing import TextTokenizer
from byolkit.retrieval.passages import Passage

MAX_FILE_BYTES = 100_000_000

_MARKDOWN = (".md", ".markdown", ".mdx")
_PLAIN = (".txt", ".text", ".rst", "")
_HTML = (".html", ".htm", ".xhtml")
_CONVERTERS = {".pdf": "PdfConverter", ".docx": "DocxConverter"}
_LONGEST_PASSAGE = 512  # tokens, for an encoder that would take far more
_FRONT_MATTER = re.compile(r"\A---\n(.{1,20000}?)\n---(?:\n|\Z)", re.DOTALL)


def find_documents(docs_dir: Path, index_dir: Path) -> Iterator[tuple[Path, str, int]]:
    """Each file, its name inside the folder, and a hash of both. The index may lie among them."""
    if not docs_dir.is_dir():
        raise UserError(f"--docs_dir: there is no folder {docs_dir}. Check the path.")
    top, own = f"{docs_dir.resolve()}/", f"{index_dir.resolve()}/"
    files = [file for file in find_files(top, "--docs_dir") if not str(file).startswith(own)]
    strays = []
    for file in files:
        name = escaped(str(file).removeprefix(top))
        if file.suffix.lower() not in (*_MARKDOWN, *_PLAIN, *_HTML, *_CONVERTERS):
            strays.append(name)
            continue
        try:
            if file.stat().st_size > MAX_FILE_BYTES:
                raise OSError(0, f"it is larger than {MAX_FILE_BYTES // 10**6} MB")
            content = hashlib.sha256(f"{name}\0".encode() + file.read_bytes()).digest()
        except OSError as error:
            warn(f"skipped {name}: {error.strerror}.")
            continue
        yield file, name, int.from_bytes(content[:8]) >> 1
    if strays:
        shown = ", ".join(strays[:20]) + " and more" * (len(strays) > 20)
        warn(
            f"skipped {len(strays):,} files that are no Markdown, text, HTML, PDF or Word: {shown}."
        )


class Splitter:
    """A passage opens with its headings, and with them fits the encoder."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer, self._room = tokenizer, min(tokenizer.room, _LONGEST_PASSAGE)
        self._markdown = MarkdownIt().disable("inline")

    def passages(self, file: Path, name: str, source: int) -> list[Passage]:
        """No passages, and a warning, for a file that cannot be read."""
        try:
            text, metadata = _read(file)
            is_plain = file.suffix.lower() in (*_PLAIN, ".pdf")  # where a # starts no heading
            sections = [([], text)] if is_plain else self._sections(text)
            pieces = [(h, piece) for h, body in sections for piece in self._pieces(h, body)]
        except Exception as error:  # each converter has its own
            warn(f"skipped {name}: {first_line(error).removeprefix(str(file)).lstrip(', ')}.")
            return []
        if not pieces:
            warn(f"skipped {name}: it holds no text.")
        spaceless = re.sub(r"[\s%]", lambda found: quote(found[0]), name)
        return [
            Passage(f"{spaceless}#{number}", piece, name, " > ".join(headings), metadata, source)
            for number, (headings, piece) in enumerate(pieces, 1)
        ]

    def _sections(self, text: str) -> Iterator[tuple[list[str], str]]:
        """Each stretch of text with the headings above it. One with none below it stands alone."""
        lines, trail, start = text.split("\n"), dict[int, str](), 0
        found = [
            (int(token.tag[1]), title.content, token.map)
            for token, title in itertools.pairwise(self._markdown.parse(text))
            if token.type == "heading_open" and token.level == 0 and token.map
        ]
        for level, title, (first, last) in [*found, (0, "", [len(lines), 0])]:
            body = "\n".join(lines[start:first]).strip()
            if body or level <= max(trail, default=-1):
                yield list(filter(None, trail.values())), body
            trail = {above: words for above, words in trail.items() if above < level}
            trail[level], start = " ".join(title.split()), last

    def _pieces(self, headings: list[str], body: str) -> list[str]:
        opening = " > ".join(headings)
        whole = f"{opening}\n{body}".strip()
        if len(whole) < 50 * self._room and self._count(whole) <= self._room:
            return [whole] if whole else []
        if not opening or self._count(opening) > self._room // 3:
            return self._split(whole, self._room)
        pieces = self._split(body, self._room - self._count(opening) - 2)
        return [f"{opening}\n{piece}" for piece in pieces]

    def _split(self, text: str, room: int) -> list[str]:
        return MarkdownSplitter.from_callback(self._count, max(room, 1)).chunks(text)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.words([text])[0])


def _read(file: Path) -> tuple[str, dict[str, Any]]:
    """As Markdown, and the fields of any front matter."""
    suffix = file.suffix.lower()
    if suffix in _CONVERTERS:
        try:
            import markitdown
        except ImportError:
            raise UserError("for PDF and Word, run: pip install 'markitdown[pdf,docx]'") from None
        with file.open("rb") as stream:
            converter = getattr(markitdown.converters, _CONVERTERS[suffix])()
            return converter.convert(stream, markitdown.StreamInfo(extension=suffix)).markdown, {}
    text = "\n".join(line for _, line in read_lines(file))
    if suffix in _HTML:
        unescaped: dict[str, Any] = {"escape_asterisks": False, "escape_underscores": False}
        return markdownify(text, heading_style="atx", strip=["a", "img"], **unescaped), {}
    if suffix in _MARKDOWN and (front := _FRONT_MATTER.match(text)):
        with suppress(yaml.YAMLError, AttributeError):
            fields = yaml.load(front[1], yaml.BaseLoader).items()  # which builds only texts
            return text[front.end() :], {key: value for key, value in fields if _is_flat(value)}
    return text, {}


def _is_flat(value: Any) -> bool:
    return all(isinstance(item, str) for item in value) and not isinstance(value, dict)
