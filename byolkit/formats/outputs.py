"""The kinds of output file, and how to recognise one that an earlier release wrote.

Those releases kept no record beside an output. A file that passes here may be written again, and
`output_file` keeps a copy of it.
"""

import csv
import json
import re
from itertools import islice
from pathlib import Path

from byolkit.core.outputs import OutputKind

_LABEL_COLUMNS = "id,label,score,guess,runner_up,"
_SCORE = re.compile(r"([01]\.\d{6})?")
_RUN_LINE = re.compile(rb"\S+ Q0 \S+ \d+ \S+ byolkit\n")
_JSON_HIT = re.compile(rb'(\[\n)?\{"query": ".*", "rank": 1, "id": ')
_ANSERINI_PASSAGE = re.compile(rb'\{"id": ".*", "contents": "", "vector": \{')
_ANSERINI_TOPIC = re.compile(rb"\S+\t(\S+ )*?(\S+)( \2){9}")  # a weight is written as repeats
_NPY_HEADER = re.compile(rb"\x93NUMPY.{4}\{'descr': '<f4', .*?'shape': \((\d+), \d+\)", re.DOTALL)
_OPENING_BYTES = 100_000
_ROWS_CHECKED = 1000


def _opening(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_OPENING_BYTES)


def _is_label_table(path: Path) -> bool:
    """A spreadsheet or an editor that saved the table changed its line ends or its decimals."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        if file.readline(100) not in (f"{_LABEL_COLUMNS}text\r\n", f"{_LABEL_COLUMNS}path\r\n"):
            return False
        try:
            rows = list(islice(csv.reader(file), _ROWS_CHECKED))
        except csv.Error:  # a text that is longer than the parser's limit
            return True
    return all(len(row) == 6 and _SCORE.fullmatch(row[2]) for row in rows)


def _is_classifier(path: Path) -> bool:
    """A safetensors file starts with the length of its JSON header."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > path.stat().st_size:
            return False
        try:
            metadata = json.loads(file.read(length))["__metadata__"]
            return {"format_version", "labels", "encoder"} <= metadata.keys()
        except (ValueError, KeyError, TypeError, AttributeError):
            return False


def _is_vectors(path: Path) -> bool:
    """The array has a file of names beside it, with one line for each row."""
    names = path.with_suffix(".names.txt")
    header = _NPY_HEADER.match(_opening(path)) if path.is_file() else None
    if header is None or not names.is_file():
        return False
    with names.open("rb") as lines:
        return sum(1 for _ in lines) == int(header[1])


def _is_vector_names(path: Path) -> bool:
    return _is_vectors(path.with_name(path.name.removesuffix(".names.txt") + ".npy"))


def _is_search_results(path: Path) -> bool:
    opening = _opening(path)
    return bool(_RUN_LINE.match(opening) or _JSON_HIT.match(opening))


def _is_anserini_export(path: Path) -> bool:
    opening = _opening(path)
    return bool(_ANSERINI_PASSAGE.match(opening) or _ANSERINI_TOPIC.match(opening))


LABEL_TABLE = OutputKind("label table", _is_label_table)
CLASSIFIER = OutputKind("classifier", _is_classifier)
VECTORS = OutputKind("vectors", _is_vectors, is_skipped_as_input=True)
VECTOR_NAMES = OutputKind("vector names", _is_vector_names, is_skipped_as_input=True)
SEARCH_RESULTS = OutputKind("search results", _is_search_results)
ANSERINI_EXPORT = OutputKind("anserini export", _is_anserini_export)
