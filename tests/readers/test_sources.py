from pathlib import Path

import datasets
import pytest

from byolkit.core.errors import UserError
from byolkit.readers.columns import Column
from byolkit.readers.sources import Source, dataset_sources

TEXT = [Column(("text",))]


@pytest.mark.parametrize("kind", [datasets.Image, datasets.Audio])
def test_a_column_of_media_beside_the_text_is_not_decoded(kind):
    columns = {"text": ["a"], "media": [{"bytes": b"broken", "path": None}]}
    split = datasets.Dataset.from_dict(columns).cast_column("media", kind())
    assert [row.values for row in Source("set", split=split).rows(TEXT)] == [("a",)]


def test_a_bad_later_shard_of_a_stream_is_a_plain_error():
    Path("set").mkdir()
    Path("set/train-0.jsonl").write_text('{"text": "a"}\n' * 20)
    Path("set/train-1.jsonl").write_text("{oops\n")
    source, _ = dataset_sources("set", None, streaming=True)
    with pytest.raises(UserError, match="set: a part cannot be read"):
        list(source.rows(TEXT))
