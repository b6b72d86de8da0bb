"""Further sentence encoders in the main job's memory bank."""

from pathlib import Path

import pytest
import yaml
from support.encoders import save_sentence_encoder
from support.routing import save_topical_encoder
from support.scripts import TEXT, assert_same_run, refusal, results, run_here, signal_at
from support.text import neighbor_options, table_of, topical_rows
from tokenizers import Tokenizer, models


@pytest.fixture
def toy(tiny_model):
    save_sentence_encoder("base", tiny_model("roberta"))
    save_topical_encoder("topical")
    Path("texts.csv").write_text(table_of(topical_rows(400)))
    Path("labels.csv").write_text(table_of(topical_rows(120, seed=1)))
    options = neighbor_options("base", "texts.csv", labels_file="labels.csv")
    return lambda **changes: options | changes


def teachers_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())["teacher"]


def renumber_tokens(folder):
    """The same encoder behind a tokenizer with other ids."""
    from transformers import AutoModelForMaskedLM

    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    old = sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id)
    new = old[:5] + old[:4:-1]
    tokenizer.model = models.WordLevel({word: id for id, word in enumerate(new)}, old[3])
    tokenizer.save(f"{folder}/tokenizer.json")
    model = AutoModelForMaskedLM.from_pretrained(folder)
    table = model.get_input_embeddings().weight.data
    table[: len(old)] = table[[old.index(word) for word in new]]
    model.save_pretrained(folder)


def test_a_teacher_with_another_tokenizer_shows_the_student_its_clusters(toy):
    renumber_tokens("topical")
    options = toy(max_steps=60, per_device_train_batch_size=32, learning_rate=1e-2)
    options |= {"target_share": 0, "freeze_tokens": False, "bank_word_weight": 0}
    assert run_here(TEXT, **options, default_teacher="topical") == 0
    alone = options | {"output_dir": "alone", "teacher": "none"}
    assert run_here(TEXT, **alone, default_teacher="topical") == 0
    assert results("run")["eval_map"] > results("alone")["eval_map"] + 0.15
    assert (teachers_of("run"), teachers_of("alone")) == (["topical"], ["none"])


def test_a_resumed_run_keeps_its_teachers_and_does_not_load_them(toy, capsys):
    options = toy(teacher=["topical", "base"])
    assert run_here(TEXT, **options | {"output_dir": "unbroken"}) == 0
    with signal_at(2):
        assert run_here(TEXT, **options) == 143
    assert "--teacher was topical base" in refusal(capsys, TEXT, **toy(teacher="none"))
    Path("topical").rename("gone")
    assert run_here(TEXT, **toy(default_teacher="another")) == 0
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"default_teacher": "nobody/nothing"}, "give --teacher none"),
        ({"teacher": "topical", "num_neighbors": 0}, "--teacher is for neighbours"),
        ({"teacher": "topical", "recipe": "passages"}, "--teacher needs a frozen memory bank"),
    ],
)
def test_a_teacher_that_cannot_be_used_is_refused_before_any_work(toy, change, expected, capsys):
    assert expected in refusal(capsys, TEXT, **toy(**change))
    assert not Path("run").exists()


def test_a_teacher_that_cannot_read_the_texts_is_left_out_or_refused(toy, capsys):
    tokenizer = Tokenizer.from_file("base/tokenizer.json")
    vocabulary = tokenizer.get_vocab()
    words = ["สวัสดี", "ครับ", "บัตร", "หาย"]
    for number, word in enumerate(words):
        vocabulary[word] = vocabulary.pop(f"w{number}")
    tokenizer.model = models.WordLevel(vocabulary, tokenizer.id_to_token(3))
    tokenizer.save("base/tokenizer.json")
    Path("thai.txt").write_text("\n".join(" ".join(words[n % 4 :] * n) for n in range(1, 30)))
    options = toy(train_file="thai.txt", labels_file=None)
    assert "--teacher: topical cannot read" in refusal(capsys, TEXT, **options, teacher="topical")
    assert run_here(TEXT, **options, default_teacher="topical") == 0
    assert teachers_of("run") == ["none"]
