"""The tokenized examples of a fine-tuning run."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from byolkit.core.console import counted, listing
from byolkit.core.data.cache import digest
from byolkit.core.data.examples import ExampleList
from byolkit.jobs.finetune.rows import MAX_SCORED_ROWS, LabelledText
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_MAX_REPEATS = 8  # of a rare class's row in an epoch; more would only learn it by heart


class Example(NamedTuple):
    ids: list[int]
    classes: tuple[int, ...]  # places in `FinetuningData.classes`


class FinetuningData:
    """Labelled and unlabelled texts as token ids.

    - `train` has each training row once, and `balanced` repeats those of rare classes.
    - `anchors` are the training rows that a classifier is fitted on: all, or a sample.
    - `held_out` is only scored. A class that no training row has comes after the others.
    """

    def __init__(
        self,
        train: Sequence[LabelledText],
        held_out: Sequence[LabelledText],
        corpus: Sequence[str],
        tokenize: TextTokenizer,
        crop_length: int,
    ) -> None:
        self.classes = sorted({label for row in train for label in row.labels})
        self._places = {name: place for place, name in enumerate(self.classes)}
        self.train = self._examples(train, tokenize)
        self.held_out = self._examples(held_out, tokenize)
        self.corpus = _tokenized(corpus, tokenize)
        self.train_keys = [row.key for row in train]

        sizes = Counter(place for example in self.train for place in example.classes)
        fingerprint = digest(self.classes, self.train, self.corpus)
        self.balanced = ExampleList(_balanced(self.train, sizes), fingerprint)
        self.anchors = _with_every_class(self.train, MAX_SCORED_ROWS)
        longest = crop_length + len(tokenize.prefix) + len(tokenize.suffix)
        self.mean_tokens = float(np.mean([min(len(row.ids), longest) for row in self.train]))

    def summary(self) -> dict[str, str]:
        classes = f"{len(self.classes):,} classes ({listing(self.classes)})"
        lines = {"labels": f"{counted(len(self.train), 'row')} to train on, in {classes}"}
        if self.corpus:
            lines["corpus"] = f"{counted(len(self.corpus), 'text')} to pseudo-label"
        lines["evaluation"] = f"{counted(len(self.held_out), 'labelled row')}, never trained on"
        return lines

    def _examples(self, rows: Sequence[LabelledText], tokenize: TextTokenizer) -> list[Example]:
        unknown = len(self.classes)
        sequences = _tokenized([row.text for row in rows], tokenize)
        return [
            Example(ids, tuple(self._places.get(label, unknown) for label in row.labels))
            for ids, row in zip(sequences, rows, strict=True)
        ]


def multi_hot(examples: Sequence[Example], num_classes: int) -> Tensor:
    """(examples, classes): 1 for each of an example's classes."""
    targets = torch.zeros(len(examples), num_classes)
    for row, example in zip(targets, examples, strict=True):
        row[list(example.classes)] = 1
    return targets


def _tokenized(texts: Sequence[str], tokenize: TextTokenizer) -> list[list[int]]:
    return [ids for batch in bounded_batches(texts, len) for ids in tokenize(batch)]


def _balanced(examples: list[Example], sizes: Counter[int]) -> list[Example]:
    """Rows of rare classes are repeated. With several labels a row, no repeats would balance."""
    if any(len(example.classes) > 1 for example in examples):
        return examples
    largest = max(sizes.values())
    balanced = []
    for example in examples:
        repeats = round(largest / sizes[example.classes[0]]) if example.classes else 1
        for _ in range(min(repeats, _MAX_REPEATS)):
            balanced.append(example)
    return balanced


def _with_every_class(examples: list[Example], limit: int) -> list[Example]:
    """The first `limit` examples, and then the first of each class that those lack."""
    chosen = examples[:limit]
    seen = {place for example in chosen for place in example.classes}
    for example in examples[limit:]:
        if not seen.issuperset(example.classes):
            chosen.append(example)
            seen.update(example.classes)
    return chosen
