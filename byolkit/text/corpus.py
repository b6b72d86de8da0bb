"""From files, a Hugging Face dataset or the demo's text to tokenized examples.

An example is {"first": ids, "second": ids or None}; the second is a pair's other text.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from byolkit.base.errors import UserError
from byolkit.base.paths import find_data_files
from byolkit.data import python_reference
from byolkit.data.cache import CachedTable, cache_folder, cached_table, digest, hash_sample
from byolkit.data.examples import (
    MAX_HELD_OUT,
    Examples,
    Listed,
    Stream,
    at_most,
    held_out_size,
    split_examples,
)
from byolkit.data.tokenizing import TextTokenizer, bounded_batches
from byolkit.options import TextDataOptions
from byolkit.readers.columns import Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import labelled_columns, read_labelled
from byolkit.readers.sources import Source, find_sources
from byolkit.readers.tables import Row, read_rows

_SCHEMA = pa.schema({"first": pa.list_(pa.int32()), "second": pa.list_(pa.int32())})
_COUNTED = {
    "blank": "blank rows skipped",
    "split": "long texts split",
    "cut": "long pairs cut",
    "single": "rows without a second text",
}


@dataclass
class TextData:
    train: Examples | Stream
    evaluation: Examples
    summary: dict[str, str]


def load_texts(options: TextDataOptions, tokenizer: TextTokenizer) -> TextData:
    """Tokenized once and memory-mapped, unless streamed. With no data named, the demo's text."""
    training, evaluation = _sources(options)
    if training is None:  # only evaluating
        assert evaluation is not None
        examples, notes = _evaluation_examples(evaluation, options, tokenizer)
        return TextData(examples, examples, {"evaluation": notes})

    train: Examples | Stream
    given, notes = None, ""
    if evaluation is not None:
        given, notes = _evaluation_examples(evaluation, options, tokenizer)
    if options.streaming:
        train, head = _streamed(training, options, tokenizer, holds_out=given is None)
        held_out, about = given or head, f"{training.name}, streamed"
    else:
        table = _tokenized(training, options, tokenizer)
        train, held_out = split_examples(table, given, options)
        about = _describe(training.name, len(train), table)
    notes = notes or f"{len(held_out):,} examples held out from the training data"
    return TextData(train, held_out, {"data": about, "evaluation": notes})


def texts_to_embed(pattern: str, text_column: str | None) -> Iterator[Input]:
    column = Column(("text",), "--text_column", text_column)
    for place, (text,) in read_rows(find_data_files(pattern, "--input"), [column]):
        yield Input(place, text or None, "blank")


def _sources(options: TextDataOptions) -> tuple[Source | None, Source | None]:
    if options.has_data:
        return find_sources(options, "train_file", "eval_file")
    if name := getattr(options, "labels_file", None):  # only evaluating
        columns = labelled_columns(options.text_column, getattr(options, "label_column", None))
        return None, Source(name, texts=[text for text, _ in read_labelled(name, columns)[0]])
    name = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own text)"
    return Source(name, texts=list(python_reference.sentence_sections())), None


def _rows(source: Source, options: TextDataOptions) -> Iterator[Row]:
    columns = [Column(("text",), "--text_column", options.text_column)]
    if options.pair_column:
        columns.append(Column(("pair",), "--pair_column", options.pair_column))
    return source.rows(columns)


def _examples(
    rows: Iterable[Row], tokenizer: TextTokenizer, counts: dict[str, int]
) -> Iterator[list[dict[str, Any]]]:
    """Batches of examples. `counts` is kept up to date with what happened to the rows."""
    counts.update(dict.fromkeys([*_COUNTED, "tokens"], 0))
    texts = (row.values for row in rows)
    for batch in bounded_batches(texts, lambda row: sum(map(len, row))):
        columns = [tokenizer.words(column) for column in zip(*batch, strict=True)]
        examples: list[dict[str, Any]] = []
        for row in zip(*columns, strict=True):
            present = [words for words in row if words]
            counts["blank"] += not present
            counts["single"] += 0 < len(present) < len(row)
            if len(present) == 2:
                counts["cut"] += max(map(len, present)) > tokenizer.room
                examples.append({"first": tokenizer.cut(row[0]), "second": tokenizer.cut(row[1])})
            elif present:
                counts["split"] += len(present[0]) > tokenizer.room
                examples += [{"first": ids, "second": None} for ids in tokenizer.split(present[0])]
        counts["tokens"] += sum(len(example["first"]) for example in examples)
        yield examples


def _tokenized(source: Source, options: TextDataOptions, tokenizer: TextTokenizer) -> CachedTable:
    def prepare(counts: dict[str, int]) -> Iterator[dict[str, list[Any]]]:
        for examples in _examples(_rows(source, options), tokenizer, counts):
            yield {name: [example[name] for example in examples] for name in _SCHEMA.names}
        if not counts["tokens"]:
            raise _no_text(source)

    key = source.content(), options.text_column, options.pair_column, tokenizer.fingerprint
    folder = cache_folder(options.cache_dir, "texts", *key)
    return cached_table(folder, _SCHEMA, prepare)


def _read(
    rows: Iterable[Row], tokenizer: TextTokenizer, start: int, stop: int | None
) -> Iterator[Any]:
    examples = itertools.chain.from_iterable(_examples(rows, tokenizer, {}))
    return itertools.islice(examples, start, stop)


def _streamed(
    source: Source, options: TextDataOptions, tokenizer: TextTokenizer, *, holds_out: bool
) -> tuple[Stream, Examples]:
    """The stream and its head. The head stands for its content, and is held out if need be."""
    head = list(_read(_rows(source, options), tokenizer, 0, 20 * MAX_HELD_OUT))
    if not head:
        raise _no_text(source)
    start = held_out_size(len(head), options.max_eval_samples) if holds_out else 0
    stop = options.max_train_samples and start + options.max_train_samples
    held_out = head[: max(start, 1)]
    files = hash_sample(source.files) if source.files else ""
    stream = Stream(
        lambda: _read(_rows(source, options), tokenizer, start, stop), digest(head, start), files
    )
    return stream, Listed(held_out, digest(held_out))


def _evaluation_examples(
    source: Source, options: TextDataOptions, tokenizer: TextTokenizer
) -> tuple[Examples, str]:
    if options.streaming and not options.eval_file:
        head = list(
            _read(_rows(source, options), tokenizer, 0, options.max_eval_samples or MAX_HELD_OUT)
        )
        if not head:
            raise _no_text(source)
        return Listed(head, digest(head)), f"{source.name}: the first {len(head):,} examples"
    table = _tokenized(source, options, tokenizer)
    examples = at_most(table, options.max_eval_samples)
    return examples, _describe(source.name, len(examples), table)


def _describe(name: str, used: int, table: CachedTable) -> str:
    share = f"{used:,}" if used == len(table) else f"{used:,} of {len(table):,}"
    notes = [f"{table.counts[key]:,} {what}" for key, what in _COUNTED.items() if table.counts[key]]
    mean_length = table.counts["tokens"] / len(table)
    return "; ".join([f"{name}: {share} examples, {mean_length:.0f} tokens on average", *notes])


def _no_text(source: Source) -> UserError:
    return UserError(
        f"{source.name} holds no text: it is empty, or every row is blank. Check the file."
    )
