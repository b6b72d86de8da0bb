"""The before/after evaluation: whether training made an encoder better on labelled examples."""

from collections.abc import Callable, Hashable, Mapping, Sequence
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


class BeforeAfter:
    """Gives `eval_map`, few-shot and kNN accuracies, and a verdict on their change.

    Its state is the baseline's score for each example, which the paired bootstrap needs.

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
        first_rows: dict[Hashable, int] = {}
        for row, key in enumerate(examples or range(len(labels))):
            first_rows.setdefault(key, row)
        self._rows = list(first_rows.values())
        self._labels = np.array(labels)
        self._also_trained_on = also_trained_on
        self._noun = noun
        self._before: dict[str, labelled.ExampleScores] = {}
        self._latest: dict[str, labelled.ExampleScores] = {}
        self._reevaluation: Reevaluation | None = None

    def describe(self) -> str:
        return f"{self._also_trained_on:,} are also training {self._noun}"

    def score(self, vectors: Tensor) -> dict[str, float]:
        """Score the examples' embeddings, of shape (examples, size), on the CPU."""
        classes = np.unique(self._labels[self._rows], return_inverse=True)[1]
        self._latest = labelled.score_examples(vectors.numpy()[self._rows], classes)
        return labelled.scores(self._latest)

    def score_baseline(self, vectors: Tensor) -> dict[str, float]:
        """Score the base model's embeddings, with which later ones are compared."""
        metrics = self.score(vectors)
        self._before = self._latest
        return metrics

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

    @property
    def is_worse(self) -> bool:
        """Whether the latest embeddings are clearly worse than the baseline's."""
        return self._latest is not self._before and self.conclusion().verdict == "worse"

    def conclusion(self) -> Conclusion:
        if not self._before:  # an encoder that is only scored has no baseline
            return Conclusion("")
        changes = labelled.changes(self._before, self._latest)
        verdict, sentence = labelled.judge(changes, len(self._rows))
        note = ""
        if self._also_trained_on:
            note = (
                f"{self._also_trained_on:,} of the {len(self._labels):,} rows are also training "
                f"{self._noun}. Their labels were not used, but new {self._noun} may gain less."
            )
        return Conclusion(
            sentence,
            verdict,
            intervals={name: (change.low, change.high) for name, change in changes.items()},
            note=note,
            before=labelled.scores(self._before),
            reevaluation=self._reevaluation,
        )

    def state_dict(self) -> dict[str, Tensor]:
        """A checkpoint holds no NaN, so -1 stands for it."""
        return {
            name: torch.from_numpy(scores).nan_to_num(-1) for name, scores in self._before.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._before = {
            name: scores.where(scores >= 0, torch.nan).numpy() for name, scores in state.items()
        }
        # A stored baseline may count repeated examples, and "after" must have the same ones.
        if any(scores.shape[1] == len(self._labels) for scores in state.values()):
            self._rows = list(range(len(self._labels)))
