"""Every score of a text encoder that does not depend on its training losses."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any, Protocol

from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.data import python_reference
from byolkit.data.cache import digest
from byolkit.data.examples import Examples, Listed, Stream, iterate
from byolkit.data.order import SHUFFLE_BUFFER, DataOrder
from byolkit.data.tokenizing import TextTokenizer, bounded_batches
from byolkit.encoders.packed import PackedTexts, encode
from byolkit.encoders.proof import Proof
from byolkit.evaluator import Evaluator
from byolkit.metrics.labelled import LEADING
from byolkit.pt.loaders import evaluation_loader
from byolkit.readers.labels import Rows, labelled_columns, read_labelled
from byolkit.runs.closing import Conclusion
from byolkit.text.corpus import TextData
from byolkit.text.encoder import TextEncoder
from byolkit.text.robustness import RobustnessEvaluator
from byolkit.text.similarity import SimilarityEvaluator

_WITHOUT_LABELS = (
    "These numbers show whether training ran and whether the embeddings collapsed. They cannot "
    "show that the encoder is better for your task: for that, give a few hundred labelled texts "
    "to --labels_file."
)


class _Settings(Protocol):
    do_train: bool
    per_device_eval_batch_size: int
    labels_file: str | None
    text_column: str | None
    label_column: str | None
    sts_file: str | None
    mlm_weight: float
    num_neighbors: int

    @property
    def has_data(self) -> bool: ...


class EncoderScores:
    """On noisy copies, `--sts_file` and `--labels_file`. The demo has labels of its own."""

    def __init__(
        self,
        data: TextData,
        order: DataOrder,
        encoder: TextEncoder,
        options: _Settings,
        accelerator: Accelerator,
    ) -> None:
        self._encoder, tokenize = encoder, encoder.tokenize
        parts = tokenize, encoder.packer, options, accelerator
        self._others: list[Any] = [RobustnessEvaluator(data.evaluation, *parts)]
        if options.sts_file:
            self._others.append(SimilarityEvaluator(options.sts_file, *parts))
        self._proof = self.state = None
        self.summary, self.fingerprint = dict(data.summary), data.evaluation.fingerprint
        # With nothing to judge by, best/ is the latest: collapse would lower BYOL's loss.
        self.default_metric = "eval_mlm_loss" if options.mlm_weight else "eval_step:max"
        if options.labels_file:
            columns = labelled_columns(options.text_column, options.label_column)
            rows, about = read_labelled(options.labels_file, columns)
        elif options.num_neighbors and not options.has_data:
            rows, about = _demo_rows(data.evaluation, tokenize)
            if len({label for _, label in rows}) in (1, len(rows), 0):
                return
        else:
            return
        texts, labels = zip(*rows, strict=True)
        also_trained_on = _count_among(texts, order, tokenize) if options.do_train else 0
        self._proof = Proof(labels, also_trained_on, "texts")
        if options.do_train:
            self.state, about = self._proof, f"{about}; {self._proof.describe()}"
        self.summary["labels"], self.default_metric = about, LEADING
        self.fingerprint += digest(rows)
        ids = Listed([ids for some in bounded_batches(texts, len) for ids in tokenize(some)], "")
        loader = evaluation_loader(ids, lambda ids, _: encoder.packer(ids), options, accelerator)
        self._labelled = Evaluator(loader, accelerator=accelerator)

    def evaluate(self, step: int) -> dict[str, float]:
        encoder, pooler = self._encoder.encoder, self._encoder.pooler

        def embed(encoder: nn.Module, texts: PackedTexts) -> dict[str, Tensor]:
            return {"vectors": pooler.finished(pooler(encode(encoder, texts), texts))}

        metrics: dict[str, float] = {}
        for evaluator in self._others:
            metrics |= evaluator.evaluate(encoder, pooler)
        if self._proof:
            metrics |= self._proof.score(self._labelled.outputs(encoder, embed)["vectors"], step)
        return metrics

    def conclusion(self) -> Conclusion:
        if self.state:
            return self.state.conclusion()
        return Conclusion("" if self._proof else _WITHOUT_LABELS)


def _demo_rows(held_out: Examples, tokenize: TextTokenizer) -> tuple[Rows, str]:
    """The demo's held-out sentences, each labelled with the section that it stands in."""
    wanted = {tuple(example["first"]) for example in iterate(held_out)}
    sections = python_reference.sentence_sections()
    found = zip(sections.items(), tokenize(list(sections)), strict=True)
    rows = [row for row, ids in found if tuple(ids) in wanted]
    classes = len({section for _, section in rows})
    return rows, f"{len(rows):,} held-out sentences, labelled with their {classes} sections"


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
