"""Whether PDFs are read in the right order: byolkit's reader beside plain PDFium.

    python benchmarks/pdf_reading.py [--docs_dir papers]

The score is the fraction of the source's runs of five words that occur in the extracted text.
Chromium prints a few common layouts, whose order is known. A `--docs_dir` adds PDFs that have
their source beside them as NAME.tex; its markup keeps every score well below 1.
"""

import re
import shutil
import tempfile
import textwrap
import time
import unicodedata
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pypdfium2
from playwright.sync_api import sync_playwright

from byolkit.core.console import format_table, say
from byolkit.core.options import option, parse_options
from byolkit.readers.python_reference import reference_paragraphs
from byolkit.retrieval.documents.pdf import read_pdf

RUN_LENGTH = 5


@dataclass(frozen=True)
class Options:
    """The data."""

    docs_dir: Path | None = option(None, "A folder of PDFs, each with its LaTeX source beside it.")


def word_runs(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"[^\W\d_]{2,}", unicodedata.normalize("NFKC", text).lower())
    return set(zip(*(words[offset:] for offset in range(RUN_LENGTH)), strict=False))


def with_byolkit(file: Path) -> str:
    return "\n".join(line.text for line in read_pdf(file)[0])


def with_plain_pdfium(file: Path) -> str:
    """The text in PDFium's own order, without the hyphens that it marks at a line's end."""
    with closing(pypdfium2.PdfDocument(file)) as document:
        text = "\n".join(page.get_textpage().get_text_range() for page in document)
    return re.sub("[\x02\ufffe]", "", text)


def placed(text: str, left: int, top: int) -> str:
    return f"<div style='position: absolute; left: {left}px; top: {top}px'>{text}</div>"


def layouts() -> dict[str, tuple[str, str]]:
    """For each layout, its HTML and its text in reading order."""
    prose = [text for texts in reference_paragraphs().values() for text in texts if len(text) > 250]
    prose = [re.sub(r"[^\w .,]", "", text) for text in prose[:12]]
    source = " ".join(prose)
    paragraphs = [f"<p>{text}</p>" for text in prose]
    body = "".join(paragraphs)
    sidebar = f"<div style='float: right; width: 30%; margin-left: 2em'>{paragraphs[-1]}</div>"

    # Report generators and OCR layers draw a page line by line, across its columns.
    lines = textwrap.wrap(source, 42)[:60]
    by_turns = [
        placed(lines[30 * column + row], 380 * column, 20 * row)
        for row in range(30)
        for column in range(2)
    ]
    # A form draws all its labels first, and a spreadsheet's export may draw column by column.
    cells = textwrap.wrap(source, 14)[:60]
    by_column = [
        placed(cells[3 * row + column], 200 * column, 24 * row)
        for column in range(3)
        for row in range(20)
    ]
    return {
        "one column": (body, source),
        "two columns": (f"<div style='columns: 2'>{body}</div>", source),
        "a sidebar": (sidebar + "".join(paragraphs[:-1]), source),
        "two columns, drawn line by line": ("".join(by_turns), " ".join(lines)),
        "a table, drawn column by column": ("".join(by_column), " ".join(cells)),
    }


def print_layouts(folder: Path) -> dict[Path, str]:
    """Print each layout to a PDF, and return the files with their sources."""
    sources = {}
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for name, (markup, source) in layouts().items():
            page.set_content(markup)
            page.pdf(path=folder / f"{name}.pdf")
            sources[folder / f"{name}.pdf"] = source
    return sources


def main(options: Options) -> None:
    rows = [["", "byolkit", "CPU seconds", "plain PDFium", "CPU seconds"]]
    with tempfile.TemporaryDirectory() as scratch:
        sources = print_layouts(Path(scratch))
        for file in sorted(options.docs_dir.glob("*.pdf")) if options.docs_dir else []:
            latex = file.with_suffix(".tex").read_text(errors="replace")
            sources[file] = re.sub(r"(?<!\\)%.*|\\[A-Za-z]+", " ", latex)
        for file, source in sources.items():
            expected = word_runs(source)
            row = [file.stem]
            for read in (with_byolkit, with_plain_pdfium):
                began = time.process_time()
                text = read(file)
                seconds = time.process_time() - began
                row += [f"{len(expected & word_runs(text)) / len(expected):.3f}", f"{seconds:.2f}"]
            rows.append(row)
    say(format_table(rows))


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
