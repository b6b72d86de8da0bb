"""Input past a limit is refused under a cap on memory and processor time."""

import gzip
import sys
from pathlib import Path

import pytest
from support.scripts import run_process

from byolkit.core.errors import UserError

CAPPED_READ = """
import resource, sys
from pathlib import Path
from byolkit.core.errors import plain_errors
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows

resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
with plain_errors():
    for row in read_rows([Path(sys.argv[1])], [Column(("text",))]):
        pass
"""


@pytest.mark.parametrize(
    ("name", "start", "filler", "expected"),
    [
        ("a.txt.gz", b"", b"x", "line 1: longer than a line may be"),
        ("a.tsv.gz", b"id\ttext\n1\t", b"x", "line 2: longer than a line may be"),
        ("a.csv.gz", b'id,text\n1,"', b"x" * 999 + b"\n", "line 2: a cell opens with a quote"),
        ("a.csv.gz", b'"', b"x" * 999 + b"\n", "line 1: a cell opens with a quote"),
        ("a.jsonl.gz", b'{"text": "', b"x", "line 1: longer than a line may be"),
        ("a.json.gz", b"", b"[", "line 1: longer than a line may be (200,000,000"),
    ],
    ids=["line", "cell", "open-quote", "open-first-quote", "json-value", "json-file"],
)
def test_four_gigabytes_without_an_end_are_refused(name, start, filler, expected):
    block = gzip.compress(filler * (10_000_000 // len(filler)))
    Path(name).write_bytes(gzip.compress(start) + block * 400)
    assert expected in run_process([sys.executable, "-c", CAPPED_READ, name], status=2)


def test_json_lines_has_the_limit_of_a_line():
    from byolkit.readers.json_values import read_json_values

    Path("a.jsonl").write_text('"short"\n"' + "a" * 12_000_000 + '"\n')
    with pytest.raises(UserError, match=r"line 2: longer than a line may be \(10,000,000"):
        list(read_json_values(Path("a.jsonl")))
