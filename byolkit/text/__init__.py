"""Parts for masked LM + BYOL on text."""

from byolkit.text.bank import CleanTexts, TextBank
from byolkit.text.corpus import load_texts, texts_to_embed
from byolkit.text.encoder import TextEncoder, load_encoder, load_text_embedder
from byolkit.text.export import export_encoder, export_text_model
from byolkit.text.masked_lm import load_masked_lm, predict_masked
from byolkit.text.masking import Masker, Masks
from byolkit.text.noise import WordNoise
from byolkit.text.robustness import RobustnessEvaluator
from byolkit.text.scoring import EncoderScores
from byolkit.text.similarity import SimilarityEvaluator

__all__ = [
    "CleanTexts",
    "EncoderScores",
    "Masker",
    "Masks",
    "RobustnessEvaluator",
    "SimilarityEvaluator",
    "TextBank",
    "TextEncoder",
    "WordNoise",
    "export_encoder",
    "export_text_model",
    "load_encoder",
    "load_masked_lm",
    "load_text_embedder",
    "load_texts",
    "predict_masked",
    "texts_to_embed",
]
