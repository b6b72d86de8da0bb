"""From files, a Hugging Face dataset or the demo's text to tokenized examples."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypedDict

import pyarrow as pa

from byolkit.core.console import counted, say
from byolkit.core.data.cache import (
    Batches,
    CachedTable,
    cache_folder,
    cached_table,
    digest,
    hash_sample,
)
from byolkit.core.data.examples import (
    MAX_HELD_OUT,
    ExampleList,
    Examples,
    Stream,
    at_most,
    held_out_size,
    hold_out,
    iterate,
)
from byolkit.core.errors import UserError
from byolkit.core.options import fill
from byolkit.formats.trained_rows import text_hash
from byolkit.readers import python_reference
from byolkit.readers.columns import TEXT, Column
from byolkit.readers.inputs import Input
from byolkit.readers.labels import Rows, read_labels, rows_to_score
from byolkit.readers.sources import Source, dataset_sources, file_source
from byolkit.readers.tables import Row
from byolkit.text.options import TextDataOptions
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_SCHEMA = pa.schema({"first": pa.list_(pa.int32()), "second": pa.list_(pa.int32())})
_COUNTED = {
    "blank": "blank rows skipped",
    "split": "long texts split",
    "cut": "long pairs cut",
    "single": "rows without a second text",
}
_SAMPLED_ROWS = 5000
_HELD_OUT_RATIO = 20  # a stream's head is so many times as long as the most that is held out


class TextExample(TypedDict):
    """Token ids, with the model's special tokens."""

    first: list[int]
    second: list[int] | None  # a pair's other text


TextExamples = Examples[list[TextExample]]


class CorpusStats(NamedTuple):
    examples: int
    mean_tokens: float


@dataclass
class TextData:
    """A run's examples, and the lines of its summary that describe them."""

    train: TextExamples | Stream[TextExample]
    evaluation: TextExamples
    summary: dict[str, str]
    labelled: Rows = field(default_factory=list)  # only ever scored

    @property
    def amount(self) -> str:
        """For a model's card, which names no file."""
        return "a stream" if isinstance(self.train, Stream) else f"{len(self.train):,} texts"


