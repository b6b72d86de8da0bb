"""From documents to passages, and from a long passage to pieces, all of which fit the encoder."""

import bisect
import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from semantic_text_splitter import TextSplitter

from byolkit.core.console import listing, warn
from byolkit.core.errors import first_line
from byolkit.core.lines import read_lines
from byolkit.retrieval.document_files import KINDS
from byolkit.retrieval.documents import Line
from byolkit.retrieval.passages import Passage
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_LONGEST_PASSAGE = 512  # tokens, for an encoder that would take far more
# A reader sees a ligature's letters, and no soft hyphen or joiner.
_AS_SEEN = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_AS_SEEN |= dict.fromkeys((0, 0xAD, 0x2060, 0xFEFF, 0xFFFE), "")


class Splitter:
    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer, self._room = tokenizer, min(tokenizer.room, _LONGEST_PASSAGE)

    def pieces(self, passages: Sequence[Passage]) -> list[list[str]]:
        """For each, its text; or if that is too long, even parts that each open with its title."""
        batches = bounded_batches((passage.text for passage in passages), len)
        sizes = (len(words) for texts in batches for words in self._tokenizer.words(texts))
        return [
            [passage.text] if size <= self._room else self._even_parts(passage)
            for passage, size in zip(passages, sizes, strict=True)
        ]

    def _even_parts(self, passage: Passage) -> list[str]:
        title = str(passage.metadata.get("title", ""))
        title *= passage.text.startswith(title) and self._is_short(title)
        body, room = passage.text.removeprefix(title), self._room - self._count(title) - 2
        size = self._count(body)
        even = size // -(-size // max(room, 1)) + room // 6  # with some slack, to end at a sentence
        return [
            f"{title}\n{part.strip()}".strip() for _, part in self._split(body, min(room, even))
        ]

    def passages(self, file: Path, name: str, source: int) -> list[Passage]:
        """No passages, and a warning, for a file that cannot be read."""
        try:
            lines, metadata = _read(file, name)
        except Exception as error:  # each parser has its own
            warn(f"skipped {name}: {first_line(error).removeprefix(str(file)).lstrip(', ')}.")
            return []
        found, repeats = [], Counter[str]()
        for headings, first, body in _sections(lines, str(metadata.get("title", ""))):
            for text, start, end in self._parts(headings, first, body):
                is_paged, heading = file.suffix.lower() == ".pdf", " > ".join(headings)
                place = (None, None, start) if is_paged else (start or None, end or None, None)
                passage = Passage("", text, name, heading, metadata, source, *place)
                repeats[own := passage.content_id()] += 1
                found.append(passage._replace(id=own + f"-{repeats[own]}" * (repeats[own] > 1)))
        if not found:
            warn(f"skipped {name}: it holds no text.")
        return found

    def _parts(
        self, headings: list[str], first: Line, body: list[Line]
    ) -> Iterator[tuple[str, int, int]]:
        """Each opens with the nearest headings, and with its table's head if it lacks that."""
        text = "\n".join(line.text for line in body)
        whole = "\n".join(filter(None, [" > ".join(headings), text]))
        if len(whole) < 50 * self._room and self._count(whole) <= self._room:
            places = [n for line in (first, *body) for n in line[1:3] if n] or [0]
            yield from [(whole, min(places), max(places))] if whole else []
            return
        trails = (" > ".join(headings[n:]) for n in range(len(headings) + 1))
        opening = next(filter(self._is_short, trails))
        if headings and not opening:  # so long a heading is a paragraph
            body = [first._replace(text=headings[-1]), *body]
        contexts = set(filter(self._is_short, {line.context for line in body}))
        taken = self._count(opening) + max(map(self._count, contexts), default=0)
        starts = list(itertools.accumulate((len(line.text) + 1 for line in body), initial=0))
        text = "\n".join(line.text for line in body)
        for at, part in self._split(text, self._room - taken - 2 * bool(taken)):
            edges = at + len(part) - len(part.lstrip()), at + len(part.rstrip()) - 1
            start, end = (body[bisect.bisect(starts, edge) - 1] for edge in edges)
            above = opening, start.context * (start.context in contexts)
            shown = "\n".join(filter(None, [*above, part.lstrip("\n").rstrip()]))
            yield shown, (not at and first.first) or start.first, end.last

    def _split(self, text: str, room: int) -> list[tuple[int, str]]:
        splitter = TextSplitter.from_callback(self._count, max(room, 1), trim=False)
        return [(at, part) for at, part in splitter.chunk_indices(text) if part.strip()]

    def _is_short(self, text: str) -> bool:
        return self._count(text) <= self._room // 3

    def _count(self, text: str) -> int:
        return len(self._tokenizer.words([text])[0])


def _sections(lines: list[Line], title: str) -> Iterator[tuple[list[str], Line, list[Line]]]:
    """The headings above each stretch of lines, and the nearest. One with none below is kept."""
    trail, first, body = {0: title}, Line(""), list[Line]()
    for line in [*lines, Line("", level=-1)]:
        line = line._replace(text=unicodedata.normalize("NFC", line.text.translate(_AS_SEEN)))
        if not line.level:
            body += [line] if line.text or (body and body[-1].text) else []
            continue
        if body or line.level <= first.level:
            headings = list(dict.fromkeys(filter(None, trail.values())))
            yield headings, first, body[:-1] if body and not body[-1].text else body
        trail = {level: text for level, text in trail.items() if level < line.level}
        trail[line.level], first, body = line.text, line, []


def _read(file: Path, name: str) -> tuple[list[Line], dict[str, Any]]:
    from byolkit.retrieval.documents import markup, pdf, trees

    kind = "rest" if name.lower().endswith(".rst.txt") else KINDS[file.suffix.lower()]
    if kind == "pdf":
        lines, scans = pdf.read_pdf(file)
        if scans:
            pages = listing(list(map(str, scans)), 100)
            warn(f"{name}: no text in the images of page {pages}. For scans, run OCR first.")
        return lines, {}
    if kind in ("html", "word"):
        return (trees.read_html if kind == "html" else trees.read_word)(file), {}
    rows = [row.rstrip() for _, row in read_lines(file)]
    if kind == "markdown":
        return markup.read_markdown("\n".join(rows))
    plain = [Line(row, number, number) for number, row in enumerate(rows, 1)]
    return markup.read_rest("\n".join(rows)) if kind == "rest" else plain, {}
