"""The passages for training and reranking: tokenized once, cached and memory-mapped."""

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from byolkit.core.data.cache import Batches, cache_folder, cached_table, digest, hash_files
from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix, find_data_files
from byolkit.formats.index import text_key
from byolkit.retrieval.inputs import BM25Inputs, Preprocessor
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.word_pieces import Statistics, WordPieces
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.large_string(),
        "key": pa.int64(),  # a hash of the text, which tells a positive's copy under another id
        "tokens": pa.list_(pa.int32()),
    }
)

PassageSource = Callable[[], Iterable[Passage]]


class Collection:
    """`content` is a hash of all that `passages` reads, and `name` is for messages."""

    def __init__(
        self,
        name: str,
        content: str,
        passages: PassageSource,
        preprocess: Preprocessor,
        cache_dir: str | None,
    ) -> None:
        tokenizer = preprocess.passages
        folder = cache_folder(cache_dir, "passages", content, tokenizer.fingerprint)
        self.table = cached_table(folder, _SCHEMA, partial(_tokenized, name, passages, tokenizer))
        self.fingerprint = self.table.fingerprint
        self.column = self.table.column
        self._statistics = None
        if preprocess.bm25_weight:
            self._statistics = self._cached_statistics(preprocess.word_pieces)

    def __len__(self) -> int:
        return len(self.table)

    def scan(self, name: str) -> Iterator[str]:
        """A whole column of strings, row by row."""
        for chunk in self.table.arrow[name].chunks:
            yield from chunk.to_pylist()

    def rows_of(self, ids: Iterable[str]) -> dict[str, int]:
        """The row of each of `ids` that the collection has, and of each later piece, `ID N`."""
        sought = set(ids)
        return {name: row for row, name in enumerate(self.scan("id")) if name.split()[0] in sought}

    def bm25_inputs(self, rows: Sequence[int]) -> BM25Inputs | None:
        """None if the retriever's score has no BM25."""
        if self._statistics is None:
            return None
        return BM25Inputs(self.column("text", rows), self._statistics)

    def _cached_statistics(self, word_pieces: WordPieces) -> Statistics:
        def frequencies(counts: dict[str, int]) -> Batches:
            statistics = word_pieces.statistics(self.scan("text"))
            counts["length"] = statistics.mean_length  # type: ignore[assignment]
            yield [(frequency,) for frequency in statistics.frequencies.tolist()]

        folder = self.table.folder.with_name(f"{self.table.folder.name}-words")
        table = cached_table(folder, pa.schema({"passages": pa.int64()}), frequencies)
        return Statistics(table.arrow["passages"].to_numpy(), len(self), table.counts["length"])


def hash_data_files(pattern: str, flag: str) -> str:
    """A hash of all that decides which rows the files give."""
    files = find_data_files(pattern, flag)
    stems = [file.stem for file in files] if len(files) > 1 else []  # numbered ids hold them
    return digest(hash_files(files), [data_suffix(file) for file in files], stems)


def _tokenized(
    name: str, passages: PassageSource, tokenizer: TextTokenizer, counts: dict[str, int]
) -> Batches:
    counts["cut"] = 0
    id_keys = array("q")
    for batch in bounded_batches(passages(), lambda passage: len(passage.text)):
        tokens = tokenizer.words([passage.text for passage in batch])
        counts["cut"] += sum(len(ids) > tokenizer.room for ids in tokens)
        id_keys.extend(text_key(passage.id) for passage in batch)
        yield [
            (passage.id, passage.text, text_key(passage.text), tokenizer.cut(ids))
            for passage, ids in zip(batch, tokens, strict=True)
        ]
    if not id_keys:
        raise UserError(f"{name} holds no passages. Check the file.")
    ordered = np.sort(id_keys)
    repeated_keys = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated_keys):
        repeated = next(p.id for p in passages() if text_key(p.id) == repeated_keys[0])
        raise UserError(f"{name}: two passages have the id {repeated}. Make ids unique.")
