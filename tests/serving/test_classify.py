import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.preprocessing import normalize
from support.encoders import save_sentence_encoder, save_vision_model
from support.formats import classified, expected_of, unpack
from support.routing import CLASSIFY, off_topic, read_table, write_table
from support.scripts import EMBED, import_script, refusal, run_here
from support.text import topical_rows

from byolkit.embedding.classifier import Classifier, one_hot
from byolkit.embedding.embedders import TextEmbedder
from byolkit.neighbors.search import SmoothedCorpus
from byolkit.retrieval import Index

FILES = {"labels_file": "labels.csv", "input": "new.csv", "output": "out.csv"}


def routed(model, known, texts, **options):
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
    assert "new.csv, line 2: blank" in printed.err
    assert "accuracy is unknown" in printed.out
    blank, *found = read_table()
    assert list(blank) == ["id", "label", "score", "guess", "runner_up", "text"]
    assert list(blank.values()) == ["'@a", "", "", "", "", ""]
    assert [row["label"] for row in found] == (["'=1+1", *names[1:]] * 3)[:9]
    assert [(row["id"], row["text"]) for row in found] == rows
    assert all(row["label"] == row["guess"] != row["runner_up"] for row in found)

    files = {"model": topical, "input": "new.csv", "output": "out.csv"}
    middle = np.median([float(row["score"]) for row in found]) + 1e-6
    assert run_here(CLASSIFY, classifier="saved", threshold=middle, **files) == 0
    kept = [row | {"label": row["label"] * bool(float(row["score"]) > middle)} for row in found]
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
def test_a_row_of_no_class_scores_low_even_with_two_classes(topical, shots):
    own = [text for text, _ in topical_rows(30, seed=1, topics=2)]
    rows = routed(topical, list(topical_rows(2 * shots, topics=2)), own + off_topic(30))
    scores = [float(row["score"]) for row in rows]
    assert np.median(scores[:30]) > 0.9
    assert np.median(scores[30:]) < 0.3


def test_the_threshold_travels_and_a_users_label_stays(topical, capsys):
    known = [(text, label, "check") for text, label in topical_rows(60)]
    known[7] = (known[7][0], "topic 0", "check")
    known.append(("@w20 w21", "topic 1", "fit"))
    texts = [known[7][0], "@w20 w21", *off_topic(3), *(text for text, _ in topical_rows(8, 1))]
    rows = routed(topical, known, texts, precision=0.9, save_classifier="saved")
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
        routed(tiny_model(), known, ["w1"])
        figures.append(accuracy_in(printed := capsys.readouterr().out))
    assert figures[0] == figures[1]
    assert figures[0][1] < 0.5 < figures[0][2] < figures[0][1] + 0.26  # labels by a coin
    assert "on 70 rows" in printed
    assert ["alone", "20", "1", "1", "0"] in [line.split() for line in printed.splitlines()]
    assert "taken for" in printed


def test_only_check_rows_give_a_sheets_accuracy(topical, capsys):
    chosen = [(text, label, "fit") for text, label in topical_rows(40)]
    routed(topical, chosen, ["w1"])
    assert "accuracy is unknown" in capsys.readouterr().out
    drawn = [(text, "topic 0", "check") for text, _ in topical_rows(8, seed=1)]
    routed(topical, [*chosen, *drawn, ("w5", "", "check")], ["w1"])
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
def test_a_pile_or_a_table_of_ids_is_no_list_of_names(topical, content, capsys):
    Path("labels.csv").write_text(content)
    assert "column" in refusal(capsys, CLASSIFY, model=topical, labels_file="labels.csv")


def test_labels_come_from_the_whole_text_and_embed_counts_what_it_cut(topical, capsys):
    encoder = save_sentence_encoder("encoder", topical, length=16)
    disclaimer = " ".join(off_topic(6))
    rows = [(f"{disclaimer} {text}", label) for text, label in topical_rows(28, topics=2)]
    found = routed("encoder", rows[:12], [text for text, _ in rows[12:]] + ["w60"])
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
    routed("encoder", list(topical_rows(4)), ["w1"], save_classifier="saved")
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
    encoded, original = [], TextEmbedder._vectors
    monkeypatch.setattr(TextEmbedder, "_vectors", lambda s, t: encoded.extend(t) or original(s, t))
    known = list(topical_rows(8))
    first = routed(topical, known, off_topic(5), cache_dir="cache")
    encoded.clear()
    assert routed(topical, known, [*off_topic(5), "w3"], cache_dir="cache")[:5] == first
    assert encoded == ["w3"]
    next(Path("cache").iterdir()).write_text("damaged" * 100)
    assert len(routed(topical, known, off_topic(5), cache_dir="cache")) == 5
    assert "Delete it" in capsys.readouterr().err


