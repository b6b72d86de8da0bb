"""Parts for masked LM + BYOL on text."""

from byolkit.text.corpus import load_texts, texts_to_embed
from byolkit.text.export import export_text_model, load_text_embedder
from byolkit.text.masked_lm import load_masked_lm, predict_masked
from byolkit.text.masking import Masker, Masks
from byolkit.text.noise import WordNoise
from byolkit.text.robustness import RobustnessEvaluator
from byolkit.text.similarity import SimilarityEvaluator

__all__ = [
    "Masker",
    "Masks",
    "RobustnessEvaluator",
    "SimilarityEvaluator",
    "WordNoise",
    "export_text_model",
    "load_masked_lm",
    "load_text_embedder",
    "load_texts",
    "predict_masked",
    "texts_to_embed",
]
