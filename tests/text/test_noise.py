"""Word noise, and the metric that rests on it."""

from collections import Counter

import numpy as np
import pytest
from support.models import sentences, tiny_tokenizer
from support.scripts import TEXT, logged, run_here
from support.text import toy_options

from byolkit.core.data.randomness import mix
from byolkit.text.noise import WordNoise
from byolkit.tokens.tokenizing import TextTokenizer

TOKENIZE = TextTokenizer(tiny_tokenizer().backend_tokenizer, 64, "--max_seq_length")
WORDS = [f"word{number}" for number in range(1000, 5000)]


def noisy(kind, probability=0.2):
    return WordNoise(TOKENIZE, probability, [kind]).noisy(" ".join(WORDS), mix([0])[0])


def test_deleting_keeps_the_rest_in_order():
    kept = noisy("delete").split()
    assert kept == sorted(set(kept) & set(WORDS))
    assert len(kept) / len(WORDS) == pytest.approx(0.8, abs=0.02)


def test_swapping_keeps_every_word():
    words = noisy("swap").split()
    assert words != WORDS
    assert Counter(words) == Counter(WORDS)


def test_a_typo_drops_doubles_or_moves_one_character():
    pairs = [pair for pair in zip(WORDS, noisy("typo").split(), strict=True) if len(set(pair)) > 1]
    assert len(pairs) / len(WORDS) == pytest.approx(0.2, abs=0.02)
    assert {len(new) - len(old) for old, new in pairs} == {-1, 0, 1}
    assert all(set(new) <= set(old) for old, new in pairs)


def test_the_evaluations_noise_moves_only_spaces():
    text = noisy("spacing")
    assert text.replace(" ", "") == "".join(WORDS)
    assert {len(word) < 8 for word in text.split() if word not in WORDS} == {True, False}


def test_a_copy_follows_from_its_own_seed_and_is_never_empty():
    sequences, seeds = TOKENIZE(sentences(20)), mix(np.arange(20))
    noise = WordNoise(TOKENIZE, 0.3, ["delete", "swap", "typo"])
    assert noise(sequences[5:9], seeds[5:9]) == noise(sequences, seeds)[5:9]
    assert noise(sequences, seeds) != noise(sequences, seeds[::-1])
    assert WordNoise(TOKENIZE, 1, ["delete"])(sequences, seeds) == sequences


def test_noise_reaches_view_2_and_leaves_the_robustness_test_alone(tiny_model, corpus):
    options = toy_options(tiny_model(), corpus, eval_file=corpus, max_steps=1)
    assert run_here(TEXT, **options) == 0
    assert run_here(TEXT, **options | {"output_dir": "noisy", "noise_probability": 0.5}) == 0
    assert logged("noisy", "byol_loss") != logged("run", "byol_loss")
    before = logged("run", "eval_noisy_accuracy")[0]
    assert 0 < before < 1
    assert logged("noisy", "eval_noisy_accuracy")[0] == before
