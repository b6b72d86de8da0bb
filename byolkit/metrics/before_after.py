"""The proof that an encoder got better on labelled examples, or did not."""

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
    """Gives `eval_map` and its kin. Its state is each row's marks at step 0.

    A repeated example would find itself, so of those that `examples` shows, the first alone counts.
    """

    def __init__(
        self,
        labels: Sequence[str],
        also_trained_on: int,
        noun: str,
        examples: Sequence[Hashable] | None = None,
    ) -> None:
        keys = examples or range(len(labels))
        self._rows = sorted({key: row for row, key in reversed(list(enumerate(keys)))}.values())
        self._labels, self._also_trained_on, self._noun = np.array(labels), also_trained_on, noun
        self._before: dict[str, labelled.ExampleScores] = {}
        self._latest: dict[str, labelled.ExampleScores] = {}
        self._reevaluation: Reevaluation | None = None

    def describe(self) -> str:
        return f"{self._also_trained_on:,} are also training {self._noun}"

    def score_baseline(self, vectors: Tensor) -> dict[str, float]:
        """Score the base model's vectors, with which later ones are compared."""
        metrics = self.score(vectors)
        self._before = self._latest
        return metrics

    def score_baseline_of(self, model: Path, load: Callable[[str], tuple[Tensor, Writer]]) -> None:
        """For labels that arrive after training: score the base model of `model`'s run, if any.

        `load` takes that model's folder or name, and returns its vectors and its export.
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

    def score(self, vectors: Tensor) -> dict[str, float]:
        """Score one vector for each labelled example, of shape (examples, size)."""
        classes = np.unique(self._labels[self._rows], return_inverse=True)[1]
        self._latest = labelled.score_examples(vectors.numpy()[self._rows], classes)
        return labelled.scores(self._latest)

    @property
    def is_worse(self) -> bool:
        return self._latest is not self._before and self.conclusion().verdict == "worse"

    def conclusion(self) -> Conclusion:
        if not self._before:  # an encoder that is only scored
            return Conclusion("")
        changes = labelled.changes(self._before, self._latest)
        verdict, sentence = labelled.judge(changes, len(self._rows))
        note = ""
        if self._also_trained_on:
            note = (
                f"{self._also_trained_on:,} of the {len(self._labels):,} rows are also training "
                f"{self._noun}. Their labels were not used, but new {self._noun} may gain less."
            )
        intervals = {name: (change.low, change.high) for name, change in changes.items()}
        before = labelled.scores(self._before)
        return Conclusion(sentence, verdict, intervals, note, before, self._reevaluation)

    def state_dict(self) -> dict[str, Tensor]:
        """A checkpoint holds no NaN, so -1 stands for it."""
        return {
            name: torch.from_numpy(marks).nan_to_num(-1) for name, marks in self._before.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._before = {name: m.where(m >= 0, torch.nan).numpy() for name, m in state.items()}
        if any(marks.shape[1] == len(self._labels) for marks in state.values()):
            self._rows = list(range(len(self._labels)))  # after, the same rows as before
