"""The static student, against sentence-transformers, model2vec and onnxruntime."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from model2vec import StaticModel
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, StaticEmbedding
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize
from support.encoders import as_the_docs_serve, save_sentence_encoder
from support.models import sentences, tiny_config
from support.scripts import (
    EMBED,
    SCRIPTS,
    TEXT,
    assert_resumes_exactly,
    logged,
    refusal,
    run_forked,
    run_here,
    snapshot,
)
from support.text import table_of, topical_rows

from byolkit.jobs.static.student import load_teacher
from byolkit.text.encoder import TextEncoder

STATIC, EXPORT, CLASSIFY = (
    SCRIPTS / f"{name}.py" for name in ("train_static", "export", "classify")
)
TEXTS = [*sentences(5), *sentences(1, 1, 600, 700), "w1 🙂 w2"]


def toy_options(teacher, corpus, **changes):
    options = {"teacher": teacher, "train_file": corpus, "output_dir": "run", "report_to": "none"}
    options |= {"dim": 8, "max_steps": 4, "per_device_train_batch_size": 8, "num_lone_words": 20}
    return options | {"logging_steps": 1, "save_steps": 2, "eval_steps": 2} | changes


def embedded(model, texts):
    Path("in.txt").write_text("\n".join(texts))
    assert run_here(EMBED, model=model, input="in.txt", output="out.npy") == 0
    return np.load("out.npy")


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("static")
    (root / "corpus.txt").write_text("\n".join(sentences(600, 3, 2, 6)))
    (root / "labels.csv").write_text(table_of(topical_rows(40)))
    longer = {
        "dim": 16,
        "max_steps": 60,
        "save_steps": 60,
        "eval_steps": 60,
        "per_device_train_batch_size": 64,
    }
    places = {"labels_file": root / "labels.csv", "output_dir": root / "run"}
    assert (
        run_here(STATIC, **toy_options(tiny_model("bert"), root / "corpus.txt", **longer, **places))
        == 0
    )
    return root / "run"


def test_the_student_learns_its_teachers_similarities_on_new_texts(run, tiny_model):
    loss = logged(run, "eval_loss")
    assert loss[60] < loss[0] / 3
    texts = sentences(600, 9, 2, 6)[:40]
    teachers, students = (embedded(model, texts) for model in (tiny_model("bert"), run / "model"))
    centred, pairs = normalize(teachers) - normalize(teachers).mean(0), np.triu_indices(40, 1)
    similarities = [cosine_similarity(vectors)[pairs] for vectors in (centred, students)]
    assert np.corrcoef(*similarities)[0, 1] > 0.45


def test_other_libraries_give_our_vectors(run):
    ours, folder = embedded(run / "model", TEXTS), str(run / "model")
    np.testing.assert_allclose(SentenceTransformer(folder).encode(TEXTS), ours, atol=2e-3)
    np.testing.assert_allclose(StaticModel.from_pretrained(folder).encode(TEXTS), ours, atol=1e-3)
    assert not SentenceTransformer(folder).encode(["", "🙂"]).any()  # and so no NaN
    assert str(run.parent) not in (run / "model/README.md").read_text()


def test_the_comparison_centres_the_teacher_as_the_student_is(run, tiny_model, capsys):
    scoring = {"do_train": False, "labels_file": run.parent / "labels.csv"}
    texts, labels = zip(*dict(topical_rows(40)).items(), strict=True)
    vectors = normalize(embedded(tiny_model("bert"), texts))
    cosines = cosine_similarity(vectors - vectors.mean(0))
    same_class = np.equal.outer(labels, labels)
    others = ~np.eye(len(texts), dtype=bool)
    centred = [
        average_precision_score(same_class[n, o], cosines[n, o]) for n, o in enumerate(others)
    ]
    results = json.loads((run / "results.json").read_text())
    assert results["teacher_eval_map"] == pytest.approx(np.mean(centred), abs=1e-3)
    assert results["eval_map"] == pytest.approx(logged(run, "eval_map")[60], abs=5e-3)
    capsys.readouterr()
    assert run_here(STATIC, output_dir=run, **scoring) == 0
    table = capsys.readouterr().out.rpartition("teacher  ")[2]
    assert all(row in table for row in ("student", "eval_map", "weights", "texts a second"))


def test_a_resume_is_exact_and_two_processes_equal_one(tiny_model, corpus):
    options = toy_options(tiny_model("bert"), corpus)
    assert_resumes_exactly(STATIC, options, stops=[1, 2])
    run_forked(
        STATIC, processes=2, **options | {"output_dir": "two", "per_device_train_batch_size": 4}
    )
    assert logged("two", "loss") == pytest.approx(logged("run", "loss"), rel=1e-3)


@pytest.mark.parametrize("kind", ["ByteLevelBPETokenizer", "SentencePieceUnigramTokenizer"])
def test_other_tokenizers_and_lower_casing(kind, corpus):
    learner, special = getattr(tokenizers, kind)(), {"pad_token": "<pad>", "unk_token": "<unk>"}
    unknown = {"unk_token": "<unk>"} if "Unigram" in kind else {}
    learner.train_from_iterator(sentences(50), 300, special_tokens=[*special.values()], **unknown)
    tokenizer = tokenizers.Tokenizer.from_str(learner.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        "bare"
    )
    config = tiny_config("bert")
    config.vocab_size = 320
    transformers.AutoModel.from_config(config).save_pretrained("bare")
    save_sentence_encoder("teacher", "bare")
    Path("teacher/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    assert run_here(STATIC, **toy_options("teacher", corpus, max_steps=1)) == 0
    texts = [*TEXTS, "W1 W5", "w1 w5"]
    ours = embedded("run/model", texts)
    np.testing.assert_allclose(SentenceTransformer("run/model").encode(texts), ours, atol=2e-3)
    np.testing.assert_array_equal(ours[-1], ours[-2])
    assert np.isnan(embedded("run/model", [*TEXTS, "- ???"])[-1]).all()
    if unknown:  # the mark of a word's start is all that is left of it
        assert np.isnan(embedded("run/model", [*TEXTS, "🙂 🙂"])[-1]).all()


def test_others_static_models_give_their_own_librarys_vectors(run):
    tokenizer, rng = (
        tokenizers.Tokenizer.from_file(str(run / "model/tokenizer.json")),
        np.random.default_rng(0),
    )
    size, texts = tokenizer.get_vocab_size(), TEXTS[:5]
    rows, weights = rng.normal(size=(size, 6)).astype("f4"), rng.random(size).astype("f4")
    shared = StaticModel(rows[:9], tokenizer, weights=weights, token_mapping=np.arange(size) % 9)
    shared.save_pretrained("model2vec")
    np.testing.assert_allclose(embedded("model2vec", texts), shared.encode(texts), atol=1e-5)
    theirs = SentenceTransformer(
        modules=[StaticEmbedding(tokenizer, torch.tensor(rows)), Normalize()]
    )
    theirs.save("theirs", create_model_card=False)
    np.testing.assert_allclose(embedded("theirs", texts), theirs.encode(texts), atol=1e-5)


@pytest.mark.parametrize(("int8", "error"), [(False, 1e-4), (True, 0.05)])
def test_onnx_labels_as_classify_does_and_nothing_gets_no_label(int8, error, run):
    texts = [*(f"{text} w1" for text, _ in topical_rows(8)), *TEXTS, "", "xyzzy plugh"]
    with open("new.csv", "w") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    files = {"labels_file": run.parent / "labels.csv", "input": "new.csv", "output": "out.csv"}
    assert run_here(CLASSIFY, model=run, save_classifier="saved", threshold=0.3, **files) == 0
    assert run_here(EXPORT, model=run, classifier="saved", output_dir="onnx", int8=int8) == 0
    served = as_the_docs_serve(texts)
    with open("out.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert served["about"]["threshold"] == pytest.approx(0.3)
    assert served["scores"].max(1) == pytest.approx(
        [float(r["score"] or 0) for r in rows], abs=error
    )
    assert int8 or served["predicted"] == [row["label"] for row in rows]
    assert served["predicted"][-2:] == [row["label"] for row in rows[-2:]] == ["", ""]
    assert not as_the_docs_serve([""])["scores"].any()


def test_the_teachers_pass_takes_each_precision_and_caches_it_apart(tiny_model, corpus):
    ways = {
        "fp32": {},
        "int8": {"int8": True},
        "bf16": {"env": {"ACCELERATE_MIXED_PRECISION": "bf16"}},
    }
    centres = {}
    for name, way in ways.items():
        options = toy_options(tiny_model("bert"), corpus, output_dir=name, max_steps=1)
        assert run_here(STATIC, **options, cache_dir="cache", **way) == 0
        state = torch.load(f"{name}/checkpoint-1/training_state.pt", weights_only=True)
        centres[name] = state["target"]["centre"]  # the mean of the teacher's vectors
    for name in ("int8", "bf16"):
        assert 1e-6 < (centres[name] - centres["fp32"]).abs().max() < 0.01


def test_a_teacher_that_overflows_is_refused_and_not_cached(tiny_model, corpus, capsys):
    options = toy_options(tiny_model("bert"), corpus, cache_dir="cache")
    with mock.patch.object(TextEncoder, "vectors", lambda _, texts: texts.lengths[:, None] / 0):
        assert "NaN or infinity" in refusal(capsys, STATIC, **options)
    assert not list(Path("cache").glob("targets*/*"))


def test_another_scripts_run_folder_is_refused_and_kept(run, corpus, capsys):
    before = snapshot(run)
    assert run_here(TEXT, train_file=corpus, output_dir=run) == 2
    assert "is train_static.py's" in capsys.readouterr().err
    assert snapshot(run) == before
    Path("theirs").mkdir()
    Path("theirs/results.json").write_text("{}")
    Path("theirs/config.yaml").write_text("teacher: [a, b]\n")  # as the main job stores it
    assert "If another script began" in refusal(capsys, STATIC, output_dir="theirs")


def test_a_ruined_student_is_no_result(tiny_model, corpus, capsys):
    options = toy_options(tiny_model("bert"), corpus, learning_rate=20, eval_steps=4)
    assert "lower --learning_rate" in refusal(capsys, STATIC, **options)
    assert "lower --learning_rate" in refusal(
        capsys, EMBED, model="run", input=corpus, output="v.npy"
    )


def test_a_run_that_stored_no_prompt_resumes_without_one(tiny_model):
    shutil.copytree(tiny_model("bert"), "e5-small-v2")
    for is_resumed, expected in [(False, "query: "), (True, "")]:
        teacher = load_teacher("e5-small-v2", None, [], torch.device("cpu"), is_resumed=is_resumed)
        assert teacher.modules.prompt == expected


def test_a_static_model_is_no_teacher_or_base_model(run, corpus, capsys):
    assert "is a static model" in refusal(capsys, STATIC, **toy_options(run, corpus))
    assert "is a static model" in refusal(capsys, TEXT, model_name_or_path=run, train_file=corpus)
