import json
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support.encoders import save_sentence_encoder, save_vision_model
from support.formats import classified, expected_of, unpack
from support.routing import CLASSIFY, off_topic, read_table, write_table
from support.scripts import EMBED, refusal, run_here
from support.text import topical_rows

from byolkit.embedding.classifier import Classifier
from byolkit.embedding.embedders import TextEmbedder
from byolkit.formats.trained_rows import text_hash, write_trained_rows
from byolkit.retrieval import Index

FILES = {"labels_file": "labels.csv", "input": "new.csv", "output": "out.csv"}


def labelled(model, known, texts, **options):
    write_table("labels.csv", "text,label" + ",purpose" * (len(known[0]) > 2), known)
    write_table("new.csv", "text", [[text] for text in texts])
    assert run_here(CLASSIFY, model=model, **FILES, **options) == 0
    return read_table()


def accuracy_in(printed):
    return [float(n) for n in re.search(r"Accuracy (\S+) .* (\S+) to (\S+)\)", printed).groups()]


def test_one_example_a_class_is_enough_and_every_row_keeps_its_place(topical, tiny_model, capsys):
    names = ["=1+1", "-1", "two\nlines", "003.10"]
    texts, _ = zip(*topical_rows(13), strict=True)
    write_table("labels.csv", "text,label", zip(texts, names, strict=False))
    rows = [(f"00{n}", text) for n, text in enumerate(texts[4:])]
    write_table("new.csv", "id,text", [("@a", ""), *rows])
    assert run_here(CLASSIFY, model=topical, save_classifier="saved", **FILES) == 0
    printed = capsys.readouterr()
    assert "new.csv, line 2" in printed.err
    assert "accuracy is unknown" in printed.out
    blank, *found = read_table()
    assert list(blank) == ["id", "label", "score", "guess", "runner_up", "text"]
    assert list(blank.values()) == ["@a", "", "", "", "", ""]
    assert [row["label"] for row in found] == (["'=1+1", *names[1:]] * 3)[:9]
    assert [(row["id"], row["text"]) for row in found] == rows
    assert all(row["label"] == row["guess"] != row["runner_up"] for row in found)

    files = {"model": topical, "input": "new.csv", "output": "out.csv"}
    middle = np.median([float(row["score"]) for row in found]) + 1e-6
    assert run_here(CLASSIFY, classifier="saved", threshold=middle, **files) == 0
    kept = [row if float(row["score"]) > middle else row | {"label": ""} for row in found]
    assert read_table()[1:] == kept != found
    other = files | {"model": tiny_model("bert")}
    assert "another model's vectors" in refusal(capsys, CLASSIFY, classifier="saved", **other)
    assert "not one that" in refusal(capsys, CLASSIFY, classifier="labels.csv", **files)
    assert "would overwrite" in refusal(
        capsys, CLASSIFY, labels_file="labels.csv", save_classifier="labels.csv", **files
    )
    Index.build("index", {"a": "w1"}, model=str(topical))
    assert "search_coil.py search" in refusal(
        capsys, CLASSIFY, classifier="saved", **files | {"model": "index"}
    )


@pytest.mark.parametrize("shots", [1, 10])
def test_a_row_of_no_class_gets_only_a_guess_even_with_two_classes(topical, shots):
    own = [text for text, _ in topical_rows(30, seed=1, topics=2)]
    rows = labelled(topical, list(topical_rows(2 * shots, topics=2)), own + off_topic(30))
    scores = [float(row["score"]) for row in rows]
    assert np.median(scores[:30]) > 0.9
    assert np.median(scores[30:]) < 0.3
    assert all(row["label"] for row in rows[:30])
    assert sum(bool(row["label"]) for row in rows[30:]) <= (3 if shots == 1 else 0)
    assert {row["guess"] for row in rows[30:]} == {"topic 0", "topic 1"}


