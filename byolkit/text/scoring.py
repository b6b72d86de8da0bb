"""Every score of a text encoder that does not depend on its training losses."""

import itertools
from collections.abc import Iterable
from typing import Any

from accelerate import Accelerator

from byolkit.data.examples import Stream, iterate
from byolkit.data.order import SHUFFLE_BUFFER
from byolkit.metrics.labelled import LEADING
from byolkit.readers.labels import read_labelled
from byolkit.runs.closing import Conclusion
from byolkit.text.corpus import TextData
from byolkit.text.encoder import TextEncoder
from byolkit.text.labelled import LabelledEvaluator, demo_rows
from byolkit.text.robustness import RobustnessEvaluator
from byolkit.text.similarity import SimilarityEvaluator

_WITHOUT_LABELS = (
    "These numbers show whether training ran and whether the embeddings collapsed. They cannot "
    "show that the encoder is better for your task: for that, give a few hundred labelled texts "
    "to --labels_file."
)


class EncoderScores:
    """On noisy copies, `--sts_file` and `--labels_file`. The demo has labels of its own."""

    def __init__(
        self, data: TextData, encoder: TextEncoder, options: Any, accelerator: Accelerator
    ) -> None:
        self._encoder = encoder
        parts = encoder.tokenize, encoder.packer, options, accelerator
        self._others: list[Any] = [RobustnessEvaluator(data.evaluation, *parts)]
        if options.sts_file:
            self._others.append(SimilarityEvaluator(options.sts_file, *parts))
        self._labelled = self.state = None
        self.summary, self.fingerprint = dict(data.summary), data.evaluation.fingerprint
        # With nothing to judge by, best/ is the latest: collapse would lower BYOL's loss.
        self.default_metric = "eval_mlm_loss" if options.mlm_weight else "eval_step:max"
        if options.labels_file:
            rows, about = read_labelled(options)
        elif options.num_neighbors and not options.has_data:
            rows, about = demo_rows(data.evaluation, encoder.tokenize)
            if len({label for _, label in rows}) in (1, len(rows), 0):
                return
        else:
            return
        training = _training_examples(data, options, accelerator.num_processes)
        self._labelled = LabelledEvaluator(rows, training, encoder, options, accelerator)
        if options.do_train:
            self.state = self._labelled
            about += f"; {self._labelled.also_trained_on:,} are also training texts"
        self.summary["labels"] = about
        self.fingerprint += self._labelled.fingerprint
        self.default_metric = LEADING

    def evaluate(self, step: int) -> dict[str, float]:
        encoder, metrics = self._encoder.encoder, dict[str, float]()
        for evaluator in self._others:
            metrics |= evaluator.evaluate(encoder, self._encoder.pooler)
        return metrics | (self._labelled.evaluate(encoder, step) if self._labelled else {})

    def conclusion(self) -> Conclusion:
        if self._labelled is None:
            return Conclusion(_WITHOUT_LABELS)
        return self._labelled.conclusion() if self.state else Conclusion("")


def _training_examples(data: TextData, options: Any, processes: int) -> Iterable[dict[str, Any]]:
    """Of a stream, as many as the run can reach."""
    if not options.do_train:
        return ()
    if not isinstance(data.train, Stream):
        return iterate(data.train)
    batch = options.per_device_train_batch_size * options.gradient_accumulation_steps * processes
    return itertools.islice(iterate(data.train), options.max_steps * batch + SHUFFLE_BUFFER)
