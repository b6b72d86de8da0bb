"""Labelled rows as arrays, and which of them are evidence of how good a classifier is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from byolkit.embedding.classifier import Mask
from byolkit.neighbors.search import Floats
from byolkit.readers.labels import BULK, CHECK, FIT, NO_CLASS, join_labels, split_labels

CLASS_NAME = "name"  # the purpose of a row whose text is only the name of its class


@dataclass(frozen=True)
class LabelledVectors:
    labels: list[str]  # the classes, sorted
    vectors: Floats  # (rows, size), at unit length
    targets: Floats  # (rows, outputs), 0 or 1. See `Classifier` for the output "none of these".
    purposes: NDArray[np.str_]  # FIT, CHECK or BULK in a sheet; CLASS_NAME; otherwise empty
    trained_encoder: Mask  # whether the encoder was fine-tuned on the row
    multi_label: bool

    @classmethod
    def of(
        cls,
        cells: Sequence[str],
        vectors: Floats,
        *,
        purposes: Sequence[str] | None = None,
        trained_encoder: Sequence[bool] | None = None,
        multi_label: bool = False,
    ) -> Self:
        """`cells` are labels as `read_labels` gives them: a class, `a|b`, or NO_CLASS."""
        rows = [split_labels(cell) if multi_label else [cell] for cell in cells]
        outputs = sorted({name for row in rows for name in row}, key=lambda n: (n == NO_CLASS, n))
        column_of = {name: column for column, name in enumerate(outputs)}
        targets = np.zeros((len(rows), len(outputs)), np.float32)
        for number, row in enumerate(rows):
            targets[number, [column_of[name] for name in row]] = 1
        return cls(
            labels=[name for name in outputs if name != NO_CLASS],
            vectors=vectors,
            targets=targets,
            purposes=np.full(len(rows), "") if purposes is None else np.array(purposes),
            trained_encoder=np.full(
                len(rows), False if trained_encoder is None else trained_encoder
            ),
            multi_label=multi_label,
        )

    def __len__(self) -> int:
        return len(self.vectors)

    @cached_property
    def truth(self) -> Mask:
        """(rows, labels): which labels each row has. A row of no class has none."""
        return self.targets[:, : len(self.labels)] > 0

    @cached_property
    def is_learnable(self) -> Mask:
        """Whether each of the row's labels has another row too, to be learned from."""
        is_lone = self.truth.sum(0) == 1
        return self.truth[:, is_lone].sum(1) == 0

    @cached_property
    def is_evidence(self) -> Mask:
        """The rows whose held-out scores say something about the classifier.

        A row that the encoder was trained on is never really held out. Bulk labels follow the
        encoder's own clusters, and so agree with it. The only row of a class cannot be guessed,
        but if it is a check row it shows how often a class is missing.
        """
        is_usable = self.is_learnable & ~np.isin(self.purposes, [CLASS_NAME, BULK])
        return (is_usable | (self.purposes == CHECK)) & ~self.trained_encoder

    @cached_property
    def is_random(self) -> Mask:
        """The rows that stand for new data: a sheet's check rows, or all rows of another file.

        Fit rows were chosen, and are easier than the rest. A file that mostly has one row a class
        is a list of examples, and no sample.
        """
        if np.isin(self.purposes, [FIT, CHECK, BULK]).any():
            is_drawn = self.purposes == CHECK
        else:
            is_example = self.purposes == CLASS_NAME
            is_drawn = ~is_example & ((self.is_learnable & ~is_example).mean() > 0.5)
        return is_drawn & ~self.trained_encoder

    def cell(self, has_label: Mask) -> str:
        """One row's (labels,) mask as the user would write it."""
        names = [self.labels[column] for column in np.flatnonzero(has_label)]
        if not names:
            return NO_CLASS
        return join_labels(names) if self.multi_label else names[0]