def test_the_threshold_travels_and_a_users_label_stays(topical, capsys):
    known = [(text, label, "check") for text, label in topical_rows(60)]
    known[7] = (known[7][0], "topic 0", "check")
    known.append(("@w20 w21", "topic 1", "fit"))
    texts = [known[7][0], "@w20 w21", *off_topic(3), *(text for text, _ in topical_rows(8, 1))]
    rows = labelled(topical, known, texts, precision=0.9, save_classifier="saved")
    suspects = capsys.readouterr().out.split("Suspect")[1].splitlines()
    assert suspects[1].startswith("  labels.csv, line 9: labelled topic 0, but looks like topic 3")
    assert [(row["label"], row["guess"]) for row in rows[:1]] == [("topic 0", "topic 3")]
    assert (rows[1]["label"], rows[1]["text"]) == ("topic 1", "'@w20 w21")
    assert [bool(row["label"]) for row in rows[2:]] == [False] * 3 + [True] * 8
    assert all(row["guess"] for row in rows)
    files = {"model": topical, "classifier": "saved", "input": "new.csv", "output": "out.csv"}
    assert run_here(CLASSIFY, **files) == 0
    assert read_table()[2:] == rows[2:]


def test_repeats_and_lone_classes_do_not_flatter_the_accuracy(tiny_model, capsys):
    rng = np.random.default_rng(0)
    rows = [(text, str(rng.integers(2))) for text, _ in topical_rows(60)]
    lone = [(f"w{n}", f"alone {n}") for n in range(20, 30)]
    figures = []
    for known in (rows, rows * 2 + [(text + " !", label) for text, label in rows], rows + lone):
        labelled(tiny_model(), known, ["w1"])
        figures.append(accuracy_in(printed := capsys.readouterr().out))
    assert figures[0] == figures[1]
    assert figures[0][1] < 0.5 < figures[0][2] < figures[0][1] + 0.26  # labels by a coin
    assert "on 70 rows" in printed
    assert re.search(r"alone 20 +1 +1 +\S+ +0.000", printed)
    assert "taken for" in printed


def test_only_check_rows_give_a_sheets_accuracy(topical, capsys):
    chosen = [(text, label, "fit") for text, label in topical_rows(40)]
    labelled(topical, chosen, ["w1"])
    assert "accuracy is unknown" in capsys.readouterr().out
    drawn = [(text, "topic 0", "check") for text, _ in topical_rows(8, seed=1)]
    labelled(topical, [*chosen, *drawn], ["w1"])
    assert accuracy_in(capsys.readouterr().out) == [0.25, 0.071, 0.591]  # Wilson's, for 2 of 8


@pytest.mark.parametrize("content", ["w60_w61\nw75\nw90\n", "label\nw60_w61\nw75\nw90\n"])
def test_class_names_alone_will_do(topical, content):
    name = "names.csv" if content.startswith("label") else "names.txt"
    Path(name).write_text(content)
    write_table("new.csv", "text,topic", topical_rows(60, topics=3))
    options = FILES | {"labels_file": name, "unlabelled_file": "new.csv"}
    assert run_here(CLASSIFY, model=topical, **options) == 0
    assert [row["label"] for row in read_table()] == ["w60_w61", "w75", "w90"] * 20


@pytest.mark.parametrize("content", ["text\nw1\nw2\n", "id,label\n1,a\n2,b\n"])
def test_a_corpus_or_a_table_of_ids_is_no_list_of_names(topical, content, capsys):
    Path("labels.csv").write_text(content)
    assert "column" in refusal(capsys, CLASSIFY, model=topical, labels_file="labels.csv")


def test_labels_come_from_the_whole_text_and_embed_counts_what_it_cut(topical, capsys):
    encoder = save_sentence_encoder("encoder", topical, length=16)
    disclaimer = " ".join(off_topic(6))
    rows = [(f"{disclaimer} {text}", label) for text, label in topical_rows(28, topics=2)]
    found = labelled("encoder", rows[:12], [text for text, _ in rows[12:]] + ["w60"])
    assert [row["label"] for row in found[:-1]] == [label for _, label in rows[12:]]
    assert "repeat" not in capsys.readouterr().out
    assert run_here(EMBED, model="encoder", input="new.csv", output="v.npy") == 0
    assert "16 of the texts are longer" in capsys.readouterr().err
    expected = encoder.encode([row["text"] for row in found])
    np.testing.assert_allclose(np.load("v.npy"), expected, atol=1e-5)


