"""From a document to passages, and from a long passage to pieces, all of which fit the encoder."""

import bisect
import itertools
import math
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from semantic_text_splitter import TextSplitter

from byolkit.core.console import listing, warn
from byolkit.core.errors import first_line
from byolkit.core.lines import read_lines
from byolkit.retrieval.document_files import FORMATS
from byolkit.retrieval.documents import Line
from byolkit.retrieval.passages import Fields, Passage
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_MAX_PASSAGE_TOKENS = 512  # for an encoder that would take far more
_MAX_TOKEN_CHARACTERS = 50  # a text with more for each token of room is not worth counting
_SEPARATOR_TOKENS = 2  # for the line breaks after a heading and a table's head
# A reader sees a ligature's letters, and no soft hyphen or joiner.
_AS_SEEN = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_AS_SEEN |= dict.fromkeys((0, 0xAD, 0x2060, 0xFEFF, 0xFFFE), "")


class UnreadableDocument(Exception):
    """The file is damaged, encrypted, or not of the format that its name says."""


class _Section(NamedTuple):
    headings: list[str]  # all those above it, from the top
    heading: Line  # the nearest
    body: list[Line]


class _Part(NamedTuple):
    """A section, or as much of it as fits the encoder."""

    text: str
    first: int  # as in Line
    last: int


