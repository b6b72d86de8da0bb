"""Token classification: a tag for each word, learned on the word's first sub-word."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

from scipy.special import softmax
from tokenizers import Tokenizer

from byolkit.core.console import listing, warn
from byolkit.core.errors import UserError
from byolkit.core.paths import data_suffix
from byolkit.jobs.tf.tasks.base import Example, Logits, Prediction, Task, Window, constant_class
from byolkit.metrics.entities import entity_metrics, tag_scheme
from byolkit.readers.columns import Column
from byolkit.readers.conll import read_conll
from byolkit.readers.sources import Source
from byolkit.readers.tables import JSON_SUFFIXES, Row, read_rows

Tagged = Example[list[str]]

_WORDS = Column(("tokens", "words", "text"), "--text_column", kind="any")
_TAGS = Column(
    ("ner_tags", "tags", "labels", "ner", "label"), "--label_column", kind="any", required=False
)


class TokenClassification(Task[list[str]]):
    def read(self, source: Source, *, needs_labels: bool = True) -> Iterable[Tagged]:
        for place, (words, tags) in self._rows(source):
            if not isinstance(words, list) or not isinstance(tags, list | None):
                raise UserError(f'{place}: write lists, as in {{"tokens": ["Hi"], "tags": ["O"]}}.')
            if tags is not None and len(tags) != len(words):
                raise UserError(f"{place}: {len(words)} words and {len(tags)} tags. Give one each.")
            if words or not needs_labels:
                labels = [self._named(str(tag), place) for tag in tags] if tags else None
                yield Example(place, tuple(map(str, words)), labels)

    def _rows(self, source: Source) -> Iterator[Row]:
        [words] = _WORDS.named(self.options.text_column).parts()
        tags = _TAGS.named(self.options.label_column)
        if source.split is not None:
            yield from source.rows([words, tags])
        for path in source.files:
            if data_suffix(path) in (*JSON_SUFFIXES, ".parquet"):
                yield from read_rows([path], [words, tags])
            else:
                yield from read_conll(path, words.position, tags.position)

    def learn_labels(self, parts: Sequence[list[Tagged]], known: Sequence[str]) -> None:
        self._choose_labels({tag for example in parts[0] for tag in example.label or ()}, known)
        try:
            scheme = tag_scheme(self.labels)
        except ValueError as error:
            raise UserError(
                f"the tag {error.args[0][:40]!r} does not mark an entity's place as the others do. "
                "Write each tag as O, or in the form B-TYPE, I-TYPE, M-TYPE, E-TYPE or S-TYPE."
            ) from None
        if scheme is None:
            self.leading_metric = "accuracy"
            warn(
                f"the tags ({listing(self.labels)}) mark no entity's start, so there is accuracy "
                "and no F1. For F1, write them as O, B-TYPE and I-TYPE, or give --label_names."
            )

    def windows(self, example: Tagged, tokenizer: Tokenizer) -> list[Window]:
        """The words are joined by spaces, as running text is. A long sentence gets more windows."""
        tokenizer.enable_truncation(self.options.max_seq_length)
        first = tokenizer.encode(" ".join(example.inputs))
        word_ends = list(itertools.accumulate(len(word) + 1 for word in example.inputs))
        numbers = self._numbers(example)
        windows = []
        latest = -1  # the last word that a token has begun, in any window
        for encoding in [first, *first.overflowing]:
            words: list[int | None] = []
            for (start, stop), side in zip(encoding.offsets, encoding.sequence_ids, strict=True):
                word = bisect.bisect_right(word_ends, max(start, stop - 1))
                begins_word = side is not None and latest < word < len(word_ends)
                words.append(word if begins_word else None)
                latest = word if begins_word else latest
            labels = [float(numbers[w]) if numbers and w is not None else 0.0 for w in words]
            weights = [1.0 if numbers and word is not None else 0.0 for word in words]
            windows.append(Window(encoding.ids, encoding.type_ids, labels, weights, words=words))
        return windows

    def predict(self, example: Tagged, windows: list[Window], logits: list[Logits]) -> Prediction:
        # A word that the tokenizer drops, such as a lone control character, is outside any entity.
        outside = "O" if "O" in self.labels else self.labels[0]
        labels = [outside] * len(example.inputs)
        scores = [0.0] * len(example.inputs)
        for window, window_logits in zip(windows, logits, strict=True):
            padded_probabilities = softmax(window_logits, axis=-1)
            for word, probabilities in zip(window.words, padded_probabilities, strict=False):
                if word is not None:
                    labels[word] = self.labels[probabilities.argmax()]
                    scores[word] = float(probabilities.max())
        return {"tokens": list(example.inputs), "labels": labels, "scores": scores}

    def metrics(self, examples: list[Tagged], predictions: list[Prediction]) -> dict[str, float]:
        predicted = [prediction["labels"] for prediction in predictions]
        return entity_metrics(predicted, list(map(self._tags, examples)), self.labels)

    def constant_answer(self, examples: list[Tagged], predictions: list[Prediction]) -> str | None:
        predicted = [tag for prediction in predictions for tag in prediction["labels"]]
        true = [tag for example in examples for tag in self._tags(example)]
        return constant_class(predicted, true)

    def _numbers(self, example: Tagged) -> list[int]:
        return [self.label_number(tag, example.place) for tag in example.label or ()]

    def _tags(self, example: Tagged) -> list[str]:
        """The true tags under the model's names."""
        return [self.labels[number] for number in self._numbers(example)]