def test_a_classifier_refuses_all_that_changes_a_vector(topical, capsys):
    from sentence_transformers.sentence_transformer.modules import Dense

    encoder = save_sentence_encoder("plain", topical)
    encoder.append(Dense(16, 8)).save("encoder", create_model_card=False)
    labelled("encoder", list(topical_rows(4)), ["w1"], save_classifier="saved")
    files = {"classifier": "saved", "input": "new.csv", "output": "out.csv"}
    changes = {
        "length": ("sentence_bert_config.json", {"max_seq_length": 9}),
        "case": ("sentence_bert_config.json", {"do_lower_case": True}),
        "activation": ("2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}),
        "heads": ("config.json", {"num_attention_heads": 4}),
    }
    for name in (*changes, "weights", "same"):
        shutil.copytree("encoder", name)
    for name, (file, change) in changes.items():
        Path(name, file).write_text(json.dumps(json.loads(Path(name, file).read_text()) | change))
    dense = load_file("encoder/2_Dense/model.safetensors")
    save_file({key: -value for key, value in dense.items()}, "weights/2_Dense/model.safetensors")
    for name in (*changes, "weights"):
        assert "another model's" in refusal(capsys, CLASSIFY, model=name, **files)
    assert "another model's" in refusal(capsys, CLASSIFY, model="same", prompt="w1 ", **files)
    assert run_here(CLASSIFY, model="same", **files) == 0


def test_an_old_classifier_keeps_to_the_final_model_of_its_run(tiny_model):
    unpack("a35dc10")
    shutil.rmtree("text/best", ignore_errors=True)
    shutil.copytree(tiny_model("bert"), "text/best")
    manifest = {"format_version": 1, "kind": "text", "metric": "eval_map", "step": 0, "value": 1}
    Path("text/best/byolkit.json").write_text(json.dumps(manifest))
    then = expected_of("a35dc10")["regression"]
    close = [v if isinstance(v, str) else pytest.approx(v, abs=1e-4) for v in then]
    assert classified("regression", "text", "corpus.txt") == close


def test_a_second_round_encodes_only_what_is_new(topical, monkeypatch, capsys):
    encoded = []
    original = TextEmbedder.vectors
    monkeypatch.setattr(TextEmbedder, "vectors", lambda s, t: encoded.extend(t) or original(s, t))
    known = list(topical_rows(8))
    first = labelled(topical, known, off_topic(5), cache_dir="cache")
    encoded.clear()
    assert labelled(topical, known, [*off_topic(5), "w3"], cache_dir="cache")[:5] == first
    assert encoded == ["w3"]
    next(Path("cache").iterdir()).write_text("damaged" * 100)
    assert len(labelled(topical, known, off_topic(5), cache_dir="cache")) == 5
    assert "Delete it" in capsys.readouterr().err


def test_images_are_sorted_into_folders_and_the_originals_stay(pictures, capsys):
    save_vision_model("start", "timm/test_resnet")
    for name, folder in (("cross", "a"), ("ring", "b"), ("ring", "c")):
        for place in (Path("known", name), Path("new", folder)):
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(min((pictures / name).iterdir()), place / "x.png")
    Path("new/broken.png").write_text("no")
    options = {"model": "start", "input": "new", "output": "out.csv"}
    assert run_here(CLASSIFY, labels_file="known", save_classifier="saved", **options) == 0
    found = [("new/a/x.png", "cross"), ("new/b/x.png", "ring"), ("new/broken.png", "")]
    assert [(row["id"], row["guess"]) for row in read_table()][:3] == found
    other = {"classifier": "saved", "image_fit": "crop"}
    assert "image setting" in refusal(capsys, CLASSIFY, **options, **other)

    rows = [("known/cross/x.png", "../out"), ("known/ring/x.png", "_unsure")]
    options |= {"labels_file": write_table("l.csv", "path,label", rows), "output_dir": "sorted"}
    assert run_here(CLASSIFY, **options) == 0
    copies = sorted(str(path) for path in Path("sorted").rglob("*.png"))
    assert copies == [f"sorted/{n}.png" for n in ("%2E.%2Fout/x", "%5Funsure/x-1", "%5Funsure/x")]
    assert Path(copies[0]).read_bytes() == Path("new/a/x.png").read_bytes()
    assert "holds files" in refusal(capsys, CLASSIFY, **options)
    assert "beside --input" in refusal(capsys, CLASSIFY, **options | {"output_dir": "new/in"})


def test_a_tickets_number_makes_no_other_text(tiny_model, capsys):
    rows = list(dict(topical_rows(30)).items())
    tickets = [
        (f"please help with {text} #{10_001 + 970 * n}", label)
        for n, (text, label) in enumerate(rows * 3)
    ]
    labelled(tiny_model(), tickets, ["w1"])
    assert f"Fitting on {len(rows)} rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ({"save_classifier": "jan.csv"}, "did not write"),
        ({"output": "to_label.csv"}, "did not write"),
        ({"metrics_file": "package.json"}, "did not write"),
        ({"output": "a.xlsx"}, "CSV file"),
    ],
)
def test_no_output_takes_the_place_of_another_kind_of_file(output, cause, capsys):
    for name in ("a.csv", *output.values()):
        Path(name).write_text("mine")
    files = {"labels_file": "a.csv", "input": "a.csv", "output": "out.csv"}
    assert cause in refusal(capsys, CLASSIFY, model="encoder", **files | output)