class Splitter:
    """Splits at paragraphs, then lines, sentences and words, so that nothing is cut off."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._room = min(tokenizer.room, _MAX_PASSAGE_TOKENS)

    def pieces(self, passages: Sequence[Passage]) -> list[list[str]]:
        """For each, its text; or if that is too long, even parts that each open with its title."""
        batches = bounded_batches((passage.text for passage in passages), len)
        sizes = (len(ids) for texts in batches for ids in self._tokenizer.words(texts))
        return [
            [passage.text] if size <= self._room else self._even_parts(passage)
            for passage, size in zip(passages, sizes, strict=True)
        ]

    def passages(self, file: Path, name: str, source: int) -> list[Passage]:
        """A document's sections, each opening with its headings. `name` is its relative path."""
        try:
            lines, metadata = _read(file, name)
        except Exception as error:  # each parser has its own
            reason = first_line(error).removeprefix(str(file)).lstrip(", ")
            raise UnreadableDocument(reason) from error
        passages = []
        repeats = Counter[str]()
        for section in _sections(lines, str(metadata.get("title", ""))):
            for text, first, last in self._parts(section):
                passage = Passage("", text, name, " > ".join(section.headings), metadata, source)
                if file.suffix.lower() == ".pdf":
                    passage = passage._replace(page=first)
                else:
                    passage = passage._replace(line_start=first or None, line_end=last or None)
                passage_id = passage.content_id()
                repeats[passage_id] += 1
                if repeats[passage_id] > 1:
                    passage_id += f"-{repeats[passage_id]}"
                passages.append(passage._replace(id=passage_id))
        if not passages:
            warn(f"skipped {name}: it holds no text.")
        return passages

    def _even_parts(self, passage: Passage) -> list[str]:
        title = str(passage.metadata.get("title", ""))
        if not (passage.text.startswith(title) and self._is_short(title)):
            title = ""
        body = passage.text.removeprefix(title)
        room = self._room - self._count(title) - _SEPARATOR_TOKENS
        size = self._count(body)
        count = math.ceil(size / max(room, 1))
        slack = room // 6  # so that a part can end with a sentence
        parts = self._split(body, min(room, size // count + slack))
        return [f"{title}\n{part.strip()}".strip() for _, part in parts]

    def _parts(self, section: _Section) -> Iterator[_Part]:
        headings, heading, body = section
        text = _joined(" > ".join(headings), "\n".join(line.text for line in body))
        if len(text) >= _MAX_TOKEN_CHARACTERS * self._room or self._count(text) > self._room:
            yield from self._split_section(section)
        elif text:
            numbers = [n for line in (heading, *body) for n in (line.first, line.last) if n]
            yield _Part(text, min(numbers, default=0), max(numbers, default=0))

    def _split_section(self, section: _Section) -> Iterator[_Part]:
        """Each part opens with the nearest headings, and with the context of its first line."""
        headings, heading, body = section
        trails = (" > ".join(headings[skipped:]) for skipped in range(len(headings) + 1))
        opening = next(filter(self._is_short, trails))
        if headings and not opening:  # so long a heading is a paragraph
            body = [heading._replace(text=headings[-1]), *body]
        contexts = set(filter(self._is_short, {line.context for line in body}))
        taken = self._count(opening) + max(map(self._count, contexts), default=0)
        room = self._room - taken - _SEPARATOR_TOKENS if taken else self._room
        line_offsets = list(itertools.accumulate((len(line.text) + 1 for line in body), initial=0))

        def line_at(offset: int) -> Line:
            return body[bisect.bisect(line_offsets, offset) - 1]

        for offset, part in self._split("\n".join(line.text for line in body), room):
            top = line_at(offset + len(part) - len(part.lstrip()))
            bottom = line_at(offset + len(part.rstrip()) - 1)
            context = top.context if top.context in contexts else ""
            first = heading.first if offset == 0 and heading.first else top.first
            yield _Part(_joined(opening, context, part.lstrip("\n").rstrip()), first, bottom.last)

    def _split(self, text: str, room: int) -> list[tuple[int, str]]:
        """Parts of at most `room` tokens, each with its offset in the text."""
        splitter = TextSplitter.from_callback(self._count, max(room, 1), trim=False)
        return [(offset, part) for offset, part in splitter.chunk_indices(text) if part.strip()]

    def _is_short(self, text: str) -> bool:
        """Whether it may be repeated in every part, and still leave most of the room."""
        return self._count(text) <= self._room // 3

    def _count(self, text: str) -> int:
        return len(self._tokenizer.words([text])[0])


def _joined(*rows: str) -> str:
    return "\n".join(filter(None, rows))


def _sections(lines: list[Line], title: str) -> Iterator[_Section]:
    """The text between headings. A heading with neither text nor subheadings is a section too."""
    trail = {0: title}  # by level
    heading = Line("")
    body: list[Line] = []
    end = Line("", level=-1)
    for line in [*lines, end]:
        line = line._replace(text=unicodedata.normalize("NFC", line.text.translate(_AS_SEEN)))
        if not line.level:
            if line.text or (body and body[-1].text):  # several blank lines count as one
                body.append(line)
            continue
        if body and not body[-1].text:
            body.pop()
        if body or line.level <= heading.level:
            yield _Section(list(dict.fromkeys(filter(None, trail.values()))), heading, body)
        trail = {level: text for level, text in trail.items() if level < line.level}
        trail[line.level] = line.text
        heading = line
        body = []


def _read(file: Path, name: str) -> tuple[list[Line], Fields]:
    """The document's lines and metadata. The parsers load late, since a search needs none."""
    from byolkit.retrieval.documents import html, markdown, pdf, rest, word

    suffix = file.suffix.lower()
    kind = "rest" if name.lower().endswith(".rst.txt") else FORMATS[suffix]
    if kind == "pdf":
        lines, scans = pdf.read_pdf(file)
        if scans:
            pages = listing(list(map(str, scans)), 100)
            warn(f"{name}: no text in the images of page {pages}. For scans, run OCR first.")
        return lines, {}
    if kind == "html":
        return html.read_html(file), {}
    if kind == "word":
        return word.read_word(file), {}
    rows = [row.rstrip() for _, row in read_lines(file)]
    if kind == "markdown":
        return markdown.read_markdown("\n".join(rows), is_mdx=suffix == ".mdx")
    if kind == "rest":
        return rest.read_rest("\n".join(rows)), {}
    return [Line(row, number, number) for number, row in enumerate(rows, 1)], {}
