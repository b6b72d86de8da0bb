import pickle
from pathlib import Path

import pyarrow as pa
import pytest

from byolkit.core.data.cache import cached_table

SCHEMA = pa.schema({"ids": pa.list_(pa.int32()), "name": pa.string()})
ROWS = [{"ids": list(range(n % 7)) or None, "name": f"é{n}"} for n in range(2500)]


def prepare(counts):
    for start in range(0, len(ROWS), 1000):
        yield [tuple(row.values()) for row in ROWS[start : start + 1000]]


def test_rows_come_back_in_any_order_and_a_worker_gets_no_copy():
    table, wanted = cached_table(Path("entry"), SCHEMA, prepare), [2499, 0, 1000, 999, 0]
    sent = pickle.dumps(table)
    assert len(sent) < 500
    for opened in (table, pickle.loads(sent)):
        assert opened.take(wanted) == [ROWS[row] for row in wanted]
        assert opened.column("name", wanted) == [f"é{row}" for row in wanted]
        assert (len(opened), opened.take([])) == (2500, [])


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_cut_entry_is_prepared_again(kept, capsys):
    fingerprint = cached_table(Path("entry"), SCHEMA, prepare).fingerprint
    content = Path("entry/rows.arrow").read_bytes()
    Path("entry/rows.arrow").write_bytes(content[: int(kept * len(content))])
    table = cached_table(Path("entry"), SCHEMA, prepare)
    assert "is damaged" in capsys.readouterr().err
    assert (table.fingerprint, table.take(range(2500))) == (fingerprint, ROWS)
