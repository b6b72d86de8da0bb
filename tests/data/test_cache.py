import pickle
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest

from byolkit.core.data import cache
from byolkit.core.data.cache import cached_table
from byolkit.core.errors import UserError
from byolkit.core.runs.checkpoints import Progress
from byolkit.core.runs.resuming import check_data

SCHEMA = pa.schema({"ids": pa.list_(pa.int32()), "name": pa.string()})
ROWS = [{"ids": list(range(n % 7)) or None, "name": f"é{n}"} for n in range(2500)]


def prepare(counts):
    for start in range(0, len(ROWS), 1000):
        yield [tuple(row.values()) for row in ROWS[start : start + 1000]]


def test_rows_come_back_in_any_order_and_a_worker_gets_no_copy():
    table, rows = cached_table(Path("entry"), SCHEMA, prepare), [2499, 0, 1000, 999, 0]
    sent = pickle.dumps(table)
    assert len(sent) < 500
    for opened in (table, pickle.loads(sent)):
        assert opened.take(rows) == [ROWS[row] for row in rows]
        assert opened.column("name", rows) == [f"é{row}" for row in rows]
        assert (len(opened), opened.take([])) == (2500, [])


@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.99])
def test_a_cut_entry_is_prepared_again(kept, capsys):
    fingerprint = cached_table(Path("entry"), SCHEMA, prepare).fingerprint
    content = Path("entry/rows.arrow").read_bytes()
    Path("entry/rows.arrow").write_bytes(content[: int(kept * len(content))])
    table = cached_table(Path("entry"), SCHEMA, prepare)
    assert "is damaged" in capsys.readouterr().err
    assert (table.fingerprint, table.take(range(2500))) == (fingerprint, ROWS)


def test_a_large_stream_notices_any_edit_and_an_earlier_releases_run_resumes(monkeypatch):
    monkeypatch.setattr(cache, "_SAMPLED_BYTES", 10)
    files = [Path(f"{number}.txt") for number in range(4)]
    for file in files:
        file.write_text(f"{file.stem} w1\n")
    released = cache.digest([5] * 4, cache.hash_files(files[::2]))
    before = cache.hash_sample(files)
    files[1].write_text("1 w2\n")
    order = SimpleNamespace(global_batch=0, total_steps=1)
    now = {"whole training": cache.hash_sample(files)}
    check_data(Path("checkpoint"), Progress(data={"whole training": released}), order, now)
    with pytest.raises(UserError, match="not what it was"):
        check_data(Path("checkpoint"), Progress(data={"whole training": before}), order, now)