def test_an_unreadable_row_keeps_its_guess_and_teaches_nothing(topical, capsys):
    known = [*topical_rows(12, topics=2), ("\N{THUMBS UP SIGN}", "topic 1")]
    texts = ["\N{POUTING FACE}", "\N{THUMBS UP SIGN}", *(text for text, _ in topical_rows(9, 1, 2))]
    angry, pleased, *others = labelled(topical, known, texts, threshold=0)
    assert (angry["label"], angry["score"]) == ("", "0.000000")
    assert angry["guess"]
    assert pleased["label"] == "topic 1"
    assert all(row["label"] for row in others)
    assert "Fitting on 12 rows" in capsys.readouterr().out


def sheet_rows(count, seed, purpose, topics=4):
    return [(text, label, purpose) for text, label in topical_rows(count, seed, topics)]


def test_blank_check_rows_are_evidence_and_rows_like_them_get_no_label(topical):
    checks = sheet_rows(60, 1, "check")[::-1]
    known = sheet_rows(9, 0, "fit", topics=3)
    known += [(text, "" if label == "topic 3" else label, why) for text, label, why in checks]
    texts, truth = zip(*topical_rows(40, seed=2), strict=True)
    rows = labelled(topical, known, texts, metrics_file="m.json", save_classifier="saved")
    assert [row["label"] for row in rows] == ["" if name == "topic 3" else name for name in truth]
    assert Classifier.load(Path("saved")).labels == ["topic 0", "topic 1", "topic 2"]
    figures = json.loads(Path("m.json").read_text())
    assert figures["random_rows"] == 60
    assert figures["chosen"]["coverage"] == 0.75
    assert figures["classes"][0] == {
        "label": "topic 0",
        "labelled_rows": 18,
        "random_rows": 15,
        "precision": 1,
        "recall": 1,
    }
    assert (figures["input"]["labelled"], figures["input"]["left_for_review"]) == (30, 10)


def test_a_precision_that_the_check_rows_cannot_show_labels_nothing(topical, capsys):
    known = sheet_rows(12, 0, "fit") + sheet_rows(8, 1, "check")
    texts = [text for text, _ in topical_rows(8, seed=2)]
    rows = labelled(topical, known, texts, precision=0.95, save_classifier="saved")
    assert "8 check rows cannot show a precision of 0.95" in capsys.readouterr().err
    assert all(row["guess"] and not row["label"] for row in rows)
    labelled(topical, known[:12], texts, precision=0.95)
    assert "nothing was measured" in capsys.readouterr().err


def test_trained_rows_and_bulk_rows_are_no_evidence(topical, capsys):
    shutil.copytree(topical, "tuned")
    seen = list(topical_rows(40))
    write_trained_rows(Path("tuned"), [text_hash(text.upper()) for text, _ in seen])
    unseen = [(text, "topic 0") for text, _ in topical_rows(8, seed=1)]
    labelled("tuned", seen + unseen, ["w1"])
    assert accuracy_in(capsys.readouterr().out)[0] == 0.25
    labelled(topical, sheet_rows(40, 0, "bulk"), ["w1"])
    assert "accuracy is unknown" in capsys.readouterr().out


