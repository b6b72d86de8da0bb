"""Every score of a text encoder: on held-out texts, on scored pairs, and on labelled rows."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.core.data.cache import digest
from byolkit.core.data.examples import Stream, iterate
from byolkit.core.data.order import SHUFFLE_BUFFER, DataOrder
from byolkit.core.data.randomness import Purpose, Seeds, mix
from byolkit.core.errors import UserError
from byolkit.core.paths import find_data_files
from byolkit.core.pt import to_device
from byolkit.core.pt.loaders import evaluation_loader
from byolkit.core.runs import Run
from byolkit.core.runs.checkpoints import Writer
from byolkit.core.runs.summary import Conclusion
from byolkit.evaluator import Evaluator, Outputs
from byolkit.formats.labels import as_fingerprinted
from byolkit.formats.models import base_model_name
from byolkit.jobs.text.options import RecipeOptions
from byolkit.jobs.text.recipes import metric_without_labels
from byolkit.metrics.before_after import BeforeAfter
from byolkit.metrics.correlation import spearman
from byolkit.metrics.embeddings import (
    collapse_metrics,
    describe_collapse,
    match_accuracy,
    warn_of_collapse,
)
from byolkit.metrics.labelled import LEADING
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows
from byolkit.text.corpus import TextData, TextExample
from byolkit.text.encoder import TextEncoder, load_encoder
from byolkit.text.export import export_encoder
from byolkit.text.noise import WordNoise
from byolkit.tokens.tokenizing import TextTokenizer, bounded_batches

Batch = TypeVar("Batch")

_MISPLACED_SPACES = 0.5  # of the words; with much less, every encoder finds every original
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


class ScoredPair(NamedTuple):
    first: str
    second: str
    similarity: float


class EncoderScores(Generic[Batch]):
    """Scores one run's encoder, and says what the scores mean.

    `summary`, `fingerprint` and `default_metric` are for `run.start`, and `state` is what a
    checkpoint must hold, if anything. `make_batch` makes held-out batches with both views.
    """

    def __init__(
        self,
        encoder: TextEncoder,
        data: TextData,
        order: DataOrder,
        make_batch: Callable[[list[TextExample], Seeds], Batch],
        options: RecipeOptions,
        accelerator: Accelerator,
        run: Run,
    ) -> None:
        self._encoder = encoder
        self._options = options
        self._accelerator = accelerator
        self._run = run
        self._collapse = ""
        self.summary = dict(data.summary)
        self.fingerprint = data.evaluation.fingerprint
        self.default_metric = LEADING if data.labelled else metric_without_labels(options)

        batch_size = options.per_device_eval_batch_size
        self._loader: Iterable[Batch] = evaluation_loader(
            data.evaluation, make_batch, accelerator, batch_size=batch_size
        )
        self._evaluator = Evaluator(self._loader, compute_metrics=_health, accelerator=accelerator)
        self._held_out = [example["first"] for example in iterate(data.evaluation)]
        noise = WordNoise(encoder.tokenize, _MISPLACED_SPACES, ["spacing"])  # never trained with
        self._noisy = noise(self._held_out, mix(Purpose.EVALUATION, range(len(self._held_out))))
        self._pairs = read_scored_pairs(options.sts_file) if options.sts_file else []

        self._labelled_texts = [text for text, _ in data.labelled]
        self._before_after = self._compare_labelled(data, order) if data.labelled else None
        self._base_model_scores: dict[str, float] = {}
        self.state = self._before_after if options.do_train else None
        if self._before_after and not options.do_train and encoder.origin.trained_folder:
            self._score_base_model(encoder.origin.trained_folder, self._before_after)

    def evaluate(
        self, model: nn.Module, predict: Callable[[nn.Module, Batch], Outputs], step: int
    ) -> dict[str, float]:
        """`predict` gives the embeddings `view_1` and `view_2`, and any losses, of a batch."""
        metrics = self._evaluator.evaluate(model, predict)
        copies = self._embed(self._encoder, self._noisy)
        originals = self._embed(self._encoder, self._held_out)
        metrics["eval_noisy_accuracy"] = match_accuracy(copies, originals)

        encoder = self.encoder_at(step)
        metrics |= self._score_pairs(encoder)
        if self._before_after:
            vectors = self._embed_texts(encoder, self._labelled_texts)
            if self._is_baseline(step):
                metrics |= self._before_after.score_baseline(vectors)
            else:
                metrics |= self._before_after.score(vectors)
        if self._options.do_train and step > 0:
            baseline = self._run.first_evaluation
            warn_of_collapse(metrics, baseline)
            # A masked LM that has improved is a result, unless it gives every text one vector.
            has_learned = metrics.get("eval_mlm_loss", 0) < baseline.get("eval_mlm_loss", 0)
            self._collapse = describe_collapse(metrics, baseline, only_total=has_learned)
        return metrics

    def encoder_at(self, step: int) -> TextEncoder:
        """What is scored. Before training, that is the base model as it is without this run."""
        return self._encoder.baseline if self._is_baseline(step) else self._encoder

    def first_batch(self) -> Batch:
        """Some held-out examples, on the device."""
        return to_device(next(iter(self._loader)), self._accelerator.device)

    def may_be_best(self, step: int) -> bool:
        """Whether the encoder that was just scored is fit to stand for the run."""
        awaits_interpolation = self._options.target_share and 0 < step < self._run.total_steps
        is_worse = self.state is not None and self.state.is_worse
        return not (awaits_interpolation or is_worse or self._collapse)

    def conclusion(self) -> Conclusion:
        if self._before_after:
            conclusion = self._before_after.conclusion()
            before = self._base_model_scores | dict(conclusion.before)
            return replace(conclusion, before=before, failure=self._collapse)
        if self._options.do_train and not self._collapse:
            return Conclusion(_WITHOUT_LABELS)
        return Conclusion("", failure=self._collapse)

    def _is_baseline(self, step: int) -> bool:
        return self._options.do_train and step == 0

    def _compare_labelled(self, data: TextData, order: DataOrder) -> BeforeAfter:
        """The labelled rows' scorer. They also join the summary and the fingerprint."""
        texts = self._labelled_texts
        is_training = self._options.do_train
        overlap = _count_among(texts, order, self._encoder.tokenize) if is_training else 0
        before_after = BeforeAfter([label for _, label in data.labelled], overlap, "texts", texts)
        rows = [(text, as_fingerprinted(label)) for text, label in data.labelled]
        self.fingerprint += digest(rows)
        if is_training:
            self.summary["labels"] += f"; {before_after.describe()}"
        return before_after

    def _score_base_model(self, model: Path, before_after: BeforeAfter) -> None:
        """For labels that arrive after training: the run's base model is scored as well."""

        def load(name: str) -> tuple[Tensor, Writer]:
            base_model = load_encoder(
                name,
                "its base model",
                max_seq_length=self._encoder.modules.max_seq_length,
                pooling=self._encoder.pooling,
                prompt=self._encoder.modules.prompt,
            ).baseline.to(self._accelerator.device)
            self._base_model_scores = self._score_pairs(base_model)
            self.summary["before"] = str(base_model_name(model.parent))
            export = partial(export_encoder, encoder=base_model, run=self._run, method="", data="")
            return self._embed_texts(base_model, self._labelled_texts), export

        before_after.score_baseline_of(model, load)

    def _score_pairs(self, encoder: TextEncoder) -> dict[str, float]:
        if not self._pairs:
            return {}
        first = self._embed_texts(encoder, [pair.first for pair in self._pairs])
        second = self._embed_texts(encoder, [pair.second for pair in self._pairs])
        cosines = torch.cosine_similarity(first, second).numpy()
        similarities = np.array([pair.similarity for pair in self._pairs])
        return {"eval_sts_spearman": spearman(cosines, similarities)}

    def _embed_texts(self, encoder: TextEncoder, texts: Sequence[str]) -> Tensor:
        batches = map(encoder.tokenize, bounded_batches(texts, len))
        return self._embed(encoder, list(itertools.chain.from_iterable(batches)))

    def _embed(self, encoder: TextEncoder, sequences: list[list[int]]) -> Tensor:
        batch_size = self._options.per_device_eval_batch_size
        return encoder.embed_on_all_processes(sequences, self._accelerator, batch_size)


