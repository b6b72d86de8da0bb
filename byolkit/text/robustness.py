"""Robustness without labels: does a noisy copy of a text still find its original?"""

from typing import Any

from accelerate import Accelerator
from torch import Tensor, nn

from byolkit.data.examples import Examples
from byolkit.data.randomness import Seeds
from byolkit.data.tokenizing import TextTokenizer
from byolkit.encoders.packed import PackedTexts, Packer, Pooling, encode, pool
from byolkit.evaluator import Evaluator
from byolkit.metrics.embeddings import match_accuracy
from byolkit.pt.loaders import EvaluationSettings, evaluation_loader
from byolkit.text.noise import WordNoise

_PROBABILITY = 0.5  # with much less, every encoder finds every original


class RobustnessEvaluator:
    """Gives `eval_noisy_accuracy`. Its noise is misplaced spaces, which training never uses."""

    def __init__(
        self,
        examples: Examples,
        tokenizer: TextTokenizer,
        packer: Packer,
        options: EvaluationSettings,
        accelerator: Accelerator,
    ) -> None:
        self._noise, self._packer = WordNoise(tokenizer, _PROBABILITY, ["spacing"]), packer
        loader = evaluation_loader(examples, self._batch, options, accelerator)
        self._evaluator = Evaluator(loader, compute_metrics=_found, accelerator=accelerator)

    def evaluate(self, encoder: nn.Module, pooling: Pooling) -> dict[str, float]:
        def predict(encoder: nn.Module, texts: PackedTexts) -> dict[str, Tensor]:
            copies, originals = pool(encode(encoder, texts), texts, pooling).chunk(2)
            return {"copies": copies, "originals": originals}

        return self._evaluator.evaluate(encoder, predict, name="noisy")

    def _batch(self, examples: list[dict[str, Any]], seeds: Seeds) -> PackedTexts:
        originals = [example["first"] for example in examples]
        return self._packer(self._noise(originals, seeds) + originals)


def _found(outputs: dict[str, Tensor]) -> dict[str, float]:
    return {"accuracy": match_accuracy(outputs["copies"], outputs["originals"])}
