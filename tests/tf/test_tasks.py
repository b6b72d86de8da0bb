import json
from pathlib import Path
from string import ascii_lowercase

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import metrics as seqeval
from sklearn.metrics import f1_score
from support.scripts import TF, import_script, real_data
from tokenizers import BertWordPieceTokenizer

from byolkit.core.errors import UserError
from byolkit.core.paths import find_data_files
from byolkit.jobs.tf.assessment import assess
from byolkit.jobs.tf.data import TASKS, Split, load_task_data
from byolkit.jobs.tf.pretrained import Pretrained
from byolkit.metrics.answers import answer_metrics
from byolkit.metrics.classification import classification_metrics
from byolkit.metrics.entities import entity_metrics
from byolkit.readers.conll import read_conll
from byolkit.readers.sources import Source

Options = import_script(TF).Options


def letter_tokenizer():
    """Every word is spelt out in sub-words."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *letters,
        *(f"##{letter}" for letter in letters),
    ]
    return BertWordPieceTokenizer({token: n for n, token in enumerate(vocabulary)})._tokenizer


def split_of(path, task="text-classification", needs_labels=True, **options):
    reader = TASKS[task](Options(task=task, **{"max_seq_length": 128} | options))
    source = Source(str(path), find_data_files(str(path), "--f"))
    examples = list(reader.read(source, needs_labels=needs_labels))
    if needs_labels:
        reader.learn_labels([examples], [])
    return Split(reader, examples, letter_tokenizer())


def saved(name, content, encoding="utf-8"):
    Path(name).write_bytes(content.encode(encoding))
    return name


def perfect_logits(split, classes=None):
    return [
        10 * np.eye(classes or len(window.ids), dtype=np.float32)[np.array(window.labels, int)]
        for window in split.windows
    ]


TAGS = st.sampled_from(["O", "B-A", "I-A", "B-B", "I-B", "E-A", "S-B"])


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.lists(st.tuples(TAGS, TAGS), min_size=1, max_size=8), min_size=1, max_size=4))
def test_entity_metrics_equal_seqevals(sentences):
    predicted, true = (
        [[pair[side] for pair in sentence] for sentence in sentences] for side in (0, 1)
    )
    expected = {
        name: getattr(seqeval, f"{name}_score")(true, predicted)
        for name in ("f1", "precision", "recall", "accuracy")
    }
    assert entity_metrics(predicted, true) == pytest.approx(expected)


@pytest.mark.parametrize("spelling", ["{0}-LOC", "{0}_LOC", "LOC-{0}", "{0}", "{1}-loc"], ids=str)
def test_a_span_that_starts_early_is_wrong_in_any_spelling_of_bmes(spelling):
    def tags(places):
        return [[p if p == "O" else spelling.format(p, p.lower()) for p in places]]

    assert entity_metrics(tags("OBMMME"), tags("OOBMME"))["f1"] == 0
    assert entity_metrics(tags("SOBMME"), tags("OOBMME"))["f1"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("names", ["012", ("O", "PER", "LOC"), ("NOUN", "VERB", "X")])
def test_tags_that_mark_no_entities_have_no_f1(names):
    predicted, true = ([[names[n] for n in row]] for row in ([0, 1, 2, 2], [0, 0, 1, 2]))
    assert entity_metrics(predicted, true) == {"accuracy": 0.5}


@pytest.mark.parametrize(("classes", "average"), [("ab", "binary"), ("abcd", "macro")])
def test_f1_equals_scikit_learns(classes, average):
    predicted, true = np.random.default_rng(0).choice(list(classes[:3]), (2, 50)).tolist()
    expected = f1_score(
        true, predicted, average=average, pos_label="b" if average == "binary" else 1
    )
    assert classification_metrics(predicted, true, classes)["f1"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "answers", "exact", "f1"),
    [
        ("The Eiffel  Tower!", ["eiffel tower"], 1, 1),
        ("in the 10th century", ["10th and 11th century", "10th century"], 0, 0.8),
        ("", [], 1, 1),
        ("Paris", [], 0, 0),
        ("", ["Paris"], 0, 0),
        ("very very old", ["very old"], 0, 0.8),
    ],
)
def test_answers_are_scored_by_squads_rules(prediction, answers, exact, f1):
    assert answer_metrics([prediction], [answers]) == pytest.approx(
        {"exact_match": exact, "f1": f1}
    )


@pytest.mark.parametrize(
    ("name", "content", "inputs", "labels"),
    [
        ("a.csv", "Label;Text\nNA;a b\nok;c\n", ("a b",), ["NA", "ok"]),
        ("a.csv", "text,label\na b,10.0\nc,2.0\n", ("a b",), ["2.0", "10.0"]),
        ("a.csv", "text,label\na b,003.1\nc,001.0\n", ("a b",), ["001.0", "003.1"]),
        ("a.csv", "body,label,id\na,x,1\nb,y,2\n", ("a",), ["x", "y"]),
        ("a.csv", "text,notes,label\na,seen,x\nb,no,y\n", ("a",), ["x", "y"]),
        ("a.csv", "text,label\na b,\u22121\nc,1\n", ("a b",), ["\u22121", "1"]),
        ("a.tsv", "A text.\t1\nAnother.\t0\n", ("A text.",), ["0", "1"]),
        ("a.csv", "A text.;Its pair.;2,5\nMore.;Again.;1\n", ("A text.", "Its pair."), ["score"]),
        ("a.csv", "id,text,label\n7,a b,x\n8,c,y\n", ("a b",), ["x", "y"]),
        ("a.csv", "question,category\nWhy?,x\nHow?,y\n", ("Why?",), ["x", "y"]),
        (
            "a.jsonl",
            '{"premise": "a", "hypothesis": "b", "label": 0}\n'
            '{"premise": "c", "hypothesis": "d", "label": 1}',
            ("a", "b"),
            ["0", "1"],
        ),
    ],
)
def test_columns_and_labels_are_found(name, content, inputs, labels):
    split = split_of(saved(name, content))
    assert (len(split.examples), split.examples[0].inputs, split.task.labels) == (2, inputs, labels)


@pytest.mark.parametrize(
    ("name", "content"), [("a.csv", "id,text\n1,A text.\n"), ("a.txt", "A text.\n")]
)
def test_texts_without_labels(name, content):
    [example] = split_of(saved(name, content), needs_labels=False).examples
    assert (example.inputs, example.label) == (("A text.",), None)


@pytest.mark.parametrize(
    "content",
    [
        "#\tO\nNA\tB-X\n\n#tag\tO\n",
        "-DOCSTART- -X- O\r\n\r\n# NN O\r\nNA NNP B-X\r\n \r\n\r\n#tag NN O",
        "# sent_id = 1\n#\tO\nNA\tB-X\n\t\n# text = #tag\n#tag\tO\n\n",
        "Word\tTag\n#\tO\nNA\tB-X\n\n#tag\tO\n",
    ],
)
def test_conll_as_it_is_found(content):
    rows = read_conll(Path(saved("a.conll", content, "utf-16")))
    assert [row.values for row in rows] == [(["#", "NA"], ["O", "B-X"]), (["#tag"], ["O"])]


def test_each_word_is_labelled_once_on_its_first_sub_word_across_windows():
    row = {
        "tokens": ["alpha", "b", "\u200b", "gammagammagamma", "delta"],
        "ner_tags": ["B-X", "I-X", "O", "B-Y", "O"],
    }
    split = split_of(saved("a.jsonl", json.dumps(row)), "token-classification", max_seq_length=16)
    tokens = [
        letter_tokenizer().id_to_token(token)
        for window in split.windows
        for token, weight in zip(window.ids, window.weights, strict=True)
        if weight
    ]
    assert (len(split.windows), tokens) == (2, ["a", "b", "g", "d"])
    assert split.predictions(perfect_logits(split, 4))[0]["labels"] == row["ner_tags"]


def test_an_answer_is_found_in_whichever_window_holds_it():
    context = " ".join(f"x{number}" for number in range(40))
    rows = [
        {
            "question": "what " * 30,
            "context": context,
            "answers": {"text": [text], "answer_start": [context.index(text) + off]},
        }
        for text, off in [("x0", 0), ("x21 x22", 3), ("x39", -1)]
    ]
    rows.append({"question": "none", "context": context, "answers": []})
    split = split_of(
        saved("a.jsonl", "\n".join(map(json.dumps, rows))), "question-answering", max_seq_length=32
    )
    logits = [
        own * (1 if window.labels[0] else 0.5)
        for own, window in zip(perfect_logits(split), split.windows, strict=True)
    ]
    assert [prediction["answer"] for prediction in split.predictions(logits)] == [
        "x0",
        "x21 x22",
        "x39",
        "",
    ]
    assert max(len(window.ids) for window in split.windows) == 32


@pytest.mark.parametrize(
    ("task", "name", "content", "expected"),
    [
        ("text-classification", "a.csv", "text,label\na,x\nb,x\n", "1 different labels"),
        ("text-classification", "a.csv", "label,id\nx,1\ny,2\n", "no column 'text'"),
        ("text-classification", "a.csv", "text,label\n,-\na,x\n", "line 2: a label without a text"),
        ("token-classification", "a.conll", "a O\nb\nc O\n", "a.conll, line 2: 1 fields"),
        ("token-classification", "a.conll", "a B-X\nb I-X\nc Z-X\n", "the tag 'Z-X'"),
        ("token-classification", "a.jsonl", '{"tokens": ["a"], "tags": []}', "1 words and 0 tags"),
        (
            "question-answering",
            "a.csv",
            "question,context,answer\nWho?,Nobody.,Ada\n",
            "line 2: the answer 'Ada' is not in",
        ),
    ],
)
def test_a_fault_names_its_cause(task, name, content, expected):
    with pytest.raises(UserError, match=expected):
        split_of(saved(name, content), task)


@pytest.mark.parametrize(
    ("name", "task", "count", "labels"),
    [
        ("mrpc/dev.tsv", "text-classification", 408, 2),
        ("sst2/dev.tsv", "text-classification", 872, 2),
        ("stsb/dev.csv", "text-classification", 1500, 1),
        ("sentences/nli.tsv", "text-classification", 11191, 3),
        ("wnut17/train.conll", "token-classification", 3394, 13),
        ("wnut17/dev.conll", "token-classification", 1009, 13),
        ("wnut17/test.conll", "token-classification", 1287, 13),
        ("squad/xquad.en.json", "question-answering", 1190, 2),
        ("squad/v2-dev.json", "question-answering", 1400, 2),
    ],
)
def test_public_data_sets_are_read_as_they_are(name, task, count, labels):
    split = split_of(real_data(name), task, max_seq_length=512)
    assert (len(split.examples), len(split.task.labels)) == (count, labels)


def test_numbers_take_their_names_from_a_parquet_file_or_a_flag():
    from datasets import ClassLabel, Dataset, Features, List, Value

    names = ["O", "B-LOC", "I-LOC"]
    rows = {"tokens": [["a", "b", "c"]], "ner_tags": [[0, 1, 2]]}
    features = Features(
        {"tokens": List(Value("string")), "ner_tags": List(ClassLabel(names=names))}
    )
    Dataset.from_dict(rows, features).to_parquet("named.parquet")
    Dataset.from_dict(rows).to_parquet("bare.parquet")
    for file, declared in {"named.parquet": (), "bare.parquet": names}.items():
        options = Options(label_names=declared)
        [example] = TASKS["token-classification"](options).read(Source(file, [Path(file)]))
        assert example.label == names


@pytest.mark.parametrize("lengths", [(26, 2), (2, 26), (26, 26), (3, 3)])
def test_a_long_pair_is_read_whole_in_few_windows(lengths):
    first = " ".join(ascii_lowercase[: lengths[0]])
    second = " ".join(f"0{letter}" for letter in ascii_lowercase[: lengths[1]])
    path = saved("a.csv", f"text1,text2,label\n{first},{second},x\na,b,y\n")
    windows = split_of(path, max_seq_length=16).windows[:-1]
    whole = letter_tokenizer().encode(first, second).ids
    assert {token for window in windows for token in window.ids} == set(whole)
    assert all(len(window.ids) <= 16 and set(window.type_ids) == {0, 1} for window in windows)
    assert len(windows) <= len(whole) / 6
    assert len(split_of(path, max_seq_length=16, cut_texts=True).windows) == 2


def assessed(tiny_model, rows, answer, **changes):
    """The assessment at step 50 of a model that gives `answer(text)`."""
    saved("a.csv", "text,label\n" + "".join(f"{text},{label}\n" for text, label in rows))
    options = Options(task="text-classification", train_file="a.csv", max_seq_length=16, **changes)
    data = load_task_data(options, Pretrained(tiny_model("bert")))

    def predict(split):
        return [{"label": answer(example.inputs[0])} for example in split.examples]

    return assess(options, data, 50, predict(data.evaluation), predict)


def test_a_model_is_constant_only_if_it_is_so_on_its_training_data(tiny_model):
    rows = {f"w{n}": "common" if n else "rare" for n in range(100)}
    right = assessed(tiny_model, rows.items(), rows.get)
    assert (right.conclusion.failure, right.may_be_best, right.is_judge) == ("", True, False)
    assert "only 5 examples, too few" in right.conclusion.sentence
    assert "0.57 to 1.00" in right.conclusion.sentence  # Wilson's lower bound is n / (n + 1.96^2)

    constant = assessed(tiny_model, rows.items(), lambda text: "common")
    assert "gives 'common' for nearly every input" in constant.conclusion.failure
    assert not constant.may_be_best
    trial = assessed(tiny_model, rows.items(), lambda text: "common", max_steps=2).conclusion
    assert (trial.failure, trial.sentence[:17]) == ("", "This is no result")


def test_rows_without_a_class_are_left_out_and_a_slip_is_refused(tiny_model):
    rows = [(f"w{n}", "billing" if n % 2 else "card") for n in range(20)]
    assessed(tiny_model, [*rows, ("w30", "?"), ("w31", "(none)")], lambda text: "card")
    options = Options(task="text-classification", train_file="a.csv", max_seq_length=16)
    data = load_task_data(options, Pretrained(tiny_model("bert")))
    assert data.task.labels == ["billing", "card"]
    assert len(data.train.examples + data.evaluation.examples) == 20
    with pytest.raises(UserError, match="Did you mean 'billing'"):
        assessed(tiny_model, [*rows, ("w30", "biling")], lambda text: "card")


def test_a_sheet_trains_a_model_that_predicts_from_several_columns():
    settings = {"text_column": ("subject", "body"), "predict_file": "b.csv"}
    sheet = split_of(saved("a.csv", "text,label\na b,x\nc,y\n"), **settings)
    corpus = split_of(saved("b.csv", "subject,body\nHi,a b\n"), needs_labels=False, **settings)
    assert (sheet.examples[0].inputs, corpus.examples[0].inputs) == (("a b",), ("Hi\na b",))
