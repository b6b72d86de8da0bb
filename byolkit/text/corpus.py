"""From files, a Hugging Face dataset or the demo's text to tokenized examples.

An example is {"first": ids, "second": ids or None}; the second is a pair's other text.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from byolkit.data import python_reference
from byolkit.data.cache import CachedTable, cache_folder, cached_table, digest, hash_files
from byolkit.data.examples import (
    MAX_HELD_OUT,
    Examples,
    Listed,
    Stream,
    at_most,
    held_out_size,
    hold_out,
)
from byolkit.errors import UserError
from byolkit.readers.columns import Column
from byolkit.readers.files import data_suffix, find_data_files
from byolkit.readers.hub import load_splits, split_files, split_rows
from byolkit.readers.labels import read_labelled
from byolkit.readers.tables import Row, read_rows
from byolkit.tokenizing import TextTokenizer, bounded_batches
from byolkit.vectors import Input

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


@dataclass
class _Source:
    name: str
    rows: Callable[[], Iterable[Row]]
    content: Callable[[], str]  # a hash; for a stream it is never asked


def load_texts(options: Any, tokenizer: TextTokenizer) -> TextData:
    """Tokenized once and memory-mapped, unless streamed. With no data named, the demo's text.

    `options` is TextDataOptions and RunOptions.
    """
    training, evaluation = _sources(options)
    if training is None:  # only evaluating
        assert evaluation is not None
        examples, notes = _evaluation_examples(evaluation, options, tokenizer)
        return TextData(examples, examples, {"evaluation": notes})

    train: Examples | Stream
    if options.streaming:
        train, held_out = _streamed(training, options, tokenizer, holds_out=evaluation is None)
        about = f"{training.name}, streamed"
    else:
        table = _tokenized(training, options, tokenizer)
        if evaluation is None:
            limits = {"max_train": options.max_train_samples, "max_eval": options.max_eval_samples}
            train, held_out = hold_out(table, **limits)
        else:
            train = at_most(table, options.max_train_samples)
        about = _describe(training.name, len(train), table)
    if evaluation is None:
        notes = f"{len(held_out):,} examples held out from the training data"
    else:
        held_out, notes = _evaluation_examples(evaluation, options, tokenizer)
    return TextData(train, held_out, {"data": about, "evaluation": notes})


def texts_to_embed(pattern: str, text_column: str | None) -> Iterator[Input]:
    column = Column(("text",), "--text_column", text_column)
    for place, (text,) in read_rows(find_data_files(pattern, "--input"), [column]):
        yield Input(place, text or None, "blank")


def _sources(options: Any) -> tuple[_Source | None, _Source | None]:
    columns = [Column(("text",), "--text_column", options.text_column)]
    if options.pair_column:
        columns.append(Column(("pair",), "--pair_column", options.pair_column))
    chosen = [options.text_column, options.pair_column]

    def from_files(pattern: str, flag: str) -> _Source:
        files = find_data_files(pattern, flag)
        formats = [data_suffix(file) for file in files]
        return _Source(
            pattern,
            lambda: read_rows(files, columns),
            lambda: digest(hash_files(files), formats, chosen),
        )

    def from_split(split: Any, name: str) -> _Source:
        return _Source(
            name,
            lambda: split_rows(split, name, columns),
            lambda: digest(hash_files(split_files(split)), len(split), chosen),
        )

    training = evaluation = None
    if name := options.dataset_name:
        splits = load_splits(name, options.dataset_config_name, streaming=options.streaming)
        training = from_split(splits[0], name)
        evaluation = None if splits[1] is None else from_split(splits[1], f"{name} (validation)")
    elif options.train_file:
        training = from_files(options.train_file, "--train_file")
    elif getattr(options, "labels_file", None) and not options.eval_file:  # only evaluating
        evaluation = _labelled_source(options)
    elif not options.eval_file:
        training = _demo_source()
    if options.eval_file:
        evaluation = from_files(options.eval_file, "--eval_file")
    return training, evaluation


def _labelled_source(options: Any) -> _Source:
    texts = [text for text, _ in read_labelled(options)[0]]
    name = options.labels_file
    return _Source(name, lambda: (Row(name, (text,)) for text in texts), lambda: digest(texts))


def _demo_source() -> _Source:
    texts = list(python_reference.sentence_sections())
    name = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own text)"
    return _Source(name, lambda: (Row(name, (text,)) for text in texts), lambda: digest(texts))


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


def _tokenized(source: _Source, options: Any, tokenizer: TextTokenizer) -> CachedTable:
    def prepare(counts: dict[str, int]) -> Iterator[dict[str, list[Any]]]:
        for examples in _examples(source.rows(), tokenizer, counts):
            yield {name: [example[name] for example in examples] for name in _SCHEMA.names}
        if not counts["tokens"]:
            raise _no_text(source)

    folder = cache_folder(options.cache_dir, "texts", source.content(), tokenizer.fingerprint)
    return cached_table(folder, _SCHEMA, prepare)


def _read(source: _Source, tokenizer: TextTokenizer, start: int, stop: int | None) -> Iterator[Any]:
    examples = itertools.chain.from_iterable(_examples(source.rows(), tokenizer, {}))
    return itertools.islice(examples, start, stop)


def _streamed(
    source: _Source, options: Any, tokenizer: TextTokenizer, *, holds_out: bool
) -> tuple[Stream, Examples]:
    """The stream and its head. The head stands for its content, and is held out if need be."""
    head = list(_read(source, tokenizer, 0, 20 * MAX_HELD_OUT))
    if not head:
        raise _no_text(source)
    start = held_out_size(len(head), options.max_eval_samples) if holds_out else 0
    stop = options.max_train_samples and start + options.max_train_samples
    held_out = head[: max(start, 1)]
    stream = Stream(lambda: _read(source, tokenizer, start, stop), digest(head, start))
    return stream, Listed(held_out, digest(held_out))


def _evaluation_examples(
    source: _Source, options: Any, tokenizer: TextTokenizer
) -> tuple[Examples, str]:
    if options.streaming and not options.eval_file:
        head = list(_read(source, tokenizer, 0, options.max_eval_samples or MAX_HELD_OUT))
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


def _no_text(source: _Source) -> UserError:
    return UserError(
        f"{source.name} holds no text: it is empty, or every row is blank. Check the file."
    )
