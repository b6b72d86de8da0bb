"""Any encoder as the base model, against sentence-transformers itself."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support.models import sentences, tiny_config, tiny_tokenizer
from support.scripts import (
    EMBED,
    TEXT,
    assert_resumes_exactly,
    logged,
    refusal,
    run_here,
    run_on_two_processes,
)
from support.text import neighbor_options
from tokenizers import ByteLevelBPETokenizer, Tokenizer

from byolkit.tokens.tokenizing import TextTokenizer

TEXTS = [*sentences(6), *sentences(2, 1, 60, 200), "W1 w2"]


def save_base_model(
    pooling="mean", later=(), include_prompt=True, lower_case=False, is_t5=False, **settings
):
    torch.manual_seed(0)
    config = tiny_config("bert")
    if is_t5:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(vocab_size=config.vocab_size, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained("bare")
    tiny_tokenizer().save_pretrained("bare")
    encoder = modules.Transformer("bare", max_seq_length=24, do_lower_case=lower_case)
    pooler = modules.Pooling(16, pooling, include_prompt=include_prompt)
    layers = [make(pooler.pooling_output_dimension) for make in later]
    SentenceTransformer(modules=[encoder, pooler, *layers], device="cpu", **settings).save("base")


def dense(size):
    return modules.Dense(size, 7)


def residual(size):
    return modules.Dense(size, 5, bias=False, activation_function=None, use_residual=True)


def unit(size):
    return modules.Normalize()


def embedded(model, **options):
    Path("in.txt").write_text("\n".join(TEXTS))
    assert run_here(EMBED, model=model, input="in.txt", output="out.npy", **options) == 0
    return np.load("out.npy")


PROMPTS = {"prompts": {"query": "w7 w8 ", "document": "w9 "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    "settings",
    [
        {"later": [unit]},
        {"pooling": "cls", "later": [dense, unit], "lower_case": True},
        {"pooling": "max", "later": [unit, residual], **PROMPTS},
        {"pooling": ("mean", "cls"), "later": [dense], "include_prompt": False, **PROMPTS},
        {"pooling": ("mean_sqrt_len_tokens", "weightedmean", "lasttoken")},
        {"is_t5": True, "later": [dense, unit]},
    ],
)
def test_a_step_that_learns_nothing_leaves_the_base_models_vectors(settings, corpus, capsys):
    save_base_model(**settings)
    base = SentenceTransformer("base", device="cpu")
    expected = base.encode(TEXTS)
    assert run_here(TEXT, **neighbor_options("base", corpus, max_steps=1, learning_rate=1e-12)) == 0
    assert "start at random" not in capsys.readouterr().err
    assert not logged("run", "mlm_loss")

    exported = SentenceTransformer("run/model", device="cpu")
    assert (exported.max_seq_length, exported.prompts) == (24, base.prompts)
    np.testing.assert_allclose(exported.encode(TEXTS), expected, atol=1e-5)
    for model in ("base", "run/model", "run/best", "run/checkpoint-1"):
        np.testing.assert_allclose(embedded(model), expected, atol=1e-5)
    loader = transformers.AutoModelForTextEncoding
    assert not any(loader.from_pretrained("run/model", output_loading_info=True)[1].values())
    assert "masked" not in Path("run/model/README.md").read_text().lower()


def test_a_prompt_is_kept_and_the_exported_tokenizer_cuts_where_we_cut(corpus):
    save_base_model()
    options = neighbor_options("base", corpus, learning_rate=1e-12, prompt="w3 ", max_seq_length=12)
    assert run_here(TEXT, **options) == 0
    base = SentenceTransformer("base", device="cpu")
    base.max_seq_length = 12
    expected = base.encode(TEXTS, prompt="w3 ")
    exported = SentenceTransformer("run/model")
    for encode in (exported.encode, exported.encode_query, exported.encode_document):
        np.testing.assert_allclose(encode(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(embedded("run/model"), expected, atol=1e-5)
    np.testing.assert_allclose(embedded("run/model", prompt=""), base.encode(TEXTS), atol=1e-5)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    assert len(tokenizer(TEXTS[7], truncation=True)["input_ids"]) == 12
    assert len(Tokenizer.from_file("run/model/tokenizer.json").encode(TEXTS[7])) == 12


def change_config(**settings):
    path = Path("base/sentence_bert_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


@pytest.mark.parametrize(
    "settings",
    [
        {"processing_kwargs": {"text": {"max_length": 7}}, "query_length": 5},
        {"tokenizer_args": {"model_max_length": 9}, "max_seq_length": 20, "document_length": 6},
    ],
)
def test_newer_settings_of_the_length_are_followed_and_kept(settings, corpus):
    save_base_model()
    change_config(**settings)
    base = SentenceTransformer("base", device="cpu")
    np.testing.assert_allclose(embedded("base"), base.encode(TEXTS), atol=1e-5)
    options = neighbor_options("base", corpus, max_steps=1, learning_rate=1e-12)
    assert run_here(TEXT, **options) == 0
    exported = SentenceTransformer("run/model", device="cpu")
    for way in ("encode", "encode_query", "encode_document"):
        expected = getattr(base, way)(TEXTS)
        np.testing.assert_allclose(getattr(exported, way)(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ({"tokenizer_args": {"truncation_side": "left"}}, "truncation_side"),
        ({"config_args": {"num_hidden_layers": 1}}, "config_args"),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_refused(settings, expected, corpus, capsys):
    save_base_model()
    change_config(**settings)
    assert expected in refusal(capsys, EMBED, model="base", input=corpus, output="out.npy")


def test_training_sees_a_prompt_as_a_byte_level_tokenizer_joins_it():
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(["query: the cat sat", "the cat"] * 5, 300)
    tokenize = TextTokenizer(learner, 32)
    tokenize.prepare_texts("query: ", lower_case=False)
    text, blank = tokenize.words(["the cat sat", ""])
    assert (tokenize.split(text), blank) == ([learner.encode("query: the cat sat").ids], [])


def test_later_modules_stay_frozen_through_a_resume_and_on_two_processes(corpus):
    save_base_model("max", [dense, unit], **PROMPTS)
    options = neighbor_options("base", corpus, num_neighbors=3)
    assert_resumes_exactly(TEXT, options, stops=[2])
    run_on_two_processes(TEXT, options | {"output_dir": "two"}, "model, *method.state.values()")
    base, trained = (SentenceTransformer(name, device="cpu") for name in ("base", "two/model"))
    assert torch.equal(base[2].linear.weight, trained[2].linear.weight)
    assert not np.allclose(base.encode(TEXTS), trained.encode(TEXTS), atol=1e-3)


def test_only_the_weights_tell_whether_there_is_a_head(corpus):
    save_base_model()
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"architectures": ["BertForMaskedLM"]}))
    for folder, change, trains_a_head in [
        ("bare-command", {}, False),
        ("two-views", {"contrastive_weight": 1, "num_neighbors": 0}, False),
        ("asked", {"mlm_weight": 1}, True),
        ("nothing-else", {"byol_weight": 0}, True),
    ]:
        assert run_here(TEXT, **neighbor_options("base", corpus, output_dir=folder, **change)) == 0
        assert bool(logged(folder, "mlm_loss")) == trains_a_head


@pytest.mark.parametrize(
    ("file", "old", "new", "expected"),
    [
        ("modules.json", "Normalize", "LSTM", "LSTM"),
        ("2_Dense/config.json", "torch.nn.modules.activation.Tanh", "os.abort", "would run os"),
    ],
)
def test_a_module_that_cannot_be_kept_is_refused(file, old, new, expected, corpus, capsys):
    save_base_model(later=[dense, unit])
    Path("base", file).write_text(Path("base", file).read_text().replace(old, new))
    assert expected in refusal(capsys, TEXT, **neighbor_options("base", corpus))
    assert expected in refusal(capsys, EMBED, model="base", input=corpus, output="out.npy")


def test_the_defaults_follow_the_model_and_the_corpus(tiny_model):
    save_base_model()
    Path("short.txt").write_text("\n".join(sentences(1100, 0, 8)))
    Path("long.txt").write_text("\n".join(sentences(30, 0, 110, 120)))
    for number, (model, file, change, expected) in enumerate(
        [
            ("base", "short.txt", {}, ("sentences", 11, 1.0)),
            ("base", "long.txt", {"recipe": "sentences"}, ("sentences", 2, 1.0)),
            ("base", "long.txt", {}, ("documents", 2, 1.0)),
            ("base", "long.txt", {"recipe": "passages"}, ("passages", 1, 0.995)),
            (tiny_model(), "long.txt", {}, ("masked_lm", 2, 0.9)),
        ]
    ):
        options = neighbor_options(model, file, max_steps=1, max_seq_length=128, bank_size=2000)
        assert run_here(TEXT, **options | change | {"output_dir": f"run-{number}"}) == 0
        used = yaml.safe_load(Path(f"run-{number}/config.yaml").read_text())
        assert (used["recipe"], used["num_neighbors"], used["ema_decay"]) == expected
