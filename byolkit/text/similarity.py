"""Semantic textual similarity: do the embeddings rank sentence pairs as people do?"""

from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.base.errors import UserError
from byolkit.base.paths import find_data_files
from byolkit.data.cache import digest
from byolkit.data.examples import Listed
from byolkit.data.tokenizing import TextTokenizer
from byolkit.encoders.packed import PackedTexts, Packer, Pooling, encode, pool
from byolkit.evaluator import Evaluator
from byolkit.metrics.correlation import spearman
from byolkit.pt.loaders import EvaluationSettings, evaluation_loader
from byolkit.readers.columns import Column
from byolkit.readers.tables import read_rows

_COLUMNS = (
    Column(("sentence1", "text1", "sent1", "sentence_a", "text_a", "s1")),
    Column(("sentence2", "text2", "sent2", "sentence_b", "text_b", "s2")),
    Column(
        ("score", "similarity_score", "similarity", "relatedness_score", "label"), kind="number"
    ),
)


def read_scored_pairs(pattern: str) -> list[tuple[str, str, float]]:
    pairs = []
    for row in read_rows(find_data_files(pattern, "--sts_file"), _COLUMNS, by_position=True):
        if not all(row.values[:2]):
            raise UserError(f"{row.place}: a sentence is missing. Mend or remove the row.")
        pairs.append(row.values)
    if len({score for _, _, score in pairs}) < 2:
        raise UserError(
            f"--sts_file: {pattern} needs rows of sentence1, sentence2 and score, with at least "
            "two different scores."
        )
    return pairs


class SimilarityEvaluator:
    """Gives `eval_sts_spearman`: the rank correlation of cosines with a file's scores."""

    def __init__(
        self,
        pattern: str,
        tokenizer: TextTokenizer,
        packer: Packer,
        options: EvaluationSettings,
        accelerator: Accelerator,
    ) -> None:
        self._tokenizer, self._packer = tokenizer, packer
        pairs = read_scored_pairs(pattern)
        loader = evaluation_loader(Listed(pairs, digest(pairs)), self._batch, options, accelerator)
        self._evaluator = Evaluator(loader, compute_metrics=_correlation, accelerator=accelerator)

    def evaluate(self, encoder: nn.Module, pooling: Pooling) -> dict[str, float]:
        def predict(encoder: nn.Module, batch: tuple[PackedTexts, Tensor]) -> dict[str, Tensor]:
            texts, scores = batch
            first, second = pool(encode(encoder, texts), texts, pooling).chunk(2)
            return {"predictions": torch.cosine_similarity(first, second), "labels": scores}

        return self._evaluator.evaluate(encoder, predict, name="sts")

    def _batch(self, pairs: list[Any], seeds: Any) -> tuple[PackedTexts, Tensor]:
        first, second, scores = zip(*pairs, strict=True)
        return self._packer(self._tokenizer(first + second)), torch.tensor(scores)


def _correlation(outputs: dict[str, Tensor]) -> dict[str, float]:
    return {"spearman": spearman(outputs["predictions"].numpy(), outputs["labels"].numpy())}
