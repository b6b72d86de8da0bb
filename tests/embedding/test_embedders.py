"""Prompts, precisions, unusable rows and long texts, as every script that encodes gets them."""

import json
import shutil
import string
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from support.encoders import save_sentence_encoder
from support.models import sentences
from support.scripts import EMBED, SCRIPTS, refusal, run_here
from support.text import table_of, topical_rows
from tokenizers import BertWordPieceTokenizer, ByteLevelBPETokenizer

from byolkit.embedding.embedders import TextEmbedder, Usage
from byolkit.encoders import lengths
from byolkit.encoders.prompts import Prompts, default_prompts
from byolkit.encoders.readability import token_votes
from byolkit.readers.inputs import Input

CLASSIFY = SCRIPTS / "classify.py"
CPU = torch.device("cpu")
E5_PROMPTS = Prompts(text="query: ", query="query: ", passage="passage: ")
TEXTS = sentences(12, 0, 1, 60)


def embedded(model, texts=TEXTS, **options):
    Path("in.txt").write_text("\n".join(texts))
    assert run_here(EMBED, model=model, input="in.txt", output="out.npy", **options) == 0
    return np.load("out.npy")


@pytest.mark.parametrize(
    ("folder", "files", "expected"),
    [
        ("multilingual-e5-base", {}, E5_PROMPTS),
        ("models--intfloat--e5-small-v2/snapshots/ffb9", {}, E5_PROMPTS),
        ("mine", {"README.md": "---\nmodel-index:\n- name: e5-small-v2\n---\n"}, E5_PROMPTS),
        ("e5-small-v2", {"byolkit.json": "{}"}, Prompts()),
        ("phase5-small", {}, Prompts()),
        (
            "e5-large",
            {"config_sentence_transformers.json": '{"prompts": {"query": "q "}}'},
            Prompts(query="q "),
        ),
    ],
)
def test_published_prompts_are_for_a_known_model_that_stores_none(folder, files, expected):
    Path(folder).mkdir(parents=True)
    for name, content in files.items():
        Path(folder, name).write_text(content)
    assert default_prompts(folder) == expected


def test_e5_gets_its_prompt_and_a_classifier_keeps_the_one_that_it_had(tiny_model):
    model = save_sentence_encoder("e5-small-v2", tiny_model())
    with_prompt = model.encode(TEXTS, prompt="query: ")
    np.testing.assert_allclose(embedded("e5-small-v2"), with_prompt, atol=1e-5)
    np.testing.assert_allclose(embedded("e5-small-v2", prompt=""), model.encode(TEXTS), atol=1e-5)

    Path("labels.csv").write_text(table_of(topical_rows(20)))
    job = {"model": "e5-small-v2", "input": "in.txt"}
    fitting = {"labels_file": "labels.csv", "save_classifier": "saved", "prompt": ""}
    assert run_here(CLASSIFY, **job, **fitting, output="then.csv") == 0
    assert run_here(CLASSIFY, **job, classifier="saved", output="now.csv") == 0
    then, now = (
        np.loadtxt(f"{n}.csv", delimiter=",", skiprows=1, usecols=2) for n in ("then", "now")
    )
    np.testing.assert_allclose(now, then, atol=1e-4)


def test_blank_rows_give_one_warning_with_their_ids(tiny_model, capsys):
    rows = [f"T-{number},{'' if number % 2 else 'w1 w2'}\n" for number in range(104)]
    Path("in.csv").write_text("".join(["id,text\n", *rows]))
    assert run_here(EMBED, model=tiny_model(), input="in.csv", output="out.npy") == 0
    lines = capsys.readouterr().err.splitlines()
    [warning] = [line for line in lines if line.startswith("warning")]
    assert "52 rows have no vector" in warning
    assert "T-1, T-3," in warning
    assert np.isnan(np.load("out.npy")[:, 0]).tolist() == [False, True] * 52


