"""The classifier, its calibration and its precision, on vectors whose classes are known."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from scipy.stats import beta
from sklearn.metrics import f1_score
from sklearn.preprocessing import normalize
from support.routing import CLASSIFY
from support.scripts import import_script

from byolkit.embedding.calibration import Calibrated, fit_calibrated
from byolkit.embedding.classifier import Classifier, one_hot
from byolkit.embedding.labelled import LabelledVectors
from byolkit.embedding.suspects import suspect_labels
from byolkit.jobs.classify.precision import NO_LABELS, PrecisionEstimate
from byolkit.jobs.classify.self_training import is_clearly_worse


def blobs(count, classes, noise, seed=0, shared=1):
    """Unit vectors about `classes` axes, with a direction that all share, and their classes."""
    labels = np.arange(count) % classes
    scatter = noise * np.random.default_rng(seed).normal(size=(count, 48))
    vectors = np.eye(48)[labels] + shared * np.eye(48)[-1] + scatter
    return normalize(vectors).astype(np.float32), labels


def fitted(vectors, classes, unlabelled=None):
    labelled = LabelledVectors.of([str(number) for number in classes], vectors)
    return import_script(CLASSIFY).fit(labelled, -blobs(20, 20, 0.3)[0], unlabelled)


@pytest.mark.parametrize(("noise", "shared"), [(0.25, 1), (0.5, 1), (0.4, 10)])
def test_the_score_is_the_probability_of_being_right_even_in_a_narrow_cone(noise, shared):
    classifier, _ = fitted(*blobs(200, 10, noise, shared=shared))
    vectors, classes = blobs(4000, 10, noise, seed=1, shared=shared)
    scores = classifier.scores(vectors)
    is_right = scores.argmax(1) == classes
    for part in np.array_split(scores.max(1).argsort(), 4):
        assert scores.max(1)[part].mean() == pytest.approx(is_right[part].mean(), abs=0.1)


@pytest.mark.parametrize(("noise", "gain"), [(1, -0.02), (8, 0.05)])
def test_it_is_no_worse_than_class_means_and_beats_them_on_uneven_noise(noise, gain):
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % 4
    vectors = 2 * np.eye(4, 20)[labels] + rng.normal(size=(1200, 20))
    vectors[:, 0] += noise * rng.normal(size=1200)
    vectors = normalize(vectors).astype(np.float32)
    means = normalize([vectors[:120][labels[:120] == n].mean(0) for n in range(4)])
    theirs = ((vectors[120:] @ means.T).argmax(1) == labels[120:]).mean()
    classifier = Classifier.fit("abcd", vectors[:120], one_hot(labels[:120], 4))
    assert (classifier.scores(vectors[120:]).argmax(1) == labels[120:]).mean() >= theirs + gain


def test_many_rows_are_condensed_and_a_rare_class_survives():
    vectors, classes = blobs(6000, 3, 0.1)
    vectors[0] = np.eye(48)[7]
    classes[0] = 3
    classifier = Classifier.fit("abcd", vectors, one_hot(classes, 4))
    assert len(classifier.anchors) < 2100
    assert (classifier(torch.tensor(vectors)).argmax(1).numpy() == classes).all()


def test_unlabelled_rows_are_used_where_they_help_and_do_no_harm_elsewhere():
    vectors, classes = blobs(600, 6, 0.25, seed=1)
    without, with_corpus = (
        (fitted(*blobs(6, 6, 0.25), corpus)[0].scores(vectors).argmax(1) == classes).mean()
        for corpus in (None, blobs(600, 6, 0.25, seed=2)[0])
    )
    assert with_corpus > without + 0.1

    # Here the labels cut across the corpus's clusters, along an axis that the corpus lacks.
    vectors, _ = blobs(120, 6, 0.02)
    sides = np.arange(120) // 6 % 2
    vectors[:, 20] = 0.05 * (2 * sides - 1)
    _, held_out = fitted(normalize(vectors), sides, blobs(900, 6, 0.02, seed=1)[0])
    _, without = fitted(normalize(vectors), sides)
    assert (held_out.argmax(1) == sides).mean() > (without.argmax(1) == sides).mean() - 0.03


@pytest.mark.parametrize(("losses", "is_worse"), [(1, False), (6, True)])
def test_one_lost_guess_is_chance_and_six_are_not(losses, is_worse):
    labelled = LabelledVectors.of(["a", "b"] * 20, blobs(40, 2, 0.1)[0])
    held_out = labelled.targets.copy()
    held_out[:losses] = 1 - held_out[:losses]
    results = (Calibrated(two_classes(), scores) for scores in (held_out, labelled.targets))
    assert is_clearly_worse(labelled, *results) == is_worse


def test_check_rows_score_as_the_rows_of_the_corpus_do():
    corpus, _ = blobs(600, 6, 0.4, seed=1)
    classifier, held_out = fitted(*blobs(120, 6, 0.4), corpus)
    assert classifier.num_pseudo_labelled
    assert held_out.max(1).mean() == pytest.approx(
        classifier.scores(corpus).max(1).mean(), abs=0.04
    )


def test_after_fine_tuning_the_doubtful_rows_are_still_in_domain():
    trained, classes = blobs(28, 2, 0.01)
    typical = np.vstack([blobs(270, 2, 0.02, seed=1)[0], blobs(30, 2, 0.3, seed=2)[0]])
    labelled = LabelledVectors.of(list(map(str, classes)), trained, trained_encoder=[True] * 28)
    classifier, _ = fit_calibrated(labelled, blobs(20, 2, 0.1, seed=3)[0], typical=typical)
    assert classifier.decide(classifier.scores(typical)).any(1).mean() > 0.96


def two_classes(*, multi_label=False):
    classifier = Classifier.fit("ab", *[np.eye(2, dtype=np.float32)] * 2, multi_label=multi_label)
    classifier.threshold = 0.25
    return classifier


def guesses(count, seed, floor):
    """Scores for two classes, and the probability that the first is right, which is lower."""
    logits = abs(np.random.default_rng(seed).normal(0, 4, count))
    scores = expit(np.c_[logits, -logits]).astype(np.float32)
    return scores, (1 - floor) * expit(0.7 * logits)


def estimate_from(count, seed, floor):
    scores, probabilities = guesses(count, seed, floor)
    is_right = np.random.default_rng([seed, 1]).random(count) < probabilities
    return PrecisionEstimate(two_classes(), scores, np.c_[is_right, ~is_right])


@pytest.mark.parametrize(("count", "floor"), [(100, 0), (200, 0.03), (3000, 0.05)])
def test_the_precision_is_kept_in_nine_runs_of_ten_and_most_rows_get_a_label(count, floor):
    scores, probabilities = guesses(20_000, 99, floor)
    order = np.argsort(-scores[:, 0])
    precisions = probabilities[order].cumsum() / np.arange(1, len(order) + 1)
    thresholds = [estimate_from(count, seed, floor).threshold_for(0.9) for seed in range(30)]
    counts = np.array([(scores[:, 0] >= threshold).sum() for threshold in thresholds])
    assert ((counts == 0) | (precisions[counts - 1] >= 0.9)).mean() >= 0.9
    assert counts.mean() > 0.5 * (precisions >= 0.9).sum()


def test_a_precision_above_the_noise_of_the_labels_is_refused():
    thresholds = [estimate_from(200, seed, 0.15).threshold_for(0.95) for seed in range(10)]
    assert thresholds.count(NO_LABELS) >= 9


def test_more_check_rows_are_expected_to_buy_more_labels():
    estimate = estimate_from(100, 0, 0)
    now = estimate.at(estimate.threshold_for(0.9)).coverage
    assert 0 < now < estimate.coverage_with(400, 0.9) < 1


def test_with_several_labels_the_bound_is_clopper_and_pearsons():
    scores = np.linspace(0.99, 0.6, 100, dtype=np.float32).reshape(50, 2)
    truth = np.arange(100).reshape(50, 2) % 20 != 19
    point = PrecisionEstimate(two_classes(multi_label=True), scores, truth).at(0.5)
    assert (point.coverage, point.precision) == (1, 0.95)
    assert point.lower_bound == pytest.approx(beta.ppf(0.025, 95, 6))


def test_several_labels_get_a_threshold_near_the_best_and_a_forgotten_one_is_suspect():
    rng = np.random.default_rng(0)
    truth = rng.random((1300, 8)) < 0.2
    vectors = normalize(truth @ np.eye(8, 32) + 8 * np.eye(32)[-1] + rng.normal(0, 0.2, (1300, 32)))
    vectors = vectors.astype(np.float32)
    cells = ["|".join(np.array(list("abcdefgh"))[row]) or "(none)" for row in truth[:300]]
    forgetful = int((truth * vectors[:, :8])[:300].max(1).argmax())
    cells[forgetful] = "(none)"
    labelled = LabelledVectors.of(cells, vectors[:300], multi_label=True)
    calibrated = fit_calibrated(labelled)
    scores = calibrated.classifier.scores(vectors[300:])
    best = max(f1_score(truth[300:], scores >= t, average="micro") for t in np.arange(1, 10) / 10)
    found = f1_score(truth[300:], calibrated.classifier.decide(scores), average="micro")
    assert found > max(0.9, best - 0.01)
    assert suspect_labels(labelled, calibrated)[0].row == forgetful