def _health(outputs: Outputs) -> dict[str, float]:
    """What held-out texts show without labels."""
    metrics = {}
    if "mlm_loss" in outputs:
        tokens = outputs["mlm_loss_weight"]
        metrics["perplexity"] = float(((outputs["mlm_loss"] * tokens).sum() / tokens.sum()).exp())
    metrics["view_accuracy"] = match_accuracy(outputs["view_1"], outputs["view_2"])
    return metrics | collapse_metrics(outputs["view_2"])


def read_scored_pairs(pattern: str) -> list[ScoredPair]:
    """The rows of `--sts_file`."""
    pairs = []
    for row in read_rows(find_data_files(pattern, "--sts_file"), _PAIR_COLUMNS, by_position=True):
        pair = ScoredPair(*row.values)
        if not (pair.first and pair.second):
            raise UserError(f"{row.place}: a sentence is missing. Mend or remove the row.")
        pairs.append(pair)
    if len({pair.similarity for pair in pairs}) < 2:
        raise UserError(
            f"--sts_file: {pattern} needs rows of sentence1, sentence2 and score, with at least "
            "two different scores."
        )
    return pairs


def _count_among(texts: Iterable[str], order: DataOrder, tokenize: TextTokenizer) -> int:
    """How many of `texts` are training texts. Of a stream, as many count as the run can reach."""
    # A long training text was split, so texts are compared by their first piece.
    first_pieces = Counter[tuple[int, ...]]()
    for batch in bounded_batches(texts, len):
        for words in filter(None, tokenize.words(batch)):
            first_pieces[tuple(tokenize.split(words)[0])] += 1
    training = iterate(order.examples)
    if isinstance(order.examples, Stream):
        reach = order.total_steps * order.global_batch + SHUFFLE_BUFFER
        training = itertools.islice(training, reach)
    count = 0
    for example in training:
        for view in filter(None, (example["first"], example["second"])):
            count += first_pieces.pop(tuple(view), 0)
    return count