def test_vectors_replace_only_earlier_vectors(tiny_model, corpus, capsys):
    np.save("theirs.npy", np.arange(3))
    Path("notes.names.txt").write_text("my notes")
    for output in ("theirs.npy", "notes.npy"):
        message = refusal(capsys, EMBED, model=tiny_model(), input=corpus, output=output)
        assert "did not write" in message


def test_the_launchers_precision_is_used_and_has_a_cache_of_its_own(tiny_model):
    exact = embedded(tiny_model(), TEXTS[:3])
    rough = embedded(tiny_model(), TEXTS[:3], env={"ACCELERATE_MIXED_PRECISION": "bf16"})
    cosines = torch.cosine_similarity(torch.tensor(exact), torch.tensor(rough))
    assert cosines.min() > 0.999
    assert abs(exact - rough).max() > 1e-4

    found = []
    for precision in ({"autocast": torch.bfloat16}, {"int8": True}, {}):
        usage = Usage(has_cache=True, cache_dir="cache", **precision)
        embedder = TextEmbedder(str(tiny_model()), CPU, None, usage)
        [(_, vectors)] = embedder.batches([Input("", text) for text in TEXTS[:3]])
        found.append(vectors)
    np.testing.assert_allclose(found[0], rough, atol=1e-6)
    np.testing.assert_allclose(found[2], exact, atol=1e-6)
    assert abs(found[1] - rough).max() > 1e-4


def test_an_int8_vector_does_not_depend_on_its_batch(tiny_model):
    embedder = TextEmbedder(str(tiny_model()), CPU, None, Usage(int8=True, whole_texts=True))
    texts = sentences(30, 0, 1, 9)
    alone = torch.cat([embedder.vectors([text]) for text in texts])
    torch.testing.assert_close(embedder.vectors(texts), alone, rtol=0, atol=1e-7)


def test_a_very_long_text_gets_the_same_tokens_in_parts(monkeypatch):
    texts = ["the cat sat on the mat. " * 9, "", "a cat"]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, 300)
    seen = []

    def tokenize(some):
        seen.extend(some)
        return [encoding.ids for encoding in tokenizer.encode_batch(some)]

    monkeypatch.setattr(lengths, "_PART_CHARACTERS", 20)
    found = lengths.whole_token_ids(tokenize, texts)
    assert max(map(len, seen)) <= 20
    assert [ids.tolist() for ids in found] == tokenize(texts)


@pytest.mark.parametrize(
    ("text", "is_readable"),
    [
        ("my card is lost", True),
        ("my card is lost \N{POUTING FACE}", True),
        ("12345 ???", True),
        ("\N{POUTING FACE}", False),
        ("\N{POUTING FACE} 12345!", False),
        ("บัตรของฉันหาย atm", False),
        ("где", False),  # spelled out, letter by letter
    ],
)
def test_a_text_is_unreadable_if_most_of_it_is_lost(text, is_readable):
    letters = [*string.ascii_lowercase, *string.digits, *"?!где"]
    tokens = ["[UNK]", "[CLS]", "[SEP]", "card", *letters, *(f"##{letter}" for letter in letters)]
    tokens += [f"word{number}" for number in range(200)]
    tokenizer = BertWordPieceTokenizer({token: number for number, token in enumerate(tokens)})
    votes = token_votes(tokenizer._tokenizer)
    assert (votes[tokenizer.encode(text).ids].sum() >= 0) == is_readable


def test_a_model_without_vectors_of_its_own_is_refused(tiny_model, corpus, capsys):
    import transformers

    shutil.copytree(tiny_model("bert"), "cross-encoder")
    transformers.AutoModelForSequenceClassification.from_pretrained(
        "cross-encoder", num_labels=1
    ).save_pretrained("cross-encoder")
    SentenceTransformer(str(tiny_model()), device="cpu").save("tokens", create_model_card=False)
    modules = Path("tokens/modules.json")
    modules.write_text(json.dumps(json.loads(modules.read_text())[:1]))
    for model, cause in [("cross-encoder", "CrossEncoder"), ("tokens", "no Pooling")]:
        assert cause in refusal(capsys, EMBED, model=model, input=corpus, output="out.npy")
