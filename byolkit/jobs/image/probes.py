"""How well frozen features tell classes apart."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from byolkit.evaluator import Outputs
from byolkit.metrics.labelled import folds, vote

_PENALTY = 1e-3  # on the squared weights, beside the mean loss


def probe_metrics(evaluation: Outputs, fitting: Outputs | None) -> dict[str, float]:
    """Without `fitting`, each fifth of the evaluation data is classified from the other four."""
    labelled = evaluation["labels"] >= 0
    features, labels = evaluation["features"][labelled].float(), evaluation["labels"][labelled]
    if fitting is not None:
        trials = [(fitting["features"].float(), fitting["labels"], features, labels)]
    else:
        parts = map(torch.from_numpy, folds(labels.numpy()))
        trials = [(features[~p], labels[~p], features[p], labels[p]) for p in parts]
    metrics = {}
    for name, classify in {"knn": nearest_neighbour_classes, "linear": linear_classes}.items():
        correct = sum(int((classify(*trial[:3]) == trial[3]).sum()) for trial in trials)
        metrics[f"eval_{name}_accuracy"] = correct / len(labels)
    return metrics


def nearest_neighbour_classes(known: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    known, queries = functional.normalize(known), functional.normalize(queries)
    return torch.from_numpy(vote(known.numpy(), labels.numpy(), queries.numpy()))


def linear_classes(known: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    """Logistic regression on standardised features. It is convex, so there is nothing to tune."""
    from sklearn.linear_model import LogisticRegression

    if (classes := len(labels.unique())) == 1:
        return labels[0].expand(len(queries))
    std, mean = torch.std_mean(known, 0, correction=0)
    known, queries = (((x - mean) / std.clamp(min=1e-6)).nan_to_num() for x in (known, queries))
    # For two classes scikit-learn fits one row of weights, where a softmax would split it in two.
    strength = (2 if classes == 2 else 1) / (_PENALTY * len(known))
    model = LogisticRegression(C=strength, max_iter=200, tol=1e-6)
    with warnings.catch_warnings(action="ignore"):  # of many classes, or of the last digits
        model.fit(known.numpy(), labels.numpy())
    return torch.from_numpy(model.predict(queries.numpy()))
