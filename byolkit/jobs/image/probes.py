"""How well frozen features tell classes apart: a kNN probe and a linear probe."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from byolkit.jobs.image.features import Features
from byolkit.jobs.image.store import NO_LABEL
from byolkit.metrics.labelled import folds, vote

_L2_PENALTY = 1e-3  # on the squared weights, beside the mean loss


class _Trial(NamedTuple):
    known: Tensor
    labels: Tensor
    queries: Tensor
    answers: Tensor


def probe_metrics(evaluation: Features, fitting: Features | None) -> dict[str, float]:
    """Return both probes' accuracies on the labelled ones among `evaluation`.

    Without `fitting`, each fifth of those is classified from the other four.
    """
    is_labelled = evaluation.labels != NO_LABEL
    vectors = evaluation.vectors[is_labelled].float()
    labels = evaluation.labels[is_labelled]
    if fitting is not None:
        trials = [_Trial(fitting.vectors.float(), fitting.labels, vectors, labels)]
    else:
        masks = map(torch.from_numpy, folds(labels.numpy()))
        trials = [_Trial(vectors[~m], labels[~m], vectors[m], labels[m]) for m in masks]
    metrics = {}
    for name, classify in {"knn": knn_classes, "linear": linear_classes}.items():
        correct = 0
        for trial in trials:
            predicted = classify(trial.known, trial.labels, trial.queries)
            correct += int((predicted == trial.answers).sum())
        metrics[f"eval_{name}_accuracy"] = correct / len(labels)
    return metrics


def knn_classes(known: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Classify (queries, features) by a weighted vote of the nearest known vectors, by cosine."""
    known, queries = functional.normalize(known), functional.normalize(queries)
    return torch.from_numpy(vote(known.numpy(), labels.numpy(), queries.numpy()))


def linear_classes(known: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Classify by logistic regression on standardised features, which has nothing to tune."""
    from sklearn.linear_model import LogisticRegression

    classes = len(labels.unique())
    if classes == 1:
        return labels[0].expand(len(queries))
    std, mean = torch.std_mean(known, 0, correction=0)
    known, queries = (((x - mean) / std.clamp(min=1e-6)).nan_to_num() for x in (known, queries))
    # For two classes scikit-learn fits one row of weights, where a softmax would split it in two.
    strength = (2 if classes == 2 else 1) / (_L2_PENALTY * len(known))
    model = LogisticRegression(C=strength, max_iter=200, tol=1e-6)
    with warnings.catch_warnings(action="ignore"):  # about many classes, or the last digits
        model.fit(known.numpy(), labels.numpy())
    return torch.from_numpy(model.predict(queries.numpy()))
