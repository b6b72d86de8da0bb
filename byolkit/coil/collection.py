"""The passages: tokenized once and memory-mapped."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from byolkit.base.errors import UserError
from byolkit.base.paths import data_suffix, find_data_files
from byolkit.data.cache import CachedTable, cache_folder, cached_table, digest, hash_files
from byolkit.data.tokenizing import TextTokenizer, bounded_batches
from byolkit.readers.columns import Column
from byolkit.retrieval.model import Preprocessor, WholeTexts
from byolkit.retrieval.texts import PASSAGE, read_passages, text_key
from byolkit.retrieval.word_pieces import Statistics

# `key` stands for the text, so that a copy of a positive under another id is known as one.
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.large_string(),
        "key": pa.int64(),
        "tokens": pa.list_(pa.int32()),
    }
)


class Collection:
    def __init__(self, table: CachedTable) -> None:
        self.table = table
        self.fingerprint = table.fingerprint
        self._statistics: Statistics | None = None

    def __len__(self) -> int:
        return len(self.table)

    def column(self, name: str, rows: Sequence[int]) -> list[Any]:
        return self.table.column(name, rows)

    def scan(self, name: str) -> Iterator[Any]:
        for chunk in self.table.dataset.data.column(name).chunks:
            yield from chunk.to_pylist()

    def rows_of(self, ids: Iterable[str]) -> dict[str, int]:
        """The row of each of `ids` that the collection has."""
        wanted = set(ids)
        return {name: row for row, name in enumerate(self.scan("id")) if name in wanted}

    def whole_texts(self, rows: Sequence[int], preprocess: Preprocessor) -> WholeTexts | None:
        """For a score with BM25. The first call counts the collection's words, and caches them."""
        if not preprocess.bm25_weight:
            return None

        def count(counts: dict[str, Any]) -> Iterator[dict[str, Any]]:
            frequencies, _, counts["length"] = preprocess.pieces.statistics(self.scan("text"))
            yield {"passages": frequencies.tolist()}

        if self._statistics is None:
            folder = self.table.folder.with_name(f"{self.table.folder.name}-words")
            table = cached_table(folder, pa.schema({"passages": pa.int64()}), count)
            frequencies = table.dataset.data.column("passages").to_numpy()
            self._statistics = Statistics(frequencies, len(self), table.counts["length"])
        return WholeTexts(self.column("text", rows), self._statistics)

    def describe(self) -> str:
        cut = self.table.counts["cut"]
        return f"{len(self):,} passages" + (
            f" ({cut:,} cut to --max_passage_length)" if cut else ""
        )


def files_content(files: Sequence[Path]) -> str:
    stems = [file.stem for file in files] if len(files) > 1 else []  # plain text's ids hold them
    return digest(hash_files(files), [data_suffix(file) for file in files], stems)


def collection_from_files(
    pattern: str,
    tokenizer: TextTokenizer,
    cache_dir: str | None,
    columns: Sequence[Column] = PASSAGE,
) -> Collection:
    files = find_data_files(pattern, "--corpus_file")
    return build_collection(
        pattern,
        digest(files_content(files), [c.given for c in columns]),
        lambda: read_passages(files, columns),
        tokenizer,
        cache_dir,
    )


def build_collection(
    name: str,
    content: str,
    passages: Callable[[], Iterable[tuple[str, str]]],
    tokenizer: TextTokenizer,
    cache_dir: str | None,
) -> Collection:
    def prepare(counts: dict[str, int]) -> Iterator[dict[str, Sequence[Any]]]:
        counts["cut"] = 0
        id_keys = array("q")
        for batch in bounded_batches(passages(), lambda passage: len(passage[1])):
            ids, texts = zip(*batch, strict=True)
            words = tokenizer.words(texts)
            counts["cut"] += sum(len(text) > tokenizer.room for text in words)
            id_keys.extend(map(text_key, ids))
            tokens = [tokenizer.cut(text) for text in words]
            yield {"id": ids, "text": texts, "key": list(map(text_key, texts)), "tokens": tokens}
        if not id_keys:
            raise UserError(f"{name} holds no passages. Check the file.")
        ordered = np.sort(id_keys)
        if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
            twice = next(passage for passage, _ in passages() if text_key(passage) == repeated[0])
            raise UserError(f"{name}: two passages have the id {twice}. Make ids unique.")

    folder = cache_folder(cache_dir, "passages", content, tokenizer.fingerprint)
    return Collection(cached_table(folder, _SCHEMA, prepare))
