"""Every score of a text encoder: on held-out texts, on scored pairs, and on labelled rows."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.core.console import warn
from byolkit.core.data.cache import digest
from byolkit.core.data.examples import ExampleList, Stream, iterate
from byolkit.core.data.order import SHUFFLE_BUFFER, DataOrder
from byolkit.core.data.randomness import Purpose, mix
from byolkit.core.errors import UserError
from byolkit.core.paths import find_data_files
from byolkit.core.pt.loaders import MakeBatch, evaluation_loader
from byolkit.core.runs.summary import Conclusion, Reevaluation
from byolkit.evaluator import Evaluator
from byolkit.formats.labels import as_fingerprinted
from byolkit.formats.models import base_model_folder, base_model_name
from byolkit.metrics.before_after import BeforeAfter
from byolkit.metrics.correlation import spearman
from byolkit.metrics.embeddings import collapse_metrics, match_accuracy
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows
from byolkit.text.corpus import TextData
from byolkit.text.encoder import TextEncoder, load_encoder
from byolkit.text.noise import WordNoise
from byolkit.text.options import TextOptions
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

_MISPLACED_SPACES = 0.5  # with much less, every encoder finds every original
_PAIR_COLUMNS = (
    Column(("sentence1", "text1", "sent1", "sentence_a", "text_a", "s1")),
    Column(("sentence2", "text2", "sent2", "sentence_b", "text_b", "s2")),
    Column(
        ("score", "similarity_score", "similarity", "relatedness_score", "label"), kind="number"
    ),
)
_WITHOUT_LABELS = (
    "These numbers show whether training ran and whether the embeddings collapsed. They cannot "
    "show that the encoder is better for your task. For that, label a few hundred texts, and run "
    "this command again with --do_train false --labels_file FILE."
)


class EncoderScores:
    """`state` is what a checkpoint must hold, if anything."""

    def __init__(
        self,
        data: TextData,
        order: DataOrder,
        make_batch: MakeBatch[Any],
        encoder: TextEncoder,
        options: TextOptions,
        accelerator: Accelerator,
        export: Callable[..., None],
    ) -> None:
        self._export = export
        self._encoder, self._accelerator, self._is_training = encoder, accelerator, options.do_train
        self._loader = partial(evaluation_loader, batch_size=options.per_device_eval_batch_size)
        self.summary, self.fingerprint = dict(data.summary), data.evaluation.fingerprint
        batches = self._loader(data.evaluation, make_batch, accelerator)
        self._evaluator = Evaluator(batches, compute_metrics=_health, accelerator=accelerator)
        self._held_out = [example["first"] for example in iterate(data.evaluation)]
        noise = WordNoise(encoder.tokenize, _MISPLACED_SPACES, ["spacing"])  # never trained with
        self._noisy = noise(self._held_out, mix(Purpose.EVALUATION, range(len(self._held_out))))
        self._pairs = read_scored_pairs(options.sts_file) if options.sts_file else []
        self._texts, labels = [row[0] for row in data.labelled], [row[1] for row in data.labelled]
        self.before_after = self.state = None
        self._before: dict[str, float] = {}
        if not labels:
            return
        seen = _count_among(self._texts, order, encoder.tokenize) if options.do_train else 0
        self.before_after = BeforeAfter(labels, seen, "texts", self._texts)
        self.fingerprint += digest([(text, as_fingerprinted(own)) for text, own in data.labelled])
        if options.do_train:
            self.state = self.before_after
            self.summary["labels"] += f"; {self.before_after.describe()}"
        elif encoder.adapted_in and base_model_name(encoder.adapted_in.parent):
            self._compare_with_start(encoder.adapted_in, self.before_after)

    def evaluate(self, model: nn.Module, predict: Any, step: int) -> dict[str, float]:
        """`predict` gives `view_1`, `view_2` and any losses of a held-out batch."""
        metrics = self._evaluator.evaluate(model, predict)
        copies, originals = (self._embed(self._encoder, s) for s in (self._noisy, self._held_out))
        metrics["eval_noisy_accuracy"] = match_accuracy(copies, originals)
        return metrics | self._score(self.scored(step), is_start=self._is_training and step == 0)

    def scored(self, step: int) -> TextEncoder:
        """Before training, that is the start as its user would have had it without this run."""
        return self._encoder.untouched if self._is_training and step == 0 else self._encoder

    @property
    def is_worse(self) -> bool:
        return self.state is not None and self.state.is_worse

    def conclusion(self) -> Conclusion:
        if self.before_after:
            return replace(self.before_after.conclusion(), before=self._before)
        return Conclusion(_WITHOUT_LABELS * self._is_training)

    def _compare_with_start(self, model: Path, before_after: BeforeAfter) -> None:
        """For labels that arrive after training: the run's start is scored as well."""
        own = {key: self._encoder.settings[key] for key in ("max_seq_length", "pooling", "prompt")}
        try:
            start = load_encoder(str(base_model_folder(model.parent)), "its start", **own).untouched
        except UserError as error:
            warn(f"there is no score from before training: {error}")
            return
        self._before = self._score(start.to(self._accelerator.device), is_start=True)
        self.summary["before"] = str(base_model_name(model.parent))
        before_after._reevaluation = Reevaluation(model, partial(self._export, encoder=start))

    def _score(self, encoder: TextEncoder, *, is_start: bool) -> dict[str, float]:
        def embed(texts: Sequence[str]) -> Tensor:
            parts = map(encoder.tokenize, bounded_batches(texts, len))
            return self._embed(encoder, list(itertools.chain.from_iterable(parts)))

        metrics = {}
        if self._pairs:
            first, second, scores = zip(*self._pairs, strict=True)
            cosines = torch.cosine_similarity(embed(first), embed(second))
            metrics["eval_sts_spearman"] = spearman(cosines.numpy(), np.array(scores))
        if self.before_after:
            score = self.before_after.score_baseline if is_start else self.before_after.score
            metrics |= score(embed(self._texts))
        return metrics

    def _embed(self, encoder: TextEncoder, sequences: list[list[int]]) -> Tensor:
        batch = ExampleList(sequences, ""), lambda ids, _: encoder.packer(ids)
        loader = self._loader(*batch, self._accelerator)
        evaluator = Evaluator(loader, accelerator=self._accelerator)
        outputs = evaluator.outputs(encoder.encoder, lambda _, t: {"vectors": encoder.vectors(t)})
        return outputs["vectors"]