class Corpus:
    """The texts that the options name. With none, the demo's."""

    def __init__(self, options: TextDataOptions) -> None:
        self._options = options
        self._label_rows: list[Input] = []
        labelled = Rows()
        if name := options.labels_file:
            self._label_rows = read_labels(
                name,
                text_column=options.text_column,
                label_column=options.label_column,
                exact=options.exact_labels,
                has_corpus=options.has_data,
            )
            labelled, _ = rows_to_score(self._label_rows, name)  # it refuses too few, early
        self._training = file_source(options.train_file, "--train_file")
        self._evaluation = file_source(options.eval_file, "--eval_file")
        if options.dataset_name:
            self._training, validation = dataset_sources(
                options.dataset_name, options.dataset_config_name, streaming=options.streaming
            )
            self._evaluation = self._evaluation or validation
        if name and not options.has_data:  # only evaluating, and a few show the health
            self._options = fill(options, max_eval_samples=128)
            self._evaluation = Source(name, texts=[text for text, _ in labelled])
        elif not options.has_data:
            name = f"a demo on {python_reference.DESCRIPTION} (give --train_file to use your own)"
            self._training = Source(name, texts=list(python_reference.sentence_sections()))

    def first_texts(self) -> list[str]:
        """Enough to tell which model can read them."""
        source = self._training or self._evaluation
        assert source is not None
        return [row.values[0] for row in itertools.islice(self._rows(source), _SAMPLED_ROWS)]

    def measure(self, tokenizer: TextTokenizer) -> CorpusStats:
        """The number of examples, and their mean length. A stream's head stands for it."""
        source = self._training or self._evaluation
        assert source is not None
        if self._options.streaming:
            head = self._head(source, tokenizer, _HELD_OUT_RATIO * MAX_HELD_OUT)
            tokens = sum(len(example["first"]) for example in head)
            return CorpusStats(len(head), tokens / len(head))
        table = self._tokenized(source, tokenizer)
        return CorpusStats(len(table), table.counts["tokens"] / len(table))

    def load(
        self,
        tokenizer: TextTokenizer,
        *,
        held_out: int | None = None,
        label_demo: bool = False,
        trained_rows: Collection[str] = (),
    ) -> TextData:
        """Tokenized once and memory-mapped, unless streamed.

        `held_out` limits the held-out examples if --max_eval_samples does not. With `label_demo`,
        the demo's held-out sentences get labels, so that it can show a before/after evaluation.
        Labelled rows whose hash is in `trained_rows` are not scored.
        """
        self._options = fill(self._options, max_eval_samples=held_out)
        data = self._split(tokenizer)
        data.labelled, about = self._labelled_rows(trained_rows)
        if label_demo and not (self._options.has_data or about):
            data.labelled, about = _demo_rows(data.evaluation, tokenizer)
        if data.labelled:
            data.summary["labels"] = about
        return data

    def _labelled_rows(self, trained_rows: Collection[str]) -> tuple[Rows, str]:
        """The rows to score, and the summary's line about them."""
        name = self._options.labels_file
        if not name:
            return [], ""
        rows = [row for row in self._label_rows if text_hash(row.content or "") not in trained_rows]
        if left_out := len(self._label_rows) - len(rows):
            say(f"{counted(left_out, 'row')} of {name} trained the encoder, and cannot score it.")
        return rows_to_score(rows, name)

    def _split(self, tokenizer: TextTokenizer) -> TextData:
        options = self._options
        training = self._training
        given = None
        notes = ""
        if self._evaluation:
            given, notes = self._evaluation_examples(self._evaluation, tokenizer)
        if training is None:
            assert given is not None
            return TextData(given, given, {"evaluation": notes})
        train: TextExamples | Stream[TextExample]
        if options.streaming:
            train, head = self._streamed(training, tokenizer, holds_out=given is None)
            held_out = given or head
            about = f"{training.name}, streamed"
        else:
            table = self._tokenized(training, tokenizer)
            train, held_out = hold_out(
                table, given, max_train=options.max_train_samples, max_eval=options.max_eval_samples
            )
            about = _describe(training.name, len(train), table)
        notes = notes or f"{len(held_out):,} examples held out from the training data"
        return TextData(train, held_out, {"data": about, "evaluation": notes})

    def _rows(self, source: Source) -> Iterator[Row]:
        columns = [TEXT.named(self._options.text_column)]
        if self._options.pair_column:
            columns.append(Column(("pair",), "--pair_column", self._options.pair_column))
        return source.rows(columns)

    def _tokenized(self, source: Source, tokenizer: TextTokenizer) -> CachedTable:
        def prepare(counts: dict[str, int]) -> Batches:
            for examples in _examples(self._rows(source), tokenizer, counts):
                yield [(example["first"], example["second"]) for example in examples]
            if not counts["tokens"]:
                raise _no_text(source)

        options = self._options
        key = source.content(), options.text_column_key, options.pair_column, tokenizer.fingerprint
        return cached_table(cache_folder(options.cache_dir, "texts", *key), _SCHEMA, prepare)

    def _read(
        self, source: Source, tokenizer: TextTokenizer, start: int, stop: int | None
    ) -> Iterator[TextExample]:
        examples = itertools.chain.from_iterable(_examples(self._rows(source), tokenizer, {}))
        return itertools.islice(examples, start, stop)

    def _head(self, source: Source, tokenizer: TextTokenizer, count: int) -> list[TextExample]:
        if head := list(self._read(source, tokenizer, 0, count)):
            return head
        raise _no_text(source)

    def _streamed(
        self, source: Source, tokenizer: TextTokenizer, *, holds_out: bool
    ) -> tuple[Stream[TextExample], TextExamples]:
        """The stream and its head. The head stands for its content, and is held out if need be."""
        options = self._options
        head = self._head(source, tokenizer, _HELD_OUT_RATIO * MAX_HELD_OUT)
        start = held_out_size(len(head), options.max_eval_samples) if holds_out else 0
        stop = options.max_train_samples and start + options.max_train_samples
        held_out = head[: max(start, 1)]
        files = hash_sample(source.files) if source.files else ""
        stream = Stream(
            lambda: self._read(source, tokenizer, start, stop), digest(head, start), files
        )
        return stream, ExampleList(held_out, digest(held_out))

    def _evaluation_examples(
        self, source: Source, tokenizer: TextTokenizer
    ) -> tuple[TextExamples, str]:
        most = self._options.max_eval_samples
        if self._options.streaming and not self._options.eval_file:
            head = self._head(source, tokenizer, most or MAX_HELD_OUT)
            return ExampleList(
                head, digest(head)
            ), f"{source.name}: the first {len(head):,} examples"
        table = self._tokenized(source, tokenizer)
        examples = at_most(table, most)
        return examples, _describe(source.name, len(examples), table)


def _examples(
    rows: Iterable[Row], tokenizer: TextTokenizer, counts: dict[str, int]
) -> Iterator[list[TextExample]]:
    """Batches of examples. `counts` is kept up to date with what happened to the rows."""
    counts.update(dict.fromkeys([*_COUNTED, "tokens"], 0))
    texts = (row.values for row in rows)
    for batch in bounded_batches(texts, lambda row: sum(map(len, row))):
        columns = [tokenizer.words(column) for column in zip(*batch, strict=True)]
        examples: list[TextExample] = []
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


def _demo_rows(held_out: TextExamples, tokenize: TextTokenizer) -> tuple[Rows, str]:
    """The demo's held-out sentences, each labelled with the section that it stands in."""
    held_out_ids = {tuple(example["first"]) for example in iterate(held_out)}
    sections = python_reference.sentence_sections()
    found = zip(sections.items(), tokenize(list(sections)), strict=True)
    rows = [row for row, ids in found if tuple(ids) in held_out_ids]
    classes = len({section for _, section in rows})
    about = f"{len(rows):,} held-out sentences, labelled with their {classes} sections"
    return rows if 1 < classes < len(rows) else [], about


def _describe(name: str, used: int, table: CachedTable) -> str:
    amount = f"{used:,}" if used == len(table) else f"{used:,} of {len(table):,}"
    notes = [f"{table.counts[key]:,} {what}" for key, what in _COUNTED.items() if table.counts[key]]
    mean_length = table.counts["tokens"] / len(table)
    return "; ".join([f"{name}: {amount} examples, {mean_length:.0f} tokens on average", *notes])


def _no_text(source: Source) -> UserError:
    return UserError(
        f"{source.name} holds no text: it is empty, or every row is blank. Check the file."
    )
