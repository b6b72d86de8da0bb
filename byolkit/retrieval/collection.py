"""The passages: tokenized once and memory-mapped."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from byolkit.core.data.cache import Batches, cache_folder, cached_table, digest, hash_files
from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix, find_data_files
from byolkit.formats.index import text_key
from byolkit.retrieval.model import Preprocessor, WholeTexts
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.word_pieces import Statistics
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

# `key` stands for the text, so that a copy of a positive under another id is known as one.
_COLUMNS = {"id": pa.string(), "text": pa.large_string(), "key": pa.int64()}
_SCHEMA = pa.schema(_COLUMNS | {"tokens": pa.list_(pa.int32())})


class Collection:
    """`content` is a hash of what `passages` reads; `name` is for messages."""

    def __init__(
        self,
        name: str,
        content: str,
        passages: Callable[[], Iterable[Passage]],
        tokenizer: TextTokenizer,
        cache_dir: str | None,
    ) -> None:
        def prepare(counts: dict[str, int]) -> Batches:
            counts["cut"], id_keys = 0, array("q")
            for batch in bounded_batches(passages(), lambda passage: len(passage.text)):
                ids, texts, *_ = zip(*batch, strict=True)
                words, keys = tokenizer.words(texts), list(map(text_key, texts))
                counts["cut"] += sum(len(text) > tokenizer.room for text in words)
                id_keys.extend(map(text_key, ids))
                yield list(zip(ids, texts, keys, map(tokenizer.cut, words), strict=True))
            if not id_keys:
                raise UserError(f"{name} holds no passages. Check the file.")
            ordered = np.sort(id_keys)
            for key in ordered[1:][ordered[1:] == ordered[:-1]]:
                twice = next(passage.id for passage in passages() if text_key(passage.id) == key)
                raise UserError(f"{name}: two passages have the id {twice}. Make ids unique.")

        folder = cache_folder(cache_dir, "passages", content, tokenizer.fingerprint)
        self.table = cached_table(folder, _SCHEMA, prepare)
        self.fingerprint, self.column = self.table.fingerprint, self.table.column
        self._statistics: Statistics | None = None

    def __len__(self) -> int:
        return len(self.table)

    def scan(self, name: str) -> Iterator[Any]:
        for chunk in self.table.arrow[name].chunks:
            yield from chunk.to_pylist()

    def rows_of(self, ids: Iterable[str]) -> dict[str, int]:
        """The row of each of `ids` that the collection has, and of each `id n`, a later piece."""
        wanted = set(ids)
        return {name: row for row, name in enumerate(self.scan("id")) if name.split()[0] in wanted}

    def whole_texts(self, rows: Sequence[int], preprocess: Preprocessor) -> WholeTexts | None:
        """For a score with BM25. The first call counts the collection's words, and caches them."""
        if not preprocess.bm25_weight:
            return None

        def count(counts: dict[str, Any]) -> Batches:
            frequencies, _, counts["length"] = preprocess.pieces.statistics(self.scan("text"))
            yield [(count,) for count in frequencies.tolist()]

        if self._statistics is None:
            folder = self.table.folder.with_name(f"{self.table.folder.name}-words")
            table = cached_table(folder, pa.schema({"passages": pa.int64()}), count)
            frequencies = table.arrow["passages"].to_numpy()
            self._statistics = Statistics(frequencies, len(self), table.counts["length"])
        return WholeTexts(self.column("text", rows), self._statistics)


def files_content(pattern: str, flag: str) -> str:
    files = find_data_files(pattern, flag)
    stems = [file.stem for file in files] if len(files) > 1 else []  # plain text's ids hold them
    return digest(hash_files(files), [data_suffix(file) for file in files], stems)
