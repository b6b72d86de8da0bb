"""An update's second pass: encoding the planned passages, and writing their shards."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from byolkit.core.errors import UserError
from byolkit.core.pt.devices import full_precision
from byolkit.encoders.inference import map_batches
from byolkit.formats.index import index_manifest, mapped_table, text_key
from byolkit.retrieval.contents import Contents, Indices
from byolkit.retrieval.inputs import Encoded, TokenIds
from byolkit.retrieval.model import Retriever
from byolkit.retrieval.passages import Passage
from byolkit.retrieval.planning import PENDING, Lookup, Plan
from byolkit.retrieval.scoring import join
from byolkit.retrieval.shards import open_shards, write_shard
from byolkit.retrieval.splitting import Splitter

_LARGEST_STORED = float(np.finfo(np.float16).max)


def progress_bar(unit: str, total: int, *, delay: float, is_shown: bool) -> tqdm:
    """A line of progress on stdout. It appears after `delay` seconds, and rarely in a log file."""
    return tqdm(
        total=total,
        file=sys.stdout,
        disable=not is_shown,
        delay=delay,
        bar_format=f"{{n:,.0f}} of {{total:,}} {unit}, {{remaining}} left",
        mininterval=0.2 if sys.stdout.isatty() else 10,
        smoothing=0,
    )


class ShardWriter:
    """Writes the shards of a plan. A text that the index already holds is not encoded again."""

    def __init__(self, folder: Path, plan: Plan, retriever: Retriever, batch_size: int) -> None:
        self._folder = folder
        self._retriever = retriever
        self._batch_size = batch_size
        self._splitter = Splitter(retriever.preprocess.passages)
        self._shards = open_shards(folder, plan.existing)
        self._table = Contents(self._shards, pending=mapped_table(folder / PENDING)).table
        # Vectors come only from committed shards, so that an update which was killed and run
        # again ends with the same bytes as an unbroken one.
        committed = self._shards[: len(index_manifest(folder)["shards"])]
        keys = [shard.keys for shard in committed]
        self._find_piece = Lookup(np.concatenate([np.zeros(0, np.int64), *keys]))

    def write(self, name: str, slots: Indices, advance: Callable[[float], object]) -> None:
        """Write one shard. `advance` is called with each further fraction of it that is done."""
        table = pa.concat_tables(self._table.slice(slot, 1) for slot in slots.tolist())
        pieces = self._splitter.pieces(Passage.from_table(table.combine_chunks()))
        texts = [text for of_one_passage in pieces for text in of_one_passage]
        keys = np.array(list(map(text_key, texts)))
        vectors = self._vectors(texts, self._find_piece(keys), advance)
        has_bm25 = self._retriever.settings.bm25_weight > 0
        counts = self._retriever.preprocess.word_pieces.count(texts if has_bm25 else [])
        owners = np.repeat(np.arange(len(slots), dtype=np.int32), list(map(len, pieces)))
        write_shard(self._folder / name, table, vectors, counts, owners=owners, keys=keys)

    def _vectors(
        self, texts: Sequence[str], stored_at: Indices, advance: Callable[[float], object]
    ) -> Encoded:
        """`stored_at` has each text's place among the pieces of all shards, or -1."""
        # A stored piece serves once, so a text that is repeated is encoded anew.
        stored_pieces, firsts = np.unique(stored_at, return_index=True)
        reused = firsts[stored_pieces >= 0]
        parts = []
        first = 0
        for shard in self._shards:
            chosen = np.isin(first + np.arange(len(shard.pooled)), stored_pieces)
            if chosen.any():
                parts.append(shard.encoded(chosen))
            first += len(chosen)

        new = np.setdiff1d(np.arange(len(texts)), reused)
        ids = self._retriever.preprocess.passages([texts[number] for number in new])
        lengths = list(map(len, ids))
        total_tokens = sum(lengths)

        def encode_batch(rows: list[int]) -> Encoded:
            encoded = self._encode([ids[row] for row in rows])
            advance(sum(lengths[row] for row in rows) / total_tokens)
            return encoded

        as_batched, encoded = map_batches(encode_batch, lengths, self._retriever, self._batch_size)
        parts += encoded

        terms, tokens, pooled = join(parts)
        text_numbers = np.concatenate([reused, new[as_batched]])
        terms = replace(terms, owners=text_numbers[terms.owners])
        return Encoded(terms, tokens, pooled[text_numbers.argsort()])

    def _encode(self, ids: TokenIds) -> Encoded:
        """A batch that overflows in mixed precision is encoded again in fp32."""
        _, encoded = self._retriever.encode_ids(passages=ids)
        if not _can_be_stored(encoded):
            with full_precision(self._retriever.encoder.device):
                _, encoded = self._retriever.encode_ids(passages=ids)
        if not _can_be_stored(encoded):
            raise UserError(
                "--model: its vectors are infinite or NaN, even in fp32, so they were not stored. "
                "Choose another model, or train it again with a lower --learning_rate."
            )
        return encoded


def _can_be_stored(encoded: Encoded) -> bool:
    return all((part.abs() <= _LARGEST_STORED).all() for part in (encoded.tokens, encoded.pooled))