def test_pictures_are_sorted_into_folders_and_the_originals_stay(pictures, capsys):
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


def blobs(count, classes, noise, seed=0):
    """Unit vectors about `classes` axes, with a direction that all share, and their classes."""
    labels = np.arange(count) % classes
    scatter = noise * np.random.default_rng(seed).normal(size=(count, 48))
    return normalize(np.eye(48)[labels] + np.eye(48)[-1] + scatter).astype(np.float32), labels


def fitted(vectors, classes, pile=None):
    script, names = import_script(CLASSIFY), [str(n) for n in np.unique(classes)]
    known = script.Labelled(vectors, classes, names, np.array([""] * len(classes)))
    return script.fit(known, -blobs(20, 20, 0.3)[0], pile)


@pytest.mark.parametrize("noise", [0.25, 0.5])
def test_the_score_is_the_chance_of_being_right_and_the_precision_holds(noise):
    classifier, held = fitted(*blobs(200, 10, noise))
    vectors, classes = blobs(4000, 10, noise, seed=1)
    scores = classifier.scores(vectors)
    is_right, scores = scores.argmax(1) == classes, scores.max(1)
    for part in np.array_split(scores.argsort(), 4):
        assert scores[part].mean() == pytest.approx(is_right[part].mean(), abs=0.1)
    were_right = held.argmax(1) == np.arange(200) % 10
    threshold = import_script(CLASSIFY).threshold_for(0.8, held.max(1), were_right)
    assert is_right[scores >= threshold].mean() > 0.75


@pytest.mark.parametrize(("noise", "gain"), [(1, -0.02), (8, 0.05)])
def test_it_is_no_worse_than_class_means_and_beats_them_on_uneven_noise(noise, gain):
    rng, labels = np.random.default_rng(0), np.arange(1200) % 4
    vectors = 2 * np.eye(4, 20)[labels] + rng.normal(size=(1200, 20))
    vectors[:, 0] += noise * rng.normal(size=1200)
    vectors = normalize(vectors).astype(np.float32)
    means = normalize([vectors[:120][labels[:120] == n].mean(0) for n in range(4)])
    theirs = ((vectors[120:] @ means.T).argmax(1) == labels[120:]).mean()
    classifier = Classifier.fit("abcd", vectors[:120], one_hot(labels[:120], 4))
    assert (classifier.scores(vectors[120:]).argmax(1) == labels[120:]).mean() >= theirs + gain


def test_many_rows_are_condensed_and_a_rare_class_survives():
    vectors, classes = blobs(6000, 3, 0.1)
    vectors[0], classes[0] = np.eye(48)[7], 3
    classifier = Classifier.fit("abcd", vectors, one_hot(classes, 4))
    assert len(classifier.anchors) < 2100
    assert (classifier(torch.tensor(vectors)).argmax(1).numpy() == classes).all()


def test_the_pile_is_used_where_it_helps(capsys):
    pile, classes = blobs(600, 6, 0.25, seed=1)
    right = [
        (fitted(*blobs(6, 6, 0.25), own)[0].scores(pile).argmax(1) == classes).mean()
        for own in (None, SmoothedCorpus(blobs(600, 6, 0.25, seed=2)[0], 6))
    ]
    assert right[1] > right[0] + 0.1

    # Here the labels cut across the corpus's clumps, along an axis that the corpus does not have.
    vectors, _ = blobs(120, 6, 0.02)
    sides = np.arange(120) // 6 % 2
    vectors[:, 20] = 0.05 * (2 * sides - 1)
    fitted(normalize(vectors), sides, SmoothedCorpus(blobs(900, 6, 0.02, seed=1)[0], 2))
    assert "are left out" in capsys.readouterr().out


def test_a_tickets_number_makes_no_other_text(tiny_model, capsys):
    rows = list(dict(topical_rows(30)).items())
    tickets = [(f"{text} #{1000 + 977 * n}", label) for n, (text, label) in enumerate(rows * 3)]
    routed(tiny_model(), tickets, ["w1"])
    assert f"Fitting on {len(rows)} rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("output", "cause"),
    [({"save_classifier": "model.safetensors"}, "of a model"), ({"output": "a.xlsx"}, "CSV file")],
)
def test_no_output_takes_the_place_of_another_kind_of_file(output, cause, capsys):
    for name in ("a.csv", *output.values()):
        Path(name).write_text("mine")
    files = {"labels_file": "a.csv", "input": "a.csv", "output": "out.csv"}
    assert cause in refusal(capsys, CLASSIFY, model="encoder", **files | output)
