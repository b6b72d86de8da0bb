"""How well classify.py's classifier does on the held-out rows, before and after fine-tuning."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.functional import normalize

from byolkit.core.runs import Run
from byolkit.core.runs.summary import Conclusion
from byolkit.embedding.classifier import Classifier
from byolkit.jobs.finetune.data import Example, FinetuningData, multi_hot
from byolkit.jobs.finetune.options import FinetuningOptions
from byolkit.metrics.before_after import PairedComparison
from byolkit.metrics.embeddings import collapse_metrics, describe_collapse
from byolkit.metrics.labelled import ExampleScores
from byolkit.text.encoder import TextEncoder

_NOTHING_HELD_OUT = (
    "No labelled row could be held out, so nothing shows whether the encoder is better. Label more."
)


class HeldOutScores:
    """Fits a classifier on the anchors' embeddings, and scores it on the held-out rows."""

    def __init__(
        self,
        encoder: TextEncoder,
        data: FinetuningData,
        options: FinetuningOptions,
        accelerator: Accelerator,
        run: Run,
    ) -> None:
        self._encoder = encoder
        self._data = data
        self._options = options
        self._accelerator = accelerator
        self._run = run
        self._metric = "eval_example_f1" if options.multi_label else "eval_accuracy"
        self._collapse = ""
        self.anchor_targets = multi_hot(data.anchors, len(data.classes))
        self.comparison = PairedComparison(self._metric)  # a checkpoint holds its baseline

    @property
    def may_be_best(self) -> bool:
        return not (self._collapse or self.comparison.is_worse)

    def embed(self, examples: Sequence[Example], encoder: TextEncoder | None = None) -> Tensor:
        """Unit vectors of the examples' openings, of shape (examples, size), on the CPU."""
        encoder = encoder or self._encoder
        tokenize = encoder.tokenize
        length = self._options.crop_length
        sequences = [tokenize.cut(tokenize.unframed(row.ids)[:length]) for row in examples]
        batch_size = self._options.per_device_eval_batch_size
        vectors = encoder.embed_on_all_processes(sequences, self._accelerator, batch_size)
        return normalize(vectors.nan_to_num(0, 0, 0))

    def fit_classifier(self, anchor_vectors: Tensor) -> Classifier:
        return Classifier.fit(
            self._data.classes,
            anchor_vectors.cpu().numpy(),
            self.anchor_targets.numpy(),
            multi_label=self._options.multi_label,
        )

    def evaluate(self, anchor_vectors: Tensor, step: int) -> dict[str, float]:
        metrics = {}
        vectors = anchor_vectors
        is_baseline = self._options.do_train and step == 0
        if self._data.held_out:
            held_out = self.embed(self._data.held_out)
            scores = {self._metric: self._score(self.fit_classifier(anchor_vectors), held_out)}
            record = self.comparison.record_baseline if is_baseline else self.comparison.record
            metrics = record(scores)
            vectors = torch.cat([anchor_vectors, held_out])
        # The rank tells nothing here: two classes are meant to end on one line.
        metrics["eval_spread"] = collapse_metrics(vectors).get("spread", 1.0)
        if self._options.do_train and not is_baseline:
            self._collapse = describe_collapse(metrics, self._run.first_evaluation)
        return metrics

    def conclusion(self) -> Conclusion:
        if not self._data.held_out:
            return Conclusion(_NOTHING_HELD_OUT, failure=self._collapse)
        return replace(self.comparison.conclusion(), failure=self._collapse)

    def _score(self, classifier: Classifier, vectors: Tensor) -> ExampleScores:
        """Each row's F1 between its given and true labels. With one label, that is 0 or 1."""
        num_classes = len(self._data.classes)
        truth = multi_hot(self._data.held_out, num_classes + 1).numpy()
        threshold = 0.5 if self._options.multi_label else 0.0
        given = classifier.decide(classifier.scores(vectors.numpy()), threshold)
        hits = (given * truth[:, :num_classes]).sum(1)
        sizes = given.sum(1) + truth.sum(1)
        return np.where(sizes > 0, 2 * hits / np.maximum(sizes, 1), 1).astype(np.float32)[None]
