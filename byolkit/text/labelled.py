"""Labelled texts, which a run only scores: the proof that its encoder got better, or did not."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.data import python_reference
from byolkit.data.cache import digest
from byolkit.data.examples import Examples, Listed, iterate
from byolkit.metrics import labelled
from byolkit.pt.evaluator import Evaluator
from byolkit.pt.loaders import evaluation_loader
from byolkit.pt.packed import PackedTexts, encode
from byolkit.readers.labels import Rows
from byolkit.runs.closing import Conclusion
from byolkit.text.encoder import TextEncoder
from byolkit.tokenizing import TextTokenizer, bounded_batches


def demo_rows(held_out: Examples, tokenize: TextTokenizer) -> tuple[Rows, str]:
    """The demo's held-out sentences, each labelled with the section that it stands in."""
    wanted = {tuple(example["first"]) for example in iterate(held_out)}
    sections = python_reference.sentence_sections()
    found = zip(sections.items(), tokenize(list(sections)), strict=True)
    rows = [row for row, ids in found if tuple(ids) in wanted]
    classes = len({section for _, section in rows})
    return rows, f"{len(rows):,} held-out sentences, labelled with their {classes} sections"


class LabelledEvaluator:
    """Gives `eval_map` and its kin. Its state is each row's marks at step 0."""

    def __init__(
        self,
        rows: Rows,
        training: Iterable[dict[str, Any]],
        encoder: TextEncoder,
        options: Any,
        accelerator: Accelerator,
    ) -> None:
        self._pooler = encoder.pooler
        self._labels = np.unique([label for _, label in rows], return_inverse=True)[1]
        self.fingerprint = digest(rows)
        sequences, openings = [], Counter[tuple[int, ...]]()
        for texts in bounded_batches((text for text, _ in rows), len):
            sequences += encoder.tokenize(texts)
            pieces = map(encoder.tokenize.split, encoder.tokenize.words(texts))
            openings.update(tuple(split[0]) for split in pieces if split)
        views = (tuple(view) for example in training for view in example.values() if view)
        self.also_trained_on = sum(openings.pop(view, 0) for view in views)

        examples = Listed(sequences, self.fingerprint)
        loader = evaluation_loader(
            examples, lambda ids, _: encoder.packer(ids), options, accelerator
        )
        self._evaluator = Evaluator(loader, accelerator=accelerator)
        self._before: dict[str, labelled.Marks] = {}
        self._latest: dict[str, labelled.Marks] = {}

    def evaluate(self, encoder: nn.Module, step: int) -> dict[str, float]:
        def predict(encoder: nn.Module, texts: PackedTexts) -> dict[str, Tensor]:
            return {"vectors": self._pooler.finished(self._pooler(encode(encoder, texts), texts))}

        vectors = self._evaluator.outputs(encoder, predict)["vectors"]
        self._latest = labelled.mark_rows(vectors.numpy(), self._labels)
        if step == 0:
            self._before = self._latest
        return labelled.scores(self._latest)

    def conclusion(self) -> Conclusion:
        changes = labelled.changes(self._before, self._latest)
        verdict, sentence = labelled.judge(changes, len(self._labels))
        note = ""
        if self.also_trained_on:
            note = (
                f"{self.also_trained_on:,} of the {len(self._labels):,} rows are also training "
                "texts. Their labels were not used, but new texts may gain less."
            )
        intervals = {name: (change.low, change.high) for name, change in changes.items()}
        return Conclusion(sentence, verdict, intervals, note)

    def state_dict(self) -> dict[str, Tensor]:
        """A checkpoint holds no NaN, so -1 stands for it."""
        return {
            name: torch.from_numpy(marks).nan_to_num(-1) for name, marks in self._before.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self._before = {name: m.where(m >= 0, torch.nan).numpy() for name, m in state.items()}
