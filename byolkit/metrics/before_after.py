"""The before/after evaluation: whether training made an encoder better on labelled examples."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from byolkit.core.console import warn
from byolkit.core.errors import UserError
from byolkit.core.runs.checkpoints import Writer
from byolkit.core.runs.summary import Conclusion, Reevaluation
from byolkit.formats.models import base_model_folder, base_model_name
from byolkit.metrics import labelled


class PairedComparison:
    """Scores for each example, before and after training, and a verdict on their change.

    `leading` names the metric that decides the verdict. The state is the baseline's scores.
    """

    def __init__(self, leading: str) -> None:
        self._leading = leading
        self._before: dict[str, labelled.ExampleScores] = {}
        self._latest: dict[str, labelled.ExampleScores] = {}

    def record(self, scores: dict[str, labelled.ExampleScores]) -> dict[str, float]:
        """Take the latest encoder's scores, and return each metric's mean."""
        self._latest = scores
        return labelled.scores(scores)

    def record_baseline(self, scores: dict[str, labelled.ExampleScores]) -> dict[str, float]:
        """The same for the base model, with which later encoders are compared."""
        self._before = scores
        return self.record(scores)

    @property
    def is_worse(self) -> bool:
        """Whether the latest scores are clearly worse than the baseline's."""
        return self._latest is not self._before and self.conclusion().verdict == "worse"

    def conclusion(self) -> Conclusion:
        if not self._before:  # an encoder that is only scored has no baseline
            return Conclusion("")
        changes = labelled.changes(self._before, self._latest)
        rows = self._before[self._leading].shape[1]
        verdict, sentence = labelled.judge(changes, rows, self._leading)
        intervals = {name: (change.low, change.high) for name, change in changes.items()}
        return Conclusion(sentence, verdict, intervals, before=labelled.scores(self._before))

    def state_dict(self) -> dict[str, Tensor]:
        """A checkpoint holds no NaN, so -1 stands for it."""
        return {
            name: torch.from_numpy(scores).nan_to_num(-1) for name, scores in self._before.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._before = {
            name: scores.where(scores >= 0, torch.nan).numpy() for name, scores in state.items()
        }


class BeforeAfter(PairedComparison):
    """Compares embeddings of labelled examples by `eval_map`, few-shot and kNN accuracies.

    - `also_trained_on`: how many of the examples are training data too, without their labels.
    - `noun`: what they are, as in "texts".
    - `examples`: a key for each. A repeated example would find itself, so the first alone counts.
    """

    def __init__(
        self,
        labels: Sequence[str],
        also_trained_on: int,
        noun: str,
        examples: Sequence[Hashable] | None = None,
    ) -> None:
        super().__init__(labelled.LEADING)
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(examples or range(len(labels))):
            first_rows.setdefault(key, row)
        self._rows = list(first_rows.values())
        self._labels = np.array(labels)
        self._also_trained_on = also_trained_on
        self._noun = noun
        self._reevaluation: Reevaluation | None = None

    def describe(self) -> str:
        return f"{self._also_trained_on:,} are also training {self._noun}"

    def score(self, vectors: Tensor) -> dict[str, float]:
        """Score the examples' embeddings, of shape (examples, size), on the CPU."""
        return self.record(self._score_examples(vectors))

    def score_baseline(self, vectors: Tensor) -> dict[str, float]:
        """Score the base model's embeddings, with which later ones are compared."""
        return self.record_baseline(self._score_examples(vectors))

    def score_baseline_of(self, model: Path, load: Callable[[str], tuple[Tensor, Writer]]) -> None:
        """For labels that arrive after training: score the base model of `model`'s run, if any.

        `load` takes that model's folder or name, and returns its embeddings and its export.
        """
        if not base_model_name(model.parent):
            return
        try:
            vectors, export = load(str(base_model_folder(model.parent)))
        except UserError as error:
            warn(f"there is no score from before training: {error}")
            return
        self.score_baseline(vectors)
        self._reevaluation = Reevaluation(model, export)

    def conclusion(self) -> Conclusion:
        conclusion = replace(super().conclusion(), reevaluation=self._reevaluation)
        if conclusion.verdict and self._also_trained_on:
            conclusion.note = (
                f"{self._also_trained_on:,} of the {len(self._labels):,} rows are also training "
                f"{self._noun}. Their labels were not used, but new {self._noun} may gain less."
            )
        return conclusion

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        super().load_state_dict(state)
        # A stored baseline may count repeated examples, and "after" must have the same ones.
        if any(scores.shape[1] == len(self._labels) for scores in state.values()):
            self._rows = list(range(len(self._labels)))

    def _score_examples(self, vectors: Tensor) -> dict[str, labelled.ExampleScores]:
        classes = np.unique(self._labels[self._rows], return_inverse=True)[1]
        return labelled.score_examples(vectors.numpy()[self._rows], classes)
