"""Reading a folder of PDFs: its words beside pdftotext's, and its CPU time beside markitdown's.

    python benchmarks/pdf_reading.py --docs_dir pdfs

It needs poppler-utils and markitdown[pdf], which release a35dc10 read PDFs with. A word is two or
more letters, and counts as often as it occurs.
"""

import re
import subprocess
import time
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import markitdown

from byolkit.core.console import format_table, say
from byolkit.core.options import option, parse_options
from byolkit.retrieval.documents.pdf import read_pdf


@dataclass(frozen=True)
class Options:
    """The data."""

    docs_dir: Path = option(..., "A folder of PDFs.")


def words(text: str) -> Counter[str]:
    return Counter(re.findall(r"[^\W\d_]{2,}", unicodedata.normalize("NFKC", text).lower()))


def ours(file: Path) -> str:
    return "\n".join(line.text for line in read_pdf(file)[0])


def theirs(file: Path) -> str:
    with file.open("rb") as stream:
        converter = markitdown.converters.PdfConverter()
        return converter.convert(stream, markitdown.StreamInfo(extension=".pdf")).markdown


def main(options: Options) -> None:
    rows = [["", "our words", "seconds", "markitdown's words", "seconds"]]
    total = dict.fromkeys((ours, theirs), 0.0)
    for file in sorted(options.docs_dir.glob("*.pdf")):
        expected = words(subprocess.check_output(["pdftotext", file, "-"], text=True))
        rows.append([file.name])
        for read in total:
            began, text = time.process_time(), read(file)
            seconds, found = time.process_time() - began, expected & words(text)
            rows[-1] += [f"{found.total() / expected.total():.2%}", f"{seconds:.2f}"]
            total[read] += seconds
    say(f"{format_table(rows)}\n\nWe are {total[theirs] / total[ours]:.1f} times as fast.")


if __name__ == "__main__":
    main(parse_options(Options, description=__doc__))
