"""The scores on labelled rows against scikit-learn, and the interval against scipy."""

import numpy as np
import pytest
import scipy.stats
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize

from byolkit.metrics.labelled import Change, changes, judge, score_examples, scores


def clouds(noise, seed=0, sizes=(90, 60, 40, 12)):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centres = np.random.default_rng(0).normal(size=(len(sizes), 12))
    return centres[labels] + np.random.default_rng(seed).normal(0, noise, (len(labels), 12)), labels


def test_the_scores_equal_scikit_learns():
    vectors, labels = clouds(1.5, sizes=(400, 150, 40, 3, 1))
    vectors[5] = vectors[450]  # a tie across classes
    found, cosines = scores(score_examples(vectors, labels)), cosine_similarity(vectors).round(9)
    precisions = [
        average_precision_score(np.delete(labels == label, row), np.delete(cosines[row], row))
        for row, label in enumerate(labels[:-1])
    ]
    assert found["eval_map"] == pytest.approx(np.mean(precisions), abs=1e-5)
    nearest = NearestNeighbors(n_neighbors=1, metric="cosine").fit(vectors).kneighbors()[1][:, 0]
    assert found["eval_1nn_accuracy"] == pytest.approx(
        (labels[nearest] == labels).mean(), abs=0.002
    )


@pytest.mark.parametrize("shots", [1, 5])
def test_each_draw_is_the_nearest_mean_of_its_shots_on_the_other_rows(shots):
    vectors, labels = clouds(1.5, sizes=(30, 20, 3))
    marks = score_examples(vectors, labels)[f"eval_{shots}shot_accuracy"]
    assert len({np.isnan(draw).tobytes() for draw in marks}) == 20
    for draw in marks:
        given = np.isnan(draw)
        assert np.bincount(labels[given]).tolist() == [shots, shots, min(shots, 3)]
        means = [normalize(vectors)[given & (labels == label)].mean(0) for label in range(3)]
        guesses = cosine_similarity(vectors[~given], means).argmax(1)
        assert draw[~given].tolist() == (guesses == labels[~given]).tolist()


@pytest.mark.parametrize("value", [1.0, 0.0, np.nan])
def test_a_collapsed_encoder_scores_chance_on_rows_sorted_by_label(value):
    found = scores(score_examples(np.full((200, 8), value), np.repeat(np.arange(4), 50)))
    assert list(found.values()) == pytest.approx([0.25] * 5, abs=0.02)


def test_five_shots_are_left_out_where_no_class_has_six_rows():
    assert "eval_5shot_accuracy" not in score_examples(*clouds(1, sizes=(5, 4)))


def test_the_interval_is_the_paired_bootstraps():
    before, after = (score_examples(*clouds(noise)) for noise in (2.0, 1.8))
    gains = (after["eval_map"] - before["eval_map"])[0]
    reference = scipy.stats.bootstrap([gains], np.mean, method="percentile", rng=0)
    change = changes(before, after)["eval_map"]
    width = change.high - change.low
    assert change[2:] == pytest.approx(tuple(reference.confidence_interval), abs=0.1 * width)


@pytest.mark.parametrize(
    ("noise", "verdict"),
    [(1.0, "better"), (3.0, "worse"), (2.0, "no clear change"), (1.99, "no clear change")],
)
def test_the_verdict(noise, verdict):
    found, sentence = judge(
        changes(score_examples(*clouds(2.0)), score_examples(*clouds(noise))), 202
    )
    assert found == verdict
    assert verdict in sentence


def test_a_fall_in_another_score_is_never_hidden():
    flat, rise, fall = (
        Change(0.5, 0.5, -0.1, 0.1),
        Change(0.5, 0.6, 0.05, 0.15),
        Change(0.5, 0.4, -0.15, -0.05),
    )
    assert judge({"eval_map": flat, "eval_1nn_accuracy": fall}, 100)[0] == "worse"
    verdict, sentence = judge({"eval_map": rise, "eval_1nn_accuracy": fall}, 100)
    assert verdict == "better"
    assert "eval_1nn_accuracy clearly fell" in sentence
    assert judge({"eval_map": rise}, 6)[0] == "no clear change"