def _health(outputs: dict[str, Tensor]) -> dict[str, float]:
    metrics = {}
    if (weights := outputs.get("mlm_loss_weight")) is not None:
        metrics["perplexity"] = float(((outputs["mlm_loss"] * weights).sum() / weights.sum()).exp())
    metrics["view_accuracy"] = match_accuracy(outputs["view_1"], outputs["view_2"])
    return metrics | collapse_metrics(outputs["view_2"])


def read_scored_pairs(pattern: str) -> list[tuple[str, str, float]]:
    pairs = []
    for row in read_rows(find_data_files(pattern, "--sts_file"), _PAIR_COLUMNS, by_position=True):
        if not all(row.values[:2]):
            raise UserError(f"{row.place}: a sentence is missing. Mend or remove the row.")
        pairs.append(row.values)
    if len({score for _, _, score in pairs}) < 2:
        raise UserError(
            f"--sts_file: {pattern} needs rows of sentence1, sentence2 and score, with at least "
            "two different scores."
        )
    return pairs


def _count_among(texts: Iterable[str], order: DataOrder, tokenize: TextTokenizer) -> int:
    """How many of `texts` are training texts. Of a stream, as many count as the run can reach."""
    openings = Counter[tuple[int, ...]]()
    for some in bounded_batches(texts, len):
        openings.update(tuple(s[0]) for s in map(tokenize.split, tokenize.words(some)) if s)
    training = iterate(order.examples)
    if isinstance(order.examples, Stream):
        reach = order.total_steps * order.global_batch + SHUFFLE_BUFFER
        training = itertools.islice(training, reach)
    views = (tuple(view) for example in training for view in example.values() if view)
    return sum(openings.pop(view, 0) for view in views)