def test_a_folder_of_sheets_gives_all_rounds_and_the_later_label(topical, capsys):
    Path("seen").mkdir()
    Path("seen/report.html").touch()
    first, second = sheet_rows(8, 0, "fit", topics=2), sheet_rows(8, 1, "fit")
    corrected = (first[0][0], "topic 1", "fit")
    write_table("seen/to_label.csv", "text,label,purpose", first)
    write_table("seen/to_label-2.csv", "text,label,purpose", [corrected, *second])
    write_table("new.csv", "text", [row[:1] for row in (*first, *sheet_rows(4, 2, ""))])
    assert run_here(CLASSIFY, model=topical, **FILES | {"labels_file": "seen"}) == 0
    found = [row["label"] for row in read_table()]
    assert found[:2] + found[-2:] == ["topic 1", "topic 1", "topic 2", "topic 3"]

    options = {"model": topical, "labels_file": "seen", "input": "new.csv"}
    assert run_here(CLASSIFY, output="seen/predictions.csv", **options) == 0
    assert "as input" in refusal(capsys, CLASSIFY, output="seen/to_label-3.csv", **options)


def test_texts_that_excel_lost_are_restored_by_id(topical, capsys):
    rows = [
        (f"-k{n}X", f"{text} \u4e2d\u6587", label)
        for n, (text, label) in enumerate(topical_rows(20))
    ]
    write_table("new.csv", "id,text", [row[:2] for row in rows])
    outputs = []
    for encoding in ("utf-8", "ascii"):
        sheet = [
            (f"'{key}", text.encode(encoding, "replace").decode(), label)
            for key, text, label in rows[:8]
        ]
        write_table("labels.csv", "id,text,label", sheet)
        assert run_here(CLASSIFY, model=topical, **FILES) == 0
        assert "keep your own label: 8." in capsys.readouterr().out
        outputs.append(read_table())
    assert outputs[0] == outputs[1]
    assert [(row["id"], row["text"], row["label"]) for row in outputs[0]] == rows

    write_table("labels.csv", "id,text,label", [(key, "?" * 9, label) for key, _, label in rows])
    assert "CSV UTF-8" in refusal(capsys, CLASSIFY, model=topical, **FILES)


def test_only_the_columns_that_are_asked_for_leave_the_table(topical, capsys):
    write_table("labels.csv", "text,label", topical_rows(8))
    rows = [(f"4111-{n}", text, "=old", n) for n, (text, _) in enumerate(topical_rows(3, seed=1))]
    write_table("new.csv", "card number,text,label,day", rows)
    files = FILES | {"save_classifier": "saved", "metrics_file": "m.json"}
    assert run_here(CLASSIFY, model=topical, keep_columns=["day", "label"], **files) == 0
    kept = [list(row.items())[6:] for row in read_table()]
    assert kept == [[("day", str(n)), ("input_label", "'=old")] for n in range(3)]
    assert not any(b"4111-" in Path(name).read_bytes() for name in ("out.csv", "saved", "m.json"))
    assert not any(text.encode() in Path("saved").read_bytes() for text, _ in topical_rows(8))
    assert run_here(CLASSIFY, model=topical, keep_columns="all", **files) == 0
    assert list(read_table()[0])[6:] == ["card number", "input_label", "day"]
    assert "mean day?" in refusal(capsys, CLASSIFY, model=topical, keep_columns="dy", **files)


def several_topics(count, seed):
    """Each row has none, one or two of the topics 0 to 2. Topic 3 is nobody's label."""
    rows = list(topical_rows(2 * count, seed))
    others = rows[count:]
    random.Random(seed).shuffle(others)
    for (first, one), (second, other) in zip(rows, others, strict=False):
        yield f"{first} {second}", sorted({one, other} - {"topic 3"})


def test_several_labels_a_row_travel_with_the_classifier(topical, capsys):
    known = [(text, json.dumps(names[::-1])) for text, names in several_topics(120, 0)]
    texts, truth = zip(*several_topics(48, 1), strict=True)
    rows = labelled(topical, known, texts, multi_label=True, save_classifier="saved")
    assert "Micro F1" in capsys.readouterr().out
    assert {len(names) for names in truth} == {0, 1, 2}
    assert [row["label"] for row in rows] == ["|".join(names) for names in truth]
    assert all(row["guess"] == row["label"] for row in rows if row["label"])
    assert all(row["guess"] and row["runner_up"] not in row["guess"] for row in rows)
    files = {"classifier": "saved", "input": "new.csv", "output": "out.csv"}
    assert run_here(CLASSIFY, model=topical, **files) == 0
    assert [row["label"] for row in read_table()] == [row["label"] for row in rows]
    assert "--multi_label" in refusal(capsys, CLASSIFY, model=topical, **FILES)
