"""Parts for masked LM + BYOL on text."""

from byolkit.text.bank import CleanTexts, TextBank
from byolkit.text.corpus import Corpus, TextData
from byolkit.text.encoder import TextEncoder, load_encoder, load_for_embedding
from byolkit.text.export import export_encoder
from byolkit.text.masked_lm import predict_masked
from byolkit.text.masking import Masker, Masks
from byolkit.text.noise import WordNoise
from byolkit.text.scoring import EncoderScores
from byolkit.text.starting import load_start
from byolkit.text.views import crop
